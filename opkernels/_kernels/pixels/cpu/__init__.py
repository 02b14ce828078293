"""This package generates pixel readers, colour matrices and pixel writers for the CPU."""
