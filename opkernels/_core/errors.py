"""This module defines the library's exceptions."""


class UnsupportedError(ValueError):
    """The requested algorithm or kernel cannot run this problem. The message says why.

    >>> from opkernels import conv_fft
    >>> conv_fft.plan((1, 1, 8, 8), "float16", conv_fft.Param([[[[1.0]]]]))
    Traceback (most recent call last):
    opkernels._core.errors.UnsupportedError: opkernels.conv_fft: on cpu, this takes src of ...
    """


class DeviceError(RuntimeError):
    """A device is absent or has failed. The message says what to install, or what it reported.

    >>> import opkernels
    >>> opkernels.synchronize("opencl:99")
    Traceback (most recent call last):
    opkernels._core.errors.DeviceError: ...
    """


class ModelError(ValueError):
    """A model file is damaged, or needs a layer that the library lacks.

    >>> from opkernels import net
    >>> net.load(net.__file__)
    Traceback (most recent call last):
    opkernels._core.errors.ModelError: ...
    """
