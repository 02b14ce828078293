"""This package holds the arguments and the cost model that the CUDA convolutions share."""
