#!/bin/sh
# Intel's OpenCL runtime for x86-64 CPUs, on which the opencl and qcom-cl targets run.
set -eu
folder=third_party/opencl
if [ ! -f "$folder/lib/libintelocl.so" ]; then
    python -m pip install --quiet --ignore-installed --prefix "$folder" intel-opencl-rt==2026.2.1 intel-cmplr-lib-rt==2026.2.1
fi
