"""This package runs a program: it chooses kernels, plans memory, executes and profiles."""
