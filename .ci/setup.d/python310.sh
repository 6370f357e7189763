#!/usr/bin/env bash
# Jetson Orin's Python, 3.10, from conda-forge, with what the TensorRT worker uses.
set -euo pipefail
cd "$(dirname "$0")/../.."
source .ci/install.sh

prefix=third_party/python-3.10
if [ ! -d "$prefix/lib/python3.10/site-packages/tensorrt_rtx" ]; then
  from_conda_forge "$prefix" python=3.10 pip
  "$prefix/bin/python" -m pip install -q --no-compile numpy onnx onnxruntime tensorrt-rtx==1.7.1.116
fi
