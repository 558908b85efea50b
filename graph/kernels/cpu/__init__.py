"""Kernels for a CPU, as vector code that LLVM compiles."""
