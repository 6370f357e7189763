"""Our own kernels, as pure functions from sizes and a `Machine` to a `Kernel`. Nothing here knows tinygrad or ONNX."""
