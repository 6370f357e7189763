"""tinygrad 0.14.0. The tests run the probes on it, so that no build has to."""

from modelkiln.toolchain.compiler_tree import TAG, CompilerTree

# Of the files that `names` gives, by their bytes and by their code.
DIGESTS = {
    "CPU": [
        "9bea61142cb5d5cd850ca946c2b464f0e84f9ded4ccf37b7257d7606f1788f06",
        "7b0539bdf12afb9b7ba49546fa4ea1745767fcc1288f8e2bc1d0912ee152b296",
    ],
    "GPU": [
        "d7288268abb4245b3d261d9a2efcbd0d7c223a90f005daf8bba3d5a9395551fc",
        "a4014ee8a96832d6ae7cb2c53b9e3ecb2ae80d236126807ec889a0979f3a9e95",
    ],
}
# The starts of the paths that no probe reads on a CPU.
_UNREAD_ON_A_CPU = """
    codegen/opt/search llm/ mixin/gradient nn/onnx nn/torch renderer/amd/ renderer/ptx renderer/wgsl runtime/graph/
    runtime/ops_amd runtime/ops_cl runtime/ops_cuda runtime/ops_disk runtime/ops_dsp runtime/ops_hip runtime/ops_metal
    runtime/ops_null runtime/ops_nv runtime/ops_qcom runtime/ops_rdma runtime/ops_tinyfs runtime/ops_webgpu
    runtime/support/am runtime/support/compiler_amd runtime/support/compiler_cuda runtime/support/compiler_mesa
    runtime/support/compiler_qcom runtime/support/compileserver runtime/support/mlx/ runtime/support/nv/
    runtime/support/autogen runtime/support/objc runtime/support/system runtime/support/usb uop/validate viz/
"""


def names(tree: CompilerTree, kind: str) -> list[str]:
    """The files that a probe may read on a "CPU" or a "GPU", but for generated bindings. They are named as in a key."""
    unread = ["runtime/autogen/", *(_UNREAD_ON_A_CPU.split() if kind == "CPU" else ())]
    prefixes = tuple(f"tinygrad/{start}" for start in unread)
    return [f"{TAG} {name}" for name in tree.names if name.endswith(".py") and not name.startswith(prefixes)]
