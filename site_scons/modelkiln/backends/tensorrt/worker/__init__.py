"""Runs in a worker: build and check plans with TensorRT."""
