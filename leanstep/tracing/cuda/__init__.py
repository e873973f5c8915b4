"""Makes CPU tensors take the paths that CUDA tensors would."""
