"""This module registers the convolutions with `torch.library`, with their derivatives.

A convolution and its two gradients are each linear in both operands, and the derivatives of any one
are the other two. So those three operators give derivatives of every order, and the transposes.
"""

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.utils import flop_counter

from opkernels._runtime import tracers
from opkernels._runtime.tensor_call import TensorCall
from opkernels.functional import _layers, _maps
from opkernels.functional import _torch_calls as calls
from opkernels.functional._maps import Solution
from opkernels.functional._torch_calls import SETTINGS, Settings

_COUNT = len(Settings._fields)
_LIBRARY = torch.library.Library("opkernels", "DEF")


def has_inputs_last(weight: Tensor) -> bool:
    return weight.stride(1) == 1 and math.prod(weight.shape[2:]) > 1


def _for_weight(x: Tensor, gradient: Tensor, weight: Tensor, s: Settings) -> Tensor:
    return weight_gradient(x, gradient, weight.shape[2:], weight.dtype, has_inputs_last(weight), *s)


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
    name: str, schema: str, solve: Callable[..., Solution], fake: Callable[..., Tensor],
    backward: Callable[..., tuple[Any, ...]],
) -> Callable[..., Tensor]:  # fmt: skip
    """Register an operator, and return the function that calls it."""
    maps = 2 if name == "weight_gradient" else 1  # The tensors after these are a weight and a bias.
    has_bias, is_bilinear = "Tensor?" in schema, name != "bias_gradient"
    tensors = 1 + is_bilinear + has_bias
    _LIBRARY.define(f"{name}({schema}) -> Tensor", tags=[torch.Tag.pt2_compliant_tag])
    operator = getattr(torch.ops.opkernels, name).default

    def operands(args: tuple[Any, ...]) -> tuple[tuple[Tensor, ...], tuple[Any, ...]]:
        """Return the tensors that are present, and the settings for `solve`."""
        present = args[: tensors - (args[tensors - 1] is None)]
        return present, (calls.may_take_tf32(args[0]), *args[tensors:])

    def without_gradients(*args: Any) -> Tensor:
        present, settings = operands(hashable(args))
        with torch.no_grad():
            key = _maps.call_key(solve, present, settings)
            result = _maps.remembered(key, solve, present, *settings)
        # Autograd would not let a view be changed in place.
        return result.detach() if result._is_view() else result

    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.first, ctx.rest = (inputs[0].shape, inputs[0].dtype), hashable(inputs[tensors:])
        if is_bilinear:
            ctx.settings = Settings(*ctx.rest[-_COUNT:])
            ctx.bias_dtype = getattr(inputs[2], "dtype", None)
            ctx.save_for_backward(*inputs[:2])
            ctx.save_for_forward(*inputs[:2])

    def whole_backward(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
        if has_bias and not torch.compiler.is_compiling() and tracers.are_unwatched([gradient]):
            gradient = calls.laid_out(gradient, ctx.settings.channels_last)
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
        count, args = info.batch_size, hashable(args)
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
    methods: dict[str, Any] = {
        "setup_context": setup_context,
        "backward": whole_backward,
        "jvp": jvp,
    }
    methods["forward"] = lambda *args: operator(*args)
    members = {key: staticmethod(method) for key, method in methods.items()}
    function: Any = type(
        name, (torch.autograd.Function,), members | {"vmap": staticmethod(batched)}
    )

    # The dispatcher and the operator's wrappers cost the host more than the launches do. So an
    # eager call that has run before goes around them.
    def repeat(args: tuple[Any, ...], known: TensorCall, present: tuple[Tensor, ...]) -> Tensor:
        return operator(*args) if (result := known.repeat(present)) is None else result

    def eager_forward(ctx: Any, *given: Any) -> Tensor:
        setup_context(ctx, given[-1][0], result := repeat(*given[-1]))
        ctx.rest = (ctx.rest,)  # The settings came as one argument.
        return result

    methods = {"forward": eager_forward, "backward": whole_backward}
    members = {key: staticmethod(method) for key, method in methods.items()}
    eager: Any = type(f"opkernels::{name}", (torch.autograd.Function,), members)
    record = super(torch.autograd.Function, eager).apply  # The method in between serves transforms.

    def call(*args: Any) -> Tensor:
        if torch.compiler.is_compiling():
            return operator(*args)
        present, settings = operands(args)
        if not tracers.are_unwatched(present):
            return (function.apply if tracers.is_transforming() else operator)(*args)
        if not (known := _layers.tensor_calls.get(_maps.call_key(solve, present, settings))):
            return operator(*args)
        if torch.is_grad_enabled():
            return record(*args[:tensors], (args, known, present))
        return repeat(args, known, present)

    _LIBRARY.impl(name, without_gradients, "CompositeExplicitAutograd")
    torch.library.register_fake(operator, fake, lib=_LIBRARY)
    torch.library.register_autograd(
        operator, whole_backward, setup_context=setup_context, lib=_LIBRARY
    )
    torch.library.register_vmap(operator, batched, lib=_LIBRARY)
    return call


def hashable(args: Iterable[Any]) -> tuple[Any, ...]:
    """Turn lists back into tuples, since the dispatcher hands on tuples as lists."""
    return tuple([tuple(each) if type(each) is list else each for each in args])


def _joined(x: Tensor | None, dim: int | None, axis: int, count: int) -> Tensor | None:
    """Join a tensor's mapped axis to another axis, repeating the tensor if it has none."""
    if x is None:
        return None
    x = x.expand(count, *x.shape) if dim is None else x
    return x.movedim(dim or 0, axis).flatten(axis, axis + 1)


convolution = _defined(
    "convolution", f"Tensor input, Tensor weight, Tensor? bias, {SETTINGS}",
    calls.solve_convolution, calls.fake_convolution, _convolution_backward,
)  # fmt: skip
input_gradient = _defined(
    "input_gradient", f"Tensor gradient, Tensor weight, Tensor? bias, SymInt[] size, {SETTINGS}",
    calls.solve_input_gradient, calls.fake_input_gradient, _input_gradient_backward,
)  # fmt: skip
weight_gradient = _defined(
    "weight_gradient",
    "Tensor input, Tensor gradient, SymInt[] taps, ScalarType dtype, bool inputs_last,"
    f" {SETTINGS}",
    calls.solve_weight_gradient, calls.fake_weight_gradient, _weight_gradient_backward,
)  # fmt: skip
bias_gradient = _defined(
    "bias_gradient", "Tensor gradient, ScalarType dtype, str? device",
    calls.solve_bias_gradient, calls.fake_bias_gradient, _bias_gradient_backward,
)  # fmt: skip


# `FlopCounterMode` gives these the shapes of the tensors.
@flop_counter.register_flop_formula(torch.ops.opkernels.convolution)
def _convolution_flops(x: Any, weight: Any, *rest: Any, out_shape: Any) -> int:
    return 2 * math.prod(out_shape) * math.prod(weight[1:])


@flop_counter.register_flop_formula(torch.ops.opkernels.input_gradient)
def _input_gradient_flops(gradient: Any, weight: Any, *rest: Any, out_shape: Any) -> int:
    return 2 * math.prod(gradient) * math.prod(weight[1:])


@flop_counter.register_flop_formula(torch.ops.opkernels.weight_gradient)
def _weight_gradient_flops(x: Any, gradient: Any, *rest: Any, out_shape: Any) -> int:
    return 2 * math.prod(gradient) * math.prod(out_shape[1:])
