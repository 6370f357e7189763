"""The ONNX compiler: it records a model as a `Graph`, runs the passes, and emits tensors. It runs in a worker."""
