"""This module runs layers on arrays with PyTorch's axes, whose memory may be channels-last."""

import functools
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from opkernels import conv_grad_bias, conv_grad_weight
from opkernels._backends.host import CPU
from opkernels._core import dtypes
from opkernels._core.dtypes import ALL_FLOATS
from opkernels._core.integers import is_sequence
from opkernels._core.maps import LAYOUTS_BY_RANK, to_channels_first, to_channels_last
from opkernels._core.tensor import Array, Shape
from opkernels._runtime import discovery, interop
from opkernels._runtime.plan import Plan
from opkernels.conv2d import choice
from opkernels.functional import _layers
from opkernels.functional._layers import Kind, Settings

AXES = {1: "W", 2: "H, W", 3: "D, H, W"}
# A solution is a result, and for calls like it a plan with the `orders` of a `TensorCall`, or None.
Solution = tuple[Array, Plan | None, list[Shape | None]]


def sizes(value: Any) -> Any:
    """Convert sequences to hashable tuples, and a sequence of one item to that item."""
    if not is_sequence(value):
        return value
    return sizes(value[0]) if len(value) == 1 else tuple(map(sizes, value))


def check_ranks(x: Array, weight: Array, rank: int) -> None:
    if x.ndim not in (rank + 1, rank + 2):
        axes = AXES[rank]
        raise ValueError(
            f"input must be (N, C, {axes}) or (C, {axes}), not of shape {tuple(x.shape)}"
        )
    if getattr(weight, "ndim", None) not in (None, rank + 2):
        taps = ", ".join(f"k{axis}" for axis in AXES[rank].split(", "))
        raise ValueError(
            f"weight must have shape (out, in / groups, {taps}), or (in, out / groups, {taps}) if"
            f" the convolution is transposed, not {tuple(weight.shape)}"
        )


def convolve(
    kind: Kind, x: Array, weight: Array, bias: Array, settings: Settings,
    channels_last: bool | None, device: str | None, rank: int | None = None,
) -> Array:  # fmt: skip
    """Run a layer. By default, the result is channels-last if `x` is."""
    arrays = (x, weight) if bias is None else (x, weight, bias)
    return _by_repr(solve_layer, arrays, kind, settings, channels_last, device, rank)


def summed(
    maps: tuple[Array, ...], settings: Settings, channels_last: bool, inputs_last: bool,
    device: str | None,
) -> Array:  # fmt: skip
    """Return the gradient of a weight from a pair of maps, or that of a bias from one."""
    return _by_repr(solve_sums, maps, settings, channels_last, inputs_last, device)


def _by_repr(solve: Callable[..., Solution], arrays: tuple[Array, ...], *settings: Any) -> Array:
    """Run a call, cached by the repr of its settings, since an invalid stride of 1.0 equals 1."""
    key = all(map(interop.is_tensor, arrays)) and call_key(solve, arrays, repr(settings))
    return remembered(key, solve, arrays, *settings)


def call_key(solve: Callable[..., Solution], tensors: Sequence[Any], settings: Hashable) -> Any:
    """Return what a call's entry in `tensor_calls` depends on, or None if it can have none."""
    if not (forms := interop.forms(tensors)):
        return None
    x = tensors[0]
    stream = interop.stream_handle(x.get_device()) if x.is_cuda else CPU.traits
    return solve, settings, forms, stream, threading.get_ident(), choice.Tuned.epoch


def remembered(
    key: Any, solve: Callable[..., Solution], arrays: tuple[Array, ...], *settings: Any
) -> Array:
    """Solve a call. With a key, remember how, so that the next such call only launches."""
    if (call := _layers.tensor_calls.get(key)) and (result := call(*arrays)) is not None:
        return result
    with interop.current_stream(*arrays):
        result, plan, orders = solve(arrays, *settings)
    if key and plan and key not in _layers.tensor_calls and (call := plan._tensor_call(orders)):
        _layers.tensor_calls.fetch(key, lambda: call)
    return result


def solve_layer(
    arrays: tuple[Array, ...], kind: Kind, settings: Settings, channels_last: bool | None,
    device: str | None, rank: int | None,
) -> Solution:  # fmt: skip
    (given, weight, bias), seen = (*arrays, None)[:3], interop.view(arrays[0], "input")
    discovery.home(seen, "input")
    check_ranks(seen, weight, rank := rank or seen.ndim - 2)
    if dtypes.of(seen.dtype) not in ALL_FLOATS:
        raise TypeError(
            f"input must have dtype {' or '.join(ALL_FLOATS)}, not {seen.dtype}: cast it"
        )
    x: Array
    x, single = given if interop.is_tensor(given) else seen, seen.ndim == rank + 1
    if channels_last is None:
        channels_last = interop.is_channels_last(seen[None] if single else seen)
    settings = {name: v if type(v) is int else sizes(v) for name, v in settings.items()}
    settings["layout"], order = LAYOUTS_BY_RANK[rank][channels_last], _order(rank, channels_last)
    x = x[None] if single else x
    y, plan, inputs_last = _layers.run(
        kind, interop.permuted(x, order) if order else x, weight, bias, settings, device
    )
    y = interop.permuted(y, to_channels_first(rank + 2)) if order else y
    orders = [order, _order(rank, inputs_last), None][: len(arrays)]
    return (
        interop.export_like(y[0] if single else y, given),
        None if single else plan,
        [*orders, order],
    )


def solve_sums(
    maps: tuple[Array, ...], settings: Settings, channels_last: bool, inputs_last: bool,
    device: str | None,
) -> Solution:  # fmt: skip
    rank, like = maps[0].ndim - 2, maps[0]
    order, layout = _order(rank, channels_last), LAYOUTS_BY_RANK[rank][channels_last]
    maps = tuple(m if interop.is_tensor(m) else interop.view(m, "input") for m in maps)
    maps = tuple(interop.permuted(m, order) if order else m for m in maps)
    module: Any = conv_grad_weight if len(maps) > 1 else conv_grad_bias
    param = _layers.kept_param(
        (module, repr(settings), layout, inputs_last),
        lambda: module.Param(**settings, layout=layout)._replace(inputs_last=inputs_last),
    )
    plan = module._OPERATOR.plan_for(maps, param, device)
    result = plan(maps)
    _layers.note_capture(param, maps[0])
    result = interop.permuted(result, to_channels_first(rank + 2)) if inputs_last else result
    return (
        interop.export_like(result, like),
        plan,
        [*[order] * len(maps), _order(rank, inputs_last)],
    )


@functools.cache
def _order(rank: int, channels_last: bool) -> Shape | None:
    return to_channels_last(rank + 2) if channels_last else None
