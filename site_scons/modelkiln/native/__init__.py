"""Compiles our kernels, and links those of a CPU into one program. Nothing here uses tinygrad."""
