"""This package holds what the FFTs of convolution and of filters share."""
