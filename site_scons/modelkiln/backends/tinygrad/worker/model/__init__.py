"""Compile ONNX models into tinygrad captures."""
