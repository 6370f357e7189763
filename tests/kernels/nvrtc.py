"""NVIDIA's compiler from pip, which needs no GPU."""

import os
import sysconfig
from pathlib import Path

from modelkiln.native.compilers import load_nvrtc_builtins
from tests.support import need


def point_tinygrad_at_nvrtc():
    library = Path(sysconfig.get_path("purelib"), "nvidia/cu13/lib/libnvrtc.so.13")
    need(library.exists(), "NVRTC is missing: install requirements-dev.txt on Linux")
    os.environ["NVRTC_PATH"] = str(library)
    load_nvrtc_builtins()
