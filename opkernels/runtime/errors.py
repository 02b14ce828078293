"""The library's exceptions."""


class UnsupportedError(ValueError):
    """The algorithm or kernel asked for cannot do this problem. The message says why."""


class DeviceError(RuntimeError):
    """A device is absent or has failed. The message says what to install, or what it reported."""


class ModelError(ValueError):
    """A model file is damaged, or needs a layer that the library lacks."""
