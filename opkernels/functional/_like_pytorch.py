"""This module mirrors `conv2d` and `conv_transpose2d` of `torch.nn.functional`."""

from collections.abc import Sequence
from typing import Any

from opkernels._core import dtypes
from opkernels._core.dtypes import FLOATS
from opkernels._core.entries import entry
from opkernels._core.integers import is_sequence
from opkernels._core.maps import TO_NCHW, TO_NHWC
from opkernels._core.tensor import Array
from opkernels._runtime import discovery, interop
from opkernels.functional import _layers

Sizes = int | Sequence[int]


@entry
def conv2d(
    input: Array,
    weight: Array,
    bias: Array = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    *,
    device: str | None = None,
    method: str | None = None,
) -> Array:
    """Cross-correlate (N, C, H, W) or (C, H, W) with `weight`, (out, C / groups, kh, kw).

    It runs on `device`, or by default on the device that holds `input`. The result is the same kind
    of array as `input`, and is channels-last if `input` is. `method` is "gemm", "winograd", "fft"
    or "direct", and applies where that algorithm can run the problem.

    >>> import numpy as np
    >>> conv2d(np.float32([[[1, 2, 3]]]), np.float32([[[[1, 10]]]]))
    array([[[21., 32.]]], dtype=float32)
    """
    settings = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    return _on_maps(_layers.CONVOLUTION.preferring(method), input, weight, bias, settings, device)


@entry
def conv_transpose2d(
    input: Array,
    weight: Array,
    bias: Array = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
    *,
    device: str | None = None,
    method: str | None = None,
) -> Array:
    """Apply the transpose of `conv2d`, which upsamples. `weight` is (C, out / groups, kh, kw).

    >>> import numpy as np
    >>> conv_transpose2d(np.float32([[[1, 10]]]), np.ones((1, 1, 1, 3)), stride=2)
    array([[[ 1.,  1., 11., 10., 10.]]], dtype=float32)
    """
    settings = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    settings["output_padding"] = output_padding
    return _on_maps(_layers.TRANSPOSED.preferring(method), input, weight, bias, settings, device)


def _on_maps(
    kind: _layers.Kind,
    given: Array,
    weight: Array,
    bias: Array,
    settings: dict[str, Any],
    device: str | None,
) -> Array:
    with interop.current_stream(given, weight, bias):
        seen = interop.view(given, "input")
        discovery.home(seen, "input")
        if seen.ndim not in (3, 4):
            raise ValueError(f"input must be (N, C, H, W) or (C, H, W), not of shape {seen.shape}")
        if dtypes.of(seen.dtype) not in FLOATS and device != "reference":
            raise TypeError(
                f"input must have dtype {dtypes.listed(FLOATS)}, not {seen.dtype}: cast it"
            )
        x, single = given if interop.is_tensor(given) else seen, seen.ndim == 3
        channels_last = interop.is_channels_last(seen[None] if single else seen)
        x = x[None] if single else x
        settings = {name: v if type(v) is int else _sizes(v) for name, v in settings.items()}
        settings["layout"] = "NHWC" if channels_last else "NCHW"
        x = interop.permuted(x, TO_NHWC) if channels_last else x
        y = _layers.run(kind, x, weight, bias, settings, device)
        y = interop.permuted(y, TO_NCHW) if channels_last else y
        return interop.export_like(y[0] if single else y, given)


def _sizes(value: Any) -> Any:
    """Convert sequences to hashable tuples, and a sequence of one item to that item."""
    if not is_sequence(value):
        return value
    return _sizes(value[0]) if len(value) == 1 else tuple(map(_sizes, value))
