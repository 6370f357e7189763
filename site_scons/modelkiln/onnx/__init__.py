"""Reads and checks ONNX files with the standard library alone, leaving the weights on disk."""
