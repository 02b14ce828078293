"""What the convolution kernels for CUDA share: their arguments, and their cost model."""
