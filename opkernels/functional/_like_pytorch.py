"""This module mirrors the convolutions of `torch.nn.functional` and `torch.nn.grad`."""

from collections.abc import Callable, Sequence
from typing import Any

from opkernels._core.entries import entry
from opkernels._core.integers import wholes
from opkernels._core.tensor import Array
from opkernels._runtime import discovery, interop, tracers
from opkernels.functional import _layers, _maps
from opkernels.functional._maps import AXES

Sizes = int | Sequence[int]


def _published(function: Callable[..., Array], name: str, doc: str) -> Callable[..., Array]:
    function.__name__ = function.__qualname__ = name
    function.__doc__ = doc
    return function


def _convolution(rank: int) -> Callable[..., Array]:
    def convolve(
        input: Array, weight: Array, bias: Array = None, stride: Sizes = 1,
        padding: Sizes | str = 0, dilation: Sizes = 1, groups: int = 1, *,
        padding_mode: str = "zeros", device: str | None = None, method: str | None = None,
    ) -> Array:  # fmt: skip
        settings = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
        settings["padding_mode"] = padding_mode
        return _convolve(input, weight, bias, rank, settings, method, device)

    axes, ones = AXES[rank], "1, " * rank
    doc = f"""Cross-correlate (N, C, {axes}) or (C, {axes}) with `weight`, (out, C / groups, ...).

    It runs on `device`, or by default on the device that holds `input`. The result is the same kind
    of array as `input`, and is channels-last if `input` is. `method` is "gemm", "winograd", "fft"
    or "direct", and applies where that algorithm can run the problem. `padding_mode` is that of
    `conv2d.Param`. On tensors it is differentiable.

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
        settings["output_padding"] = output_padding
        return _convolve(input, weight, bias, rank, settings, method, device)

    ones = "1, " * rank
    doc = f"""Apply the transpose of `conv{rank}d`. `weight` is (C, out / groups, ...).

    >>> import numpy as np
    >>> x, weight = np.float32([1, 10]).reshape({ones}2), np.ones((1, {ones}3))
    >>> conv_transpose{rank}d(x, weight, stride=2).ravel()
    array([ 1.,  1., 11., 10., 10.], dtype=float32)
    """
    return _published(convolve, f"conv_transpose{rank}d", doc)


def _input_gradient(rank: int) -> Callable[..., Array]:
    def gradient(
        input_size: Sequence[int], weight: Array, grad_output: Array, stride: Sizes = 1,
        padding: Sizes | str = 0, dilation: Sizes = 1, groups: int = 1, *,
        padding_mode: str = "zeros", device: str | None = None,
    ) -> Array:  # fmt: skip
        settings = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
        size = _last_sizes("input_size", input_size, rank)
        settings |= {"padding_mode": padding_mode, "size": size}
        kind = _layers.INPUT_GRADIENT._replace(changes=True)
        result = _maps.convolve(kind, grad_output, weight, None, settings, None, device, rank)
        return _with_shape(result, "input_size", input_size)

    ones = "1, " * rank
    doc = f"""Return the input's gradient, as `torch.nn.grad.conv{rank}d_input` does.

    >>> import numpy as np
    >>> weight, gradient = np.reshape([1.0, 10], (1, {ones}2)), np.ones((1, {ones}2))
    >>> conv{rank}d_input((1, {ones}3), weight, gradient).ravel()
    array([ 1., 11., 10.])
    """
    return entry(_published(gradient, f"conv{rank}d_input", doc))


def _weight_gradient(rank: int) -> Callable[..., Array]:
    def gradient(
        input: Array, weight_size: Sequence[int], grad_output: Array, stride: Sizes = 1,
        padding: Sizes | str = 0, dilation: Sizes = 1, groups: int = 1, *,
        padding_mode: str = "zeros", device: str | None = None,
    ) -> Array:  # fmt: skip
        settings = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
        settings = {name: _maps.sizes(value) for name, value in settings.items()}
        settings |= {
            "padding_mode": padding_mode,
            "taps": _last_sizes("weight_size", weight_size, rank),
        }
        for name, array in ("grad_output", grad_output), ("input", input):
            discovery.home(seen := interop.view(array, name), name)
            if seen.ndim != rank + 2:
                raise ValueError(f"{name} must be (N, C, {AXES[rank]}), not of shape {seen.shape}")
        result = _maps.summed(
            (input, grad_output), settings, interop.is_channels_last(seen), False, device
        )
        return _with_shape(result, "weight_size", weight_size)

    ones = "1, " * rank
    doc = f"""Return the weight's gradient, as `torch.nn.grad.conv{rank}d_weight` does.

    >>> import numpy as np
    >>> x, gradient = np.reshape([1.0, 2, 3], (1, {ones}3)), np.ones((1, {ones}2))
    >>> conv{rank}d_weight(x, (1, {ones}2), gradient).ravel()
    array([3., 5.])
    """
    return entry(_published(gradient, f"conv{rank}d_weight", doc))


def _last_sizes(name: str, shape: Any, rank: int) -> tuple[int, ...]:
    """Return the spatial sizes of an array's whole shape."""
    if getattr(shape, "ndim", 1) != 1 or len(sizes := wholes(name, shape, 0)) <= rank:
        given = f"an array of shape {tuple(shape.shape)}" if hasattr(shape, "shape") else shape
        raise ValueError(f"{name} must be the whole shape, with its channels, not {given}")
    return sizes[-rank:]


def _with_shape(result: Array, name: str, shape: Sequence[int]) -> Array:
    if tuple(result.shape) != tuple(shape):
        raise ValueError(
            f"{name} must be {tuple(result.shape)} to suit the arrays, not {tuple(shape)}"
        )
    return result


conv1d, conv2d, conv3d = map(_convolution, AXES)
conv_transpose1d, conv_transpose2d, conv_transpose3d = map(_transposed_convolution, AXES)
conv1d_input, conv2d_input, conv3d_input = map(_input_gradient, AXES)
conv1d_weight, conv2d_weight, conv3d_weight = map(_weight_gradient, AXES)


def _convolve(
    x: Array, weight: Array, bias: Array, rank: int, settings: dict[str, Any], method: str | None,
    device: str | None,
) -> Array:  # fmt: skip
    if not tracers.follow(x, weight, bias):
        return _directly(x, weight, bias, rank, settings, method, device)
    from opkernels.functional import _torch_convolve

    return _torch_convolve.convolve(x, weight, bias, rank, settings, method, device)


@entry
def _directly(
    x: Array, weight: Array, bias: Array, rank: int, settings: dict[str, Any], method: str | None,
    device: str | None,
) -> Array:  # fmt: skip
    kind = _layers.TRANSPOSED if "output_padding" in settings else _layers.CONVOLUTION
    return _maps.convolve(kind.preferring(method), x, weight, bias, settings, None, device, rank)
