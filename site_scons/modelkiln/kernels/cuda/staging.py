"""CUDA C that stages tiles in shared memory by asynchronous copies, and loads fragments from there."""

STAGING = """
// Sixteen bytes, or zeros in their place. Then `from` is not read.
FUNCTION void copy(unsigned to, const void *from, bool is_inside) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" :: "r"(to), "l"(from), "r"(is_inside * 16) : "memory");
}
// The same through the first-level cache, which also allows eight bytes.
template <int BYTES> FUNCTION void copy_cached(unsigned to, const void *from, bool is_inside) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;"
    :: "r"(to), "l"(from), "n"(BYTES), "r"(is_inside * BYTES) : "memory");
}
FUNCTION void end_group_of_copies() { INSTRUCTION("cp.async.commit_group;"); }
template <int PENDING> FUNCTION void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" :: "n"(PENDING) : "memory");
}
#define LOAD_MATRICES(form, to, at) \\
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" form ".shared.b16 {%0,%1,%2,%3}, [%4];" \\
  : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(at) : "memory")
"""
