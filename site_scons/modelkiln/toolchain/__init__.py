"""Find the tools and hardware of a build: Python, clang, LLVM, the CPU, the GPU and the compiler tree."""
