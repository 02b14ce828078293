"""This package holds the code that the OpenCL convolutions share."""
