"""Compiled CPU kernels as one program. Nothing here uses tinygrad."""
