"""On NVIDIA GPUs, CuPy holds the arrays, NVRTC compiles, and the driver launches."""
