from modelkiln.backends.tinygrad.internals.nvrtc import kept_rolled

SUM = "  for (int i = 0; i < 8; i++) {\n    total += shared[i];\n  }\n"
BARRIER = "  __syncthreads();\n  total = 0;\n"


def test_only_the_loop_after_a_barrier_is_kept_rolled():
    assert kept_rolled(SUM + BARRIER + SUM + SUM) == f"{SUM}{BARRIER}#pragma unroll 1\n{SUM}{SUM}"
    assert kept_rolled(SUM + BARRIER) == SUM + BARRIER
