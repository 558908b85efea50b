"""Kernels for a GPU, as CUDA C++ that CuPy compiles."""
