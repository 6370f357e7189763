"""For each machine, the kernels and the changes of layout that replace a node with an implementation."""
