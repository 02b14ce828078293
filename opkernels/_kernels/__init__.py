"""The kernel families and building blocks that several operators share."""
