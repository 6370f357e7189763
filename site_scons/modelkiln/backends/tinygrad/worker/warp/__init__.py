"""Perspective warps of NV12 camera frames."""
