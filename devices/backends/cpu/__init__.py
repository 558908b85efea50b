"""What a CPU needs to run generated kernels: a compiler, and threads."""
