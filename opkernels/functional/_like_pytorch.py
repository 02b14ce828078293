"""This module mirrors the six convolutions of `torch.nn.functional`."""

from collections.abc import Callable, Sequence
from typing import Any

from opkernels._core import dtypes
from opkernels._core.dtypes import ALL_FLOATS
from opkernels._core.entries import entry
from opkernels._core.integers import is_sequence
from opkernels._core.maps import LAYOUTS_BY_RANK, to_channels_first, to_channels_last
from opkernels._core.tensor import Array
from opkernels._runtime import discovery, interop
from opkernels.functional import _layers

Sizes = int | Sequence[int]
_AXES = {1: "W", 2: "H, W", 3: "D, H, W"}


def _published(function: Callable[..., Array], name: str, doc: str) -> Callable[..., Array]:
    function.__name__ = function.__qualname__ = name
    function.__doc__ = doc
    return entry(function)


def _convolution(rank: int) -> Callable[..., Array]:
    def convolve(
        input: Array, weight: Array, bias: Array = None, stride: Sizes = 1,
        padding: Sizes | str = 0, dilation: Sizes = 1, groups: int = 1, *,
        padding_mode: str = "zeros", device: str | None = None, method: str | None = None,
    ) -> Array:  # fmt: skip
        settings = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
        settings["padding_mode"], kind = padding_mode, _layers.CONVOLUTION.preferring(method)
        return _on_maps(kind, rank, input, weight, bias, settings, device)

    axes, ones = _AXES[rank], "1, " * rank
    doc = f"""Cross-correlate (N, C, {axes}) or (C, {axes}) with `weight`, (out, C / groups, ...).

    It runs on `device`, or by default on the device that holds `input`. The result is the same kind
    of array as `input`, and is channels-last if `input` is. `method` is "gemm", "winograd", "fft"
    or "direct", and applies where that algorithm can run the problem. `padding_mode` is that of
    `conv2d.Param`.

    >>> import numpy as np
    >>> x, weight = np.float32([1, 2, 3]).reshape({ones}3), np.reshape([1, 10], (1, {ones}2))
    >>> conv{rank}d(x, weight).ravel()
    array([21., 32.], dtype=float32)
    """
    return _published(convolve, f"conv{rank}d", doc)


def _transposed_convolution(rank: int) -> Callable[..., Array]:
    def convolve(
        input: Array, weight: Array, bias: Array = None, stride: Sizes = 1, padding: Sizes = 0,
        output_padding: Sizes = 0, groups: int = 1, dilation: Sizes = 1, *,
        device: str | None = None, method: str | None = None,
    ) -> Array:  # fmt: skip
        settings = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
        settings["output_padding"], kind = output_padding, _layers.TRANSPOSED.preferring(method)
        return _on_maps(kind, rank, input, weight, bias, settings, device)

    ones = "1, " * rank
    doc = f"""Apply the transpose of `conv{rank}d`. `weight` is (C, out / groups, ...).

    >>> import numpy as np
    >>> x, weight = np.float32([1, 10]).reshape({ones}2), np.ones((1, {ones}3))
    >>> conv_transpose{rank}d(x, weight, stride=2).ravel()
    array([ 1.,  1., 11., 10., 10.], dtype=float32)
    """
    return _published(convolve, f"conv_transpose{rank}d", doc)


conv1d, conv2d, conv3d = map(_convolution, _AXES)
conv_transpose1d, conv_transpose2d, conv_transpose3d = map(_transposed_convolution, _AXES)


def _on_maps(
    kind: _layers.Kind,
    rank: int,
    given: Array,
    weight: Array,
    bias: Array,
    settings: dict[str, Any],
    device: str | None,
) -> Array:
    with interop.current_stream(given, weight, bias):
        seen = interop.view(given, "input")
        discovery.home(seen, "input")
        if seen.ndim not in (rank + 1, rank + 2):
            axes = _AXES[rank]
            raise ValueError(
                f"input must be (N, C, {axes}) or (C, {axes}), not of shape {seen.shape}"
            )
        if dtypes.of(seen.dtype) not in ALL_FLOATS:
            raise TypeError(
                f"input must have dtype {' or '.join(ALL_FLOATS)}, not {seen.dtype}: cast it"
            )
        if getattr(weight, "ndim", None) not in (None, rank + 2):
            raise ValueError(
                f"weight must have shape (_, _, {_AXES[rank]}), not {tuple(weight.shape)}"
            )
        x, single = given if interop.is_tensor(given) else seen, seen.ndim == rank + 1
        channels_last = interop.is_channels_last(seen[None] if single else seen)
        x = x[None] if single else x
        settings = {name: v if type(v) is int else _sizes(v) for name, v in settings.items()}
        settings["layout"] = LAYOUTS_BY_RANK[rank][channels_last]
        x = interop.permuted(x, to_channels_last(rank + 2)) if channels_last else x
        y = _layers.run(kind, x, weight, bias, settings, device)
        y = interop.permuted(y, to_channels_first(rank + 2)) if channels_last else y
        return interop.export_like(y[0] if single else y, given)


def _sizes(value: Any) -> Any:
    """Convert sequences to hashable tuples, and a sequence of one item to that item."""
    if not is_sequence(value):
        return value
    return _sizes(value[0]) if len(value) == 1 else tuple(map(_sizes, value))
