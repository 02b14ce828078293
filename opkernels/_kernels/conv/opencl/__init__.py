"""What the OpenCL convolutions share."""
