"""This package holds what the image operators share: pixel formats, frames and colour formulas."""
