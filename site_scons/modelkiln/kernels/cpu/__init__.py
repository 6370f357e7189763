"""Kernels in C, with clang's vector extensions. They compute in float32."""
