"""Each operator in _autograd.py has a function that runs it, and a fake one for tracers."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opkernels._core.geometry import Axis
from opkernels._core.maps import to_channels_last
from opkernels.functional import _layers, _maps
from opkernels.functional._maps import Solution


class Settings(NamedTuple):
    """These are the last arguments of the three operators."""

    stride: Sequence[int]
    padding: Sequence[int]  # before and after, for each axis
    dilation: Sequence[int]
    groups: int
    padding_mode: str
    channels_last: bool  # of the maps that it returns
    follows_tf32: bool
    method: str | None
    device: str | None


SETTINGS = (
    "int[] stride, SymInt[] padding, int[] dilation, int groups, str padding_mode,"
    " bool channels_last, bool follows_tf32, str? method, str? device"
)


def may_take_tf32(x: Tensor) -> bool:
    is_able = x.dtype is torch.float32 and x.is_cuda
    return is_able and torch.backends.cudnn.conv.fp32_precision == "tf32"


def _for_kernels(s: Settings, takes_tf32: bool) -> dict[str, Any]:
    padding = tuple(zip(s.padding[::2], s.padding[1::2], strict=True))
    return {
        "stride": tuple(s.stride), "padding": padding, "dilation": tuple(s.dilation),
        "groups": s.groups, "padding_mode": s.padding_mode,
        "precision": "fast" if s.follows_tf32 and takes_tf32 else "exact",
    }  # fmt: skip


def _strides(shape: Sequence[int], channels_last: bool) -> list[int]:
    strides, step = [0] * len(shape), 1
    for axis in reversed(to_channels_last(len(shape)) if channels_last else range(len(shape))):
        strides[axis], step = step, step * torch.sym_max(shape[axis], 1)
    return strides


@functools.lru_cache(1024)
def _dense_strides(shape: Sequence[int], channels_last: bool) -> tuple[int, ...]:
    return tuple(_strides(shape, channels_last))


def solve_convolution(arrays: tuple[Tensor, ...], takes_tf32: bool, *rest: Any) -> Solution:
    s = Settings(*rest)
    kind = _layers.CONVOLUTION._replace(changes=True).preferring(s.method)
    settings = _for_kernels(s, takes_tf32)
    return _maps.solve_layer(arrays, kind, settings, s.channels_last, s.device, None)


def solve_input_gradient(
    arrays: tuple[Tensor, ...], takes_tf32: bool, size: Sequence[int], *rest: Any
) -> Solution:
    s, kind = Settings(*rest), _layers.INPUT_GRADIENT._replace(changes=True)
    settings = _for_kernels(s, takes_tf32) | {"size": tuple(size)}
    return _maps.solve_layer(arrays, kind, settings, s.channels_last, s.device, None)


def solve_weight_gradient(
    maps: tuple[Tensor, ...], takes_tf32: bool, taps: Sequence[int], dtype: torch.dtype,
    inputs_last: bool, *rest: Any,
) -> Solution:  # fmt: skip
    s = Settings(*rest)
    settings = _for_kernels(s, takes_tf32) | {"taps": tuple(taps), "dtype": dtype}
    return _maps.solve_sums(maps, settings, s.channels_last, inputs_last, s.device)


def solve_bias_gradient(
    maps: tuple[Tensor], takes_tf32: bool, dtype: torch.dtype, device: str | None
) -> Solution:
    channels_last = maps[0].stride(1) == 1 and not maps[0].is_contiguous()
    return _maps.solve_sums(maps, {"dtype": dtype}, channels_last, False, device)


def laid_out(maps: Tensor, channels_last: bool) -> Tensor:
    """Return the maps in the layout that the kernels read, so that no call has to copy them."""
    if maps.stride() == _dense_strides(maps.shape, channels_last):
        return maps
    return _empty(maps, maps.shape, channels_last).copy_(maps)


def _empty(like: Tensor, shape: Sequence[int], channels_last: bool, dtype: Any = None) -> Tensor:
    return like.new_empty_strided(shape, _strides(shape, channels_last), dtype=dtype)


def fake_convolution(x: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any) -> Tensor:
    s = Settings(*rest)
    torch._check(
        x.shape[1] == weight.shape[1] * s.groups,
        lambda: f"input must have {weight.shape[1] * s.groups} channels, not {x.shape[1]}",
    )
    sides = x.shape[2:], weight.shape[2:], s.stride, s.dilation, s.padding[::2], s.padding[1::2]
    return _empty(
        x, (x.shape[0], weight.shape[0], *(a.out for a in map(Axis, *sides))), s.channels_last
    )


def fake_input_gradient(
    gradient: Tensor, weight: Tensor, bias: Tensor | None, size: Sequence[int], *rest: Any
) -> Tensor:
    s = Settings(*rest)
    return _empty(gradient, (gradient.shape[0], weight.shape[1] * s.groups, *size), s.channels_last)


def fake_weight_gradient(
    x: Tensor, gradient: Tensor, taps: Sequence[int], dtype: torch.dtype, inputs_last: bool,
    *rest: Any,
) -> Tensor:  # fmt: skip
    shape = gradient.shape[1], x.shape[1] // Settings(*rest).groups, *taps
    return _empty(x, shape, inputs_last, dtype)


def fake_bias_gradient(gradient: Tensor, dtype: torch.dtype, device: str | None) -> Tensor:
    return gradient.new_empty(gradient.shape[1], dtype=dtype)
