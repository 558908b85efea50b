"""Generated CUDA kernels, each for a group of element-wise ops and reductions along rows."""
