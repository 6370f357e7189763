"""Find the OpenCL device that tinygrad will use, and the version of its compiler."""

import json

from modelkiln.base.errors import KilnError
from modelkiln.core.job import Json
from modelkiln.core.memo import Watch
from modelkiln.core.session import Session
from modelkiln.toolchain.gpus import Gpu
from modelkiln.toolchain.interpreter import Interpreter
from modelkiln.toolchain.programs import output_of

OPENCL_VARIABLES = ("OCL_ICD_FILENAMES", "OCL_ICD_VENDORS", "OPENCL_PATH")

# Chooses as tinygrad does: on the first platform, the first GPU, or else the default device.
_PROBE = """
import ctypes, ctypes.util, json, os, sys
GPU, DEFAULT, NAME, DRIVER_VERSION, EXTENSIONS = 4, 1, 0x102B, 0x102D, 0x1030
cl = ctypes.CDLL(os.environ.get("OPENCL_PATH") or ctypes.util.find_library("OpenCL") or "libOpenCL.so.1")
platform, device = ctypes.c_void_p(), ctypes.c_void_p()
if cl.clGetPlatformIDs(1, ctypes.byref(platform), None):
    sys.exit("no OpenCL platform is installed")
if all(cl.clGetDeviceIDs(platform, ctypes.c_uint64(kind), 1, ctypes.byref(device), None) for kind in (GPU, DEFAULT)):
    sys.exit("the first OpenCL platform has no device")
def text(property):
    answer = ctypes.create_string_buffer(1 << 16)
    cl.clGetDeviceInfo(device, property, ctypes.c_size_t(len(answer)), answer, None)
    return answer.value.decode().strip()
print(json.dumps([text(NAME), text(DRIVER_VERSION), text(EXTENSIONS)]))
"""


def find_opencl(interpreter: Interpreter, session: Session) -> Gpu:
    environment = {name: session.variables[name] for name in OPENCL_VARIABLES if name in session.variables}

    def probe(watch: Watch) -> Json:
        watch(None)  # a device can be swapped with no file changing
        command = [interpreter.executable, "-I", "-S", "-c", _PROBE]
        try:
            name, driver, extensions = json.loads(output_of(command, {**interpreter.environment, **environment}))
        except KilnError as problem:
            raise KilnError(
                f"this target needs an OpenCL runtime: {problem}",
                "Install one, or name its library in OCL_ICD_FILENAMES and the loader's in OPENCL_PATH.",
            ) from None
        return {"name": name, "driver": driver, "images": "cl_khr_image2d_from_buffer" in extensions.split()}

    found = session.remember(f"opencl {interpreter.environment} {environment}", probe)
    facts = {"hardware GPU": found["name"], "toolchain OpenCL": f"{found['name']} {found['driver']}"}
    return Gpu(facts, environment, found["images"])
