"""Kernels in CUDA C, for Ampere and later. They need no header."""
