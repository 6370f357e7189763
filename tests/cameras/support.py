"""Frames, calibration files, and our kernel as a function on numpy arrays."""

import ctypes
import mmap
import subprocess

import numpy as np

from modelkiln import Frame, Preprocess
from modelkiln.cameras.inputs import camera_input
from modelkiln.compiler.camera import positions
from tests.support import any_clang

COEFFICIENTS = {
    "plumb_bob": [0.21, -0.06, 0.004, -0.003, 1e-05],
    "rational_polynomial": [0.4, -0.2, 0.002, 0.005, 0.03, 0.7, -0.1, 0.05],
    "equidistant": [-0.03, 0.02, -0.01, 0.004],
}


def lens(width, height, model):
    """K, D, R and P of a stereo pair's right camera, whose rectified picture reaches past the frame."""
    camera = np.array([[0.8 * width, 0, 0.52 * width], [0, 0.83 * width, 0.47 * height], [0, 0, 1]])
    (c, s), (d, t) = ((np.cos(angle), np.sin(angle)) for angle in (0.03, -0.02))
    turn = np.array([[c, -s, 0], [s, c, 0], [0, 0, 1]]) @ [[d, 0, t], [0, 1, 0], [-t, 0, d]]
    projection = np.array([[0.66 * width, 0, 0.5 * width, -7], [0, 0.67 * width, 0.49 * height, 0], [0, 0, 1, 0]])
    return camera, np.array([COEFFICIENTS[model]]), turn, projection


def write_camera_info(path, width, height, model="plumb_bob"):
    """A file as ROS's camera_calibration writes it."""
    names = ("camera_matrix", "distortion_coefficients", "rectification_matrix", "projection_matrix")
    text = f"image_width: {width}\nimage_height: {height}\ncamera_name: right\ndistortion_model: {model}\n"
    for name, matrix in zip(names, lens(width, height, model), strict=True):
        text += f"{name}:\n  rows: {len(matrix)}\n  cols: {matrix.shape[1]}\n  data: {matrix.ravel().tolist()}\n"
    path.write_text(text)
    return path


def camera(folder, frame, shape, dtype="float32", model=None, **steps):
    """`frame` has the arguments of a `Frame`, and `model` names a distortion model."""
    file = model and write_camera_info(folder / "camera.yaml", *frame[:2], model)
    return camera_input("x", Preprocess(Frame(*frame), camera_info=file, **steps), shape, dtype)


def noise(frame, seed=0):
    return np.random.default_rng(seed).integers(0, 256, frame.size, np.uint8)


def between_guard_pages(data, at_the_end):
    """A copy of the bytes with a page that cannot be read right after it, or right before it."""
    room = -(-data.size // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, room + 2 * mmap.PAGESIZE), np.uint8)
    for start in (0, mmap.PAGESIZE + room):
        assert not ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + start), mmap.PAGESIZE, 0)
    copy = memory[mmap.PAGESIZE + (room - data.size) * at_the_end :][: data.size]
    copy[:] = data
    return copy


def compiled(folder, kernel, camera, level):
    """The kernel as a function of a frame, and of the number of parts in which it is called."""
    library = folder / f"{level}.so"
    flags = ["-O2", "-ffreestanding", "-shared", "-fPIC", "-nostdlib", "-Wl,-z,defs", f"-march={level}", "-w"]
    subprocess.run([any_clang(), *flags, "-x", "c", "-", "-o", library], input=kernel.source().encode(), check=True)
    function, tables = getattr(ctypes.CDLL(library), kernel.name), [*map(np.ascontiguousarray, positions(camera))]

    def run(frame, parts):
        out = np.full(kernel.shape, 99, kernel.dtype)
        pointers = (ctypes.c_void_p * 4)(*(array.ctypes.data for array in (out, frame, *tables)))
        for part in reversed(range(parts)):
            function(None, (ctypes.c_uint64 * 2)(ctypes.addressof(pointers), part | parts << 32), None, None)
        return out

    return run
