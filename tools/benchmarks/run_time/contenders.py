"""One contender, given KIND SUBJECT INPUTS.npz OUTPUT.npy. It answers each line of its input with a turn's times.

The first answer is empty, and comes once it has imported its libraries. It opens no device before the second line.

Inputs are already on the device, outputs stay there, and each call waits for it. One CPU thread, float32.
"""

import importlib
import json
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from modelkiln.backends.tinygrad.worker.latency import WARM_CALLS

TURN_SECONDS = 0.05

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


def session(path: str, arrays: dict[str, Any]) -> Contender:
    """From arrays to arrays, as onnxruntime is called."""
    import modelkiln

    run = modelkiln.Session(path).run
    return lambda: run(**arrays), lambda: next(iter(run(**arrays).values()))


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


def onnx_runtime(path: str, arrays: dict[str, Any]) -> Contender:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return lambda: session.run(None, arrays), lambda: session.run(None, arrays)[0]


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


def family_graph(name: str, arrays: dict[str, Any]) -> Contender:
    """A model as a CUDA graph. cuDNN prefers images channels-last in float16, and in planes in float32."""
    import torch

    from tools.benchmarks.families.models import make

    torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32 = True, False
    model, x = make(name, arrays["x"].dtype.name, "cuda")[0], torch.from_numpy(arrays["x"]).cuda()
    if x.ndim == 4 and x.dtype == torch.float16:
        model, x = (each.to(memory_format=torch.channels_last) for each in (model, x))
    return _graph(model, x)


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


KINDS: dict[str, Callable[[str, dict[str, Any]], Contender]] = {
    "pickle": pickled,
    "session": session,
    "one-kernel": one_kernel,
    "onnxruntime": onnx_runtime,
    "opencv": opencv,
    "family-graph": family_graph,
    "torch": torch_eager,
    "torch-graph": lambda weights, arrays: torch_eager(weights, arrays, as_graph=True),
}


def turn(call: Callable[[], Any]) -> list[float]:
    """The first call is not counted: it fills the caches that another contender has just used."""
    call()
    times: list[float] = []
    while sum(times) < TURN_SECONDS:
        started = time.perf_counter()
        call()
        times.append(time.perf_counter() - started)
    return times


def main() -> None:
    kind, subject, inputs, result = sys.argv[1:]
    if kind == "family-graph":
        importlib.import_module("tools.benchmarks.families.models")
    sys.stdin.readline()
    print([], flush=True)
    if not sys.stdin.readline():
        return
    call, output = KINDS[kind](subject, dict(np.load(inputs)))
    for _ in range(WARM_CALLS):
        call()
    np.save(result, output())
    print(json.dumps(turn(call)), flush=True)
    for _ in sys.stdin:
        print(json.dumps(turn(call)), flush=True)


if __name__ == "__main__":
    main()
