"""Each operator alone, at a realistic size, beside onnxruntime."""
