"""This backend drives OpenCL devices through PyOpenCL."""
