#!/bin/sh
# NVIDIA's Python bindings for the oldest and newest TensorRT 10 and for 11. Their libraries are not on PyPI, so
# the tests read only enums and signatures from them.
set -eu
for version in 10.0.1 10.16.1.11 11.4.0.106; do
    folder="third_party/tensorrt-bindings/$version"
    if [ ! -d "$folder/tensorrt_bindings" ]; then
        python -m pip install --quiet --no-deps --target "$folder" "tensorrt-cu12-bindings==$version"
    fi
done
lean=third_party/tensorrt-bindings/lean
[ -d "$lean/tensorrt_lean_bindings" ] || python -m pip install --quiet --no-deps --target "$lean" tensorrt-lean-cu12-bindings==10.16.1.11
