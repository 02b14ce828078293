"""This module registers the convolutions with `torch.library`, with their derivatives.

A convolution and its two gradients are each linear in both operands, and the derivatives of any one
are the other two. So those three operators give derivatives of every order, and the transposes.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opkernels._core.geometry import Axis, checked_padding, explicit_padding
from opkernels._core.integers import per_axis
from opkernels._core.maps import to_channels_last
from opkernels._runtime import tracers
from opkernels.functional import _layers, _maps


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


_SETTINGS = (
    "int[] stride, SymInt[] padding, int[] dilation, int groups, str padding_mode,"
    " bool channels_last, bool follows_tf32, str? method, str? device"
)
_COUNT = len(Settings._fields)
_LIBRARY = torch.library.Library("opkernels", "DEF")


def convolve(
    x: Tensor, weight: Any, bias: Any, rank: int, given: dict[str, Any], method: str | None,
    device: str | None, as_module: bool = False,
) -> Tensor:  # fmt: skip
    """Run a convolution, or with an `output_padding` its transpose. `torch.compile` traces this."""
    weight, bias = (
        a if a is None or isinstance(a, Tensor) else torch.tensor(a, device=x.device)
        for a in (weight, bias)
    )
    _maps.check_ranks(x, weight, rank)
    if x.dim() == rank + 1:
        return convolve(x[None], weight, bias, rank, given, method, device, as_module)[0]
    kind = x.device.type
    if kind != "meta" and torch.is_autocast_enabled(kind) and x.dtype != torch.float64:
        x = x.to(torch.get_autocast_dtype(kind))  # The weights are rounded as they are packed.
    stride, dilation = (per_axis(n, _maps.sizes(given[n]), 1, rank) for n in ("stride", "dilation"))
    windows = list(zip(x.shape[2:], weight.shape[2:], stride, dilation, strict=True))
    is_transposed = "output_padding" in given
    pairs = (explicit_padding if is_transposed else checked_padding)(
        _maps.sizes(given["padding"]), rank
    )
    if isinstance(pairs, str):
        pairs = tuple(_same(*window) for window in windows)
    channels_last = x.stride(1) == 1 and not x.is_contiguous()
    settings = Settings(
        stride, [side for pair in pairs for side in pair], dilation, given["groups"],
        given.get("padding_mode", "zeros"), channels_last or (as_module and _has_inputs_last(weight)),
        as_module, method, device,
    )  # fmt: skip
    if not is_transposed:
        return convolution(x, weight, bias, *settings)
    extras = per_axis("output_padding", _maps.sizes(given["output_padding"]), 0, rank)
    size = [
        (n - 1) * s + (taps - 1) * d + 1 - before - after + extra
        for (n, taps, s, d), (before, after), extra in zip(windows, pairs, extras, strict=True)
    ]
    # A convolution of that size has more results, if the output's padding reaches a whole stride.
    missing = [extra // s for extra, s in zip(extras, stride, strict=True)]
    if any(missing):
        x = torch.nn.functional.pad(x, [side for n in missing[::-1] for side in (0, n)])
    return input_gradient(x, weight, bias, size, *settings)


def _same(size: int, taps: int, stride: int, dilation: int) -> tuple[int, int]:
    total = (taps - 1) * dilation
    total = torch.sym_max(total - (size - 1) % stride, 0) if stride > 1 else total
    return total // 2, total - total // 2


def _has_inputs_last(weight: Tensor) -> bool:
    return weight.stride(1) == 1 and math.prod(weight.shape[2:]) > 1


# What the operators run


def _for_kernels(x: Tensor, s: Settings) -> dict[str, Any]:
    is_fast = s.follows_tf32 and x.is_cuda and torch.backends.cudnn.conv.fp32_precision == "tf32"
    return {
        "stride": tuple(s.stride), "padding": tuple(zip(s.padding[::2], s.padding[1::2], strict=True)),
        "dilation": tuple(s.dilation), "groups": s.groups, "padding_mode": s.padding_mode,
        "precision": "fast" if is_fast else "exact",
    }  # fmt: skip


def _strides(shape: Sequence[int], channels_last: bool) -> list[int]:
    strides, step = [0] * len(shape), 1
    for axis in reversed(to_channels_last(len(shape)) if channels_last else range(len(shape))):
        strides[axis], step = step, step * torch.sym_max(shape[axis], 1)
    return strides


def _run_convolution(x: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any) -> Tensor:
    s = Settings(*rest)
    kind = _layers.CONVOLUTION._replace(changes=True).preferring(s.method)
    return _maps.convolve(kind, x, weight, bias, _for_kernels(x, s), s.channels_last, s.device)


def _run_input_gradient(
    gradient: Tensor, weight: Tensor, bias: Tensor | None, size: Sequence[int], *rest: Any
) -> Tensor:
    s = Settings(*rest)
    kind, settings = _layers.INPUT_GRADIENT._replace(changes=True), _for_kernels(gradient, s)
    settings["size"] = tuple(size)
    return _maps.convolve(kind, gradient, weight, bias, settings, s.channels_last, s.device)


def _run_weight_gradient(
    x: Tensor, gradient: Tensor, taps: Sequence[int], dtype: torch.dtype, inputs_last: bool,
    *rest: Any,
) -> Tensor:  # fmt: skip
    s = Settings(*rest)
    settings = _for_kernels(x, s) | {"taps": tuple(taps), "dtype": dtype}
    return _maps.summed((x, gradient), settings, s.channels_last, inputs_last, s.device)


def _run_bias_gradient(gradient: Tensor, dtype: torch.dtype, device: str | None) -> Tensor:
    channels_last = gradient.stride(1) == 1 and not gradient.is_contiguous()
    return _maps.summed((gradient,), {"dtype": dtype}, channels_last, False, device)


# What they return, for tracers


def _empty(like: Tensor, shape: Sequence[int], channels_last: bool, dtype: Any = None) -> Tensor:
    return like.new_empty_strided(shape, _strides(shape, channels_last), dtype=dtype)


def _fake_convolution(x: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any) -> Tensor:
    s = Settings(*rest)
    torch._check(
        x.shape[1] == weight.shape[1] * s.groups,
        lambda: f"input must have {weight.shape[1] * s.groups} channels, not {x.shape[1]}",
    )
    sides = x.shape[2:], weight.shape[2:], s.stride, s.dilation, s.padding[::2], s.padding[1::2]
    return _empty(
        x, (x.shape[0], weight.shape[0], *(a.out for a in map(Axis, *sides))), s.channels_last
    )


def _fake_input_gradient(
    gradient: Tensor, weight: Tensor, bias: Tensor | None, size: Sequence[int], *rest: Any
) -> Tensor:
    s = Settings(*rest)
    return _empty(gradient, (gradient.shape[0], weight.shape[1] * s.groups, *size), s.channels_last)


def _fake_weight_gradient(
    x: Tensor, gradient: Tensor, taps: Sequence[int], dtype: torch.dtype, inputs_last: bool,
    *rest: Any,
) -> Tensor:  # fmt: skip
    shape = gradient.shape[1], x.shape[1] // Settings(*rest).groups, *taps
    return _empty(x, shape, inputs_last, dtype)


def _fake_bias_gradient(gradient: Tensor, dtype: torch.dtype, device: str | None) -> Tensor:
    return gradient.new_empty(gradient.shape[1], dtype=dtype)


# Their derivatives


def _for_weight(x: Tensor, gradient: Tensor, weight: Tensor, s: Settings) -> Tensor:
    return weight_gradient(
        x, gradient, weight.shape[2:], weight.dtype, _has_inputs_last(weight), *s
    )


def _convolution_backward(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
    (x, weight), wants, s = ctx.saved_tensors, ctx.needs_input_grad, ctx.settings
    return (
        input_gradient(gradient, weight, None, x.shape[2:], *s) if wants[0] else None,
        _for_weight(x, gradient, weight, s) if wants[1] else None,
        bias_gradient(gradient, ctx.bias_dtype, s.device) if wants[2] else None,
    )


def _input_gradient_backward(ctx: Any, outer: Tensor) -> tuple[Any, ...]:
    (gradient, weight), wants, s = ctx.saved_tensors, ctx.needs_input_grad, ctx.settings
    return (
        convolution(outer, weight, None, *s) if wants[0] else None,
        _for_weight(outer, gradient, weight, s) if wants[1] else None,
        bias_gradient(outer, ctx.bias_dtype, s.device) if wants[2] else None,
    )


def _weight_gradient_backward(ctx: Any, outer: Tensor) -> tuple[Any, ...]:
    (x, gradient), wants, s = ctx.saved_tensors, ctx.needs_input_grad, ctx.settings
    return (
        input_gradient(gradient, outer, None, x.shape[2:], *s) if wants[0] else None,
        convolution(x, outer, None, *s) if wants[1] else None,
    )


def _bias_gradient_backward(ctx: Any, outer: Tensor) -> tuple[Any, ...]:
    shape, dtype = ctx.first
    return (outer.to(dtype).reshape(-1, *[1] * (len(shape) - 2)).expand(shape),)


def _defined(
    name: str, schema: str, run: Callable[..., Tensor], fake: Callable[..., Tensor],
    backward: Callable[..., tuple[Any, ...]],
) -> Callable[..., Tensor]:  # fmt: skip
    """Register an operator, and return the function that calls it."""
    maps = 2 if name == "weight_gradient" else 1  # The tensors after these are a weight and a bias.
    has_bias, is_bilinear = "Tensor?" in schema, name != "bias_gradient"
    _LIBRARY.define(f"{name}({schema}) -> Tensor", tags=[torch.Tag.pt2_compliant_tag])
    operator = getattr(torch.ops.opkernels, name).default

    def without_gradients(*args: Any) -> Tensor:
        with torch.no_grad():
            return run(*args)

    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.first, ctx.rest = (
            (inputs[0].shape, inputs[0].dtype),
            inputs[1 + is_bilinear + has_bias :],
        )
        if is_bilinear:
            ctx.settings = Settings(*inputs[-_COUNT:])
            ctx.bias_dtype = getattr(inputs[2], "dtype", None)
            ctx.save_for_backward(*inputs[:2])
            ctx.save_for_forward(*inputs[:2])

    def whole_backward(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
        return *backward(ctx, gradient), *[None] * len(ctx.rest)

    def jvp(ctx: Any, *tangents: Any) -> Tensor:
        if not is_bilinear:
            return call(tangents[0], *ctx.rest)
        (a, b), biases = ctx.saved_tensors, tangents[2 : 2 + has_bias]
        return call(tangents[0], b, *biases, *ctx.rest) + call(
            a, tangents[1], *[None] * has_bias, *ctx.rest
        )

    def batched(info: Any, dims: tuple[Any, ...], *args: Any) -> tuple[Tensor, int]:
        """Join the mapped axis to the batch if that can be done, and otherwise to the groups."""
        count, tensors = info.batch_size, 1 + is_bilinear + has_bias
        if has_bias and dims[1] is None and dims[2] is None:
            x = args[0].movedim(dims[0], 0)
            return call(x.flatten(0, 1), *args[1:]).unflatten(0, x.shape[:2]), 0
        joined = [_joined(args[i], dims[i], int(i < maps), count) for i in range(tensors)]
        rest = list(args[tensors:])
        if is_bilinear:
            s = Settings(*rest[-_COUNT:])
            rest[-_COUNT:] = s._replace(groups=s.groups * count)
        return call(*joined, *rest).unflatten(int(has_bias), (count, -1)), int(has_bias)

    # Forward mode and `torch.func` follow only a Function, which is slower to call.
    methods = {"setup_context": setup_context, "backward": whole_backward, "jvp": jvp}
    methods["forward"] = lambda *args: operator(*args)
    members = {key: staticmethod(method) for key, method in methods.items()}
    function: Any = type(
        name, (torch.autograd.Function,), members | {"vmap": staticmethod(batched)}
    )

    def call(*args: Any) -> Tensor:
        if not torch.compiler.is_compiling() and tracers.is_transforming():
            return function.apply(*args)
        return operator(*args)

    _LIBRARY.impl(name, without_gradients, "CompositeExplicitAutograd")
    torch.library.register_fake(operator, fake, lib=_LIBRARY)
    torch.library.register_autograd(
        operator, whole_backward, setup_context=setup_context, lib=_LIBRARY
    )
    torch.library.register_vmap(operator, batched, lib=_LIBRARY)
    return call


def _joined(x: Tensor | None, dim: int | None, axis: int, count: int) -> Tensor | None:
    """Join a tensor's mapped axis to another axis, repeating the tensor if it has none."""
    if x is None:
        return None
    x = x.expand(count, *x.shape) if dim is None else x
    return x.movedim(dim or 0, axis).flatten(axis, axis + 1)


convolution = _defined(
    "convolution", f"Tensor input, Tensor weight, Tensor? bias, {_SETTINGS}",
    _run_convolution, _fake_convolution, _convolution_backward,
)  # fmt: skip
input_gradient = _defined(
    "input_gradient", f"Tensor gradient, Tensor weight, Tensor? bias, SymInt[] size, {_SETTINGS}",
    _run_input_gradient, _fake_input_gradient, _input_gradient_backward,
)  # fmt: skip
weight_gradient = _defined(
    "weight_gradient",
    f"Tensor input, Tensor gradient, SymInt[] taps, ScalarType dtype, bool inputs_last, {_SETTINGS}",
    _run_weight_gradient, _fake_weight_gradient, _weight_gradient_backward,
)  # fmt: skip
bias_gradient = _defined(
    "bias_gradient", "Tensor gradient, ScalarType dtype, str? device",
    _run_bias_gradient, _fake_bias_gradient, _bias_gradient_backward,
)  # fmt: skip
