"""The ONNX interpreter: constant folding, control flow, and sizes that depend on values."""
