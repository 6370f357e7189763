"""Kernels written in C and CUDA C, for the work that tinygrad's generated code does several times slower."""
