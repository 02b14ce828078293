"""Pixel readers, colour matrices and pixel writers for the CPU."""
