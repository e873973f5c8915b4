"""What CPU kernels allocate, as the profiler shows it."""
