"""These are the CPU kernels of the indexing families. Only a compile imports them."""
