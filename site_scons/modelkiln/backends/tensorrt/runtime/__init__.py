"""Load a plan. Workers and the build use this too, and it needs only the standard library and TensorRT."""
