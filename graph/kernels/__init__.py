"""Generated kernels, each for a group of element-wise ops and reductions."""
