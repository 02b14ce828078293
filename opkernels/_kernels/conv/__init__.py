"""This internal package holds what the convolution algorithms share."""
