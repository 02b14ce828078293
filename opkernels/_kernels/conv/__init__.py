"""Internal: what the convolution algorithms share."""
