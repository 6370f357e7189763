"""One contender, given KIND SUBJECT THREADS INPUTS.npz OUTPUT.npy [early]. It answers each line with a turn's times.

The first answer is empty. Unless it starts early, it loads nothing and opens no device before the second line.

Inputs are already on the device, outputs stay there, and each call waits for it.
"""

import functools
import importlib
import json
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from modelkiln.backends.tinygrad.worker.latency import WARM_CALLS

TURN_SECONDS, WARM_SECONDS = 0.05, 0.02

# A call to time, and a function that fetches its first output.
Contender = tuple[Callable[[], Any], Callable[[], Any]]


def pickled(path: str, arrays: dict[str, Any]) -> Contender:
    from tinygrad import Device

    import modelkiln
    from modelkiln.backends.tinygrad.worker.timing import keywords_for

    artifact, device = modelkiln.load(path, verify=False), Device[Device.DEFAULT]
    run, keywords = artifact["run"], keywords_for(artifact, arrays)

    def output() -> Any:
        result = run(**keywords)
        return (next(iter(keywords["output_buffers"].values())) if result is None else result).numpy()

    return lambda: (run(**keywords), device.synchronize()), output


def session(path: str, arrays: dict[str, Any], threads: int = 1) -> Contender:
    """From arrays to arrays, as onnxruntime is called."""
    import modelkiln

    run = modelkiln.Session(path, threads=threads).run
    return lambda: run(**arrays), lambda: next(iter(run(**arrays).values()))


def session_on_gpu(path: str, arrays: dict[str, Any]) -> Contender:
    """From PyTorch's tensors to PyTorch's tensors, by DLPack."""
    import torch

    import modelkiln

    run = (loaded := modelkiln.Session(path)).run
    tensors = {name: torch.from_numpy(array.astype(loaded.inputs[name][1])).cuda() for name, array in arrays.items()}

    def call() -> list[Any]:
        return [torch.from_dlpack(output) for output in run(**tensors).values()]

    return call, lambda: call()[0].cpu().numpy()


def one_kernel(path: str, arrays: dict[str, Any]) -> Contender:
    """The least that a TinyJit with a model's arguments can cost. Its result is the model's own."""
    from tinygrad import Device, TinyJit

    import modelkiln
    from modelkiln.backends.tinygrad.worker.timing import keywords_for

    def function(output_buffers: dict[str, Any], **inputs: Any) -> None:
        (output,), (x,) = output_buffers.values(), inputs.values()
        output.assign(x.flatten()[: output.numel()].reshape(output.shape) + 1).realize()

    jit, keywords, device = TinyJit(function), keywords_for(modelkiln.load(path), arrays), Device[Device.DEFAULT]
    return lambda: (jit(**keywords), device.synchronize()), pickled(path, arrays)[1]


def onnx_runtime(path: str, arrays: dict[str, Any], threads: int = 1) -> Contender:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.inter_op_num_threads = threads, 1
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return lambda: session.run(None, arrays), lambda: session.run(None, arrays)[0]


def open_vino(path: str, arrays: dict[str, Any], threads: int = 1) -> Contender:
    # Importing the model converter sends telemetry, and the package does without the converter.
    sys.modules["openvino.tools.ovc"] = None  # type: ignore[assignment]
    import psutil

    openvino = importlib.import_module("openvino")
    # Without the first hint, OpenVINO computes in bfloat16 or float16 where the processor can.
    hints = {"INFERENCE_PRECISION_HINT": "f32", "PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": threads}
    if threads > 1:  # The latency hint otherwise takes only one of two threads that share a core.
        hints["ENABLE_HYPER_THREADING"] = threads > (psutil.cpu_count(logical=False) or threads)
    infer = openvino.Core().compile_model(path, "CPU", hints).create_infer_request().infer
    return lambda: infer(arrays, share_inputs=True), lambda: infer(arrays)[0]


def opencv(name: str, arrays: dict[str, Any]) -> Contender:
    import cv2

    from tools.benchmarks.subjects import warps

    cv2.setNumThreads(1)
    warp = warps()[name]
    nv12, (width, height) = warp.frame, warp.size
    frames, matrices = arrays["input_frame"].reshape(warp.frames, -1), arrays["M_inv"].reshape(-1, 3, 3)
    luma, chroma = np.empty((height, width), np.uint8), np.empty((height // 2, width // 2, 2), np.uint8)
    planes = np.empty((warp.frames, 6, height // 2, width // 2), np.uint8)
    border = cv2.BORDER_REPLICATE if warp.border_fill is None else cv2.BORDER_CONSTANT
    halving = np.array([[1, 1, 0.5], [1, 1, 0.5], [2, 2, 1]], np.float32)

    def sample(picture: Any, matrix: Any, into: Any) -> None:
        flags = cv2.INTER_NEAREST | cv2.WARP_INVERSE_MAP
        cv2.warpPerspective(picture, matrix, into.shape[1::-1], into, flags, border, warp.border_fill or 0)

    def call() -> None:
        for frame, matrix, out in zip(frames, matrices, planes, strict=True):
            rows = frame[: nv12.stride * (nv12.y_height + nv12.uv_height)].reshape(-1, nv12.stride)
            sample(rows[: nv12.height, : nv12.width], matrix, luma)
            if warp.layout == "yuv420":
                pairs = rows.reshape(len(rows), -1, 2)[nv12.y_height :]
                sample(pairs[: nv12.height // 2, : nv12.width // 2], matrix * halving, chroma)
                cv2.split(luma[0::2].reshape(height // 2, -1, 2), [out[0], out[2]])
                cv2.split(luma[1::2].reshape(height // 2, -1, 2), [out[1], out[3]])
                cv2.split(chroma, [out[4], out[5]])

    return call, lambda: planes if warp.layout == "yuv420" else luma


def torch_eager(weights: str, arrays: dict[str, Any], as_graph: bool = False) -> Contender:
    import torch
    import torchvision
    from safetensors.torch import load_file

    torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32 = True, False
    torch.set_grad_enabled(False)
    model = torchvision.models.resnet18()
    model.load_state_dict(load_file(weights))
    model, image = model.cuda().eval(), torch.from_numpy(arrays["image"]).cuda()
    if not as_graph:
        return lambda: (model(image), torch.cuda.synchronize()), lambda: model(image).cpu().numpy()
    return _graph(model, image)


def compiled(name: str, arrays: dict[str, Any]) -> Contender:
    """A model through `torch.compile`, in a CUDA graph. cuDNN prefers images channels-last only in float16."""
    import torch

    from tools.benchmarks.families.models import make

    torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32 = True, False
    model, x = make(name, arrays["x"].dtype.name, "cuda")[0], torch.from_numpy(arrays["x"]).cuda()
    if x.ndim == 4 and x.dtype == torch.float16:
        model, x = (each.to(memory_format=torch.channels_last) for each in (model, x))
    return _graph(torch.compile(model, dynamic=False), x)


def _graph(model: Any, image: Any) -> Contender:
    import torch

    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(3):
            model(image)
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        logits = model(image)
    graph.operands = model, image  # the graph holds only their addresses
    return lambda: (graph.replay(), torch.cuda.synchronize()), lambda: logits.cpu().numpy()


THREADED = {"session": session, "onnxruntime": onnx_runtime, "openvino": open_vino}
KINDS: dict[str, Callable[[str, dict[str, Any]], Contender]] = {
    "pickle": pickled,
    "session-on-gpu": session_on_gpu,
    "one-kernel": one_kernel,
    "opencv": opencv,
    "compiled": compiled,
    "torch": torch_eager,
    "torch-graph": lambda weights, arrays: torch_eager(weights, arrays, as_graph=True),
}


def turn(call: Callable[[], Any]) -> list[float]:
    """The first calls are not counted: they wake the threads, and fill the caches that another contender has used."""
    warm = time.perf_counter() + WARM_SECONDS
    while time.perf_counter() < warm:
        call()
    times: list[float] = []
    while sum(times) < TURN_SECONDS:
        started = time.perf_counter()
        call()
        times.append(time.perf_counter() - started)
    return times


def main() -> None:
    kind, subject, threads, inputs, result, *early = sys.argv[1:]

    @functools.cache
    def load() -> Contender:
        arrays = dict(np.load(inputs))
        return THREADED[kind](subject, arrays, int(threads)) if kind in THREADED else KINDS[kind](subject, arrays)

    if early:
        load()
    sys.stdin.readline()
    print([], flush=True)
    if not sys.stdin.readline():
        return
    call, output = load()
    for _ in range(WARM_CALLS):
        call()
    np.save(result, output())
    print(json.dumps(turn(call)), flush=True)
    for _ in sys.stdin:
        print(json.dumps(turn(call)), flush=True)


if __name__ == "__main__":
    main()
