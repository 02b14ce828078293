"""The rules for ONNX's elementwise operators."""

import functools
from typing import Any

import numpy as np

from opkernels import elementwise
from opkernels.net.lowering.site import Site, rule
from opkernels.net.program import Tensor
from opkernels.runtime.errors import ModelError

_BINARY = {
    "Add": "add", "Sum": "add", "Mean": "add", "Sub": "subtract", "Mul": "multiply",
    "Div": "divide", "Max": "maximum", "Min": "minimum", "PRelu": "prelu",
}  # fmt: skip
_UNARY = {
    "Relu": "relu", "Sigmoid": "sigmoid", "Tanh": "tanh", "HardSwish": "hard_swish", "Exp": "exp",
    "Sqrt": "sqrt", "Abs": "abs", "Reciprocal": "reciprocal", "Neg": ("multiply", -1),
    "Log": "log",
}  # fmt: skip
_FLOATS = {1, 10, 11, 16}  # among ONNX's types


def _chain(site: Site, *functions: Any, inputs: tuple[Tensor, ...] = ()) -> Tensor:
    for tensor in (inputs := inputs or (site.x,)):
        if tensor.dtype.kind != "f":
            raise ModelError(f"only floats can be computed with on a device, not {tensor.dtype}")
    return site.apply(elementwise.Param(*functions), *inputs)


@rule(*_BINARY, data=None)
def _binary(site: Site) -> Tensor:
    function = _BINARY[site.node.op]

    def combine(x: Tensor, y: Tensor) -> Tensor:
        if x.value is not None and function in ("add", "multiply", "maximum", "minimum"):
            x, y = y, x
        if y.value is not None and y.value.size == 1 and len(y.shape) <= len(x.shape):
            return _chain(site, (function, y.value.item()), inputs=(x,))
        return _chain(site, function, inputs=(x, y))

    result = functools.reduce(combine, site.tensors)
    if site.node.op == "Mean":
        return _chain(site, ("divide", len(site.tensors)), inputs=(result,))
    return result


@rule(*_UNARY)
def _unary(site: Site) -> Tensor:
    return _chain(site, _UNARY[site.node.op])


@rule("LeakyRelu")
def _leaky_relu(site: Site) -> Tensor:
    return _chain(site, ("prelu", site.attribute("alpha", 0.01)))


@rule("HardSigmoid")
def _hard_sigmoid(site: Site) -> Tensor:
    slope, offset = site.attribute("alpha", 0.2), site.attribute("beta", 0.5)
    return _chain(site, ("multiply", slope), ("add", offset), ("clip", 0, 1))


@rule("Clip")
def _clip(site: Site) -> Tensor:
    bounds = {"maximum": site.numbers(1), "minimum": site.numbers(2)}
    return _chain(site, *((function, *bound) for function, bound in bounds.items() if bound))


@rule("Elu")
def _elu(site: Site) -> Tensor:
    """exp(x) − 1 is 2t / (1 − t) with t = tanh(x / 2), which does not cancel near 0."""
    t = _chain(site, ("minimum", 0), ("multiply", 0.5), "tanh")
    scale, above = -2 * site.attribute("alpha", 1), _chain(site, "relu")
    return _chain(
        site, ("subtract", 1), "reciprocal", "multiply", ("multiply", scale), "add",
        inputs=(t, t, above),
    )  # fmt: skip


@rule("Softplus")
def _softplus(site: Site) -> Tensor:
    above = _chain(site, "relu")
    return _chain(
        site, "abs", ("multiply", -1), "exp", ("add", 1), "log", "add", inputs=(site.x, above)
    )


@rule("Pow")
def _power(site: Site) -> Tensor:
    if site.value(1).size != 1 or not np.isfinite(exponent := site.value(1).item()):
        raise ModelError("its exponent must be one finite number")
    x, size, inverse = site.x, abs(exponent), ["reciprocal"] * (exponent < 0)
    if size == 0:
        return _chain(site, ("clip", 1, 1))
    if size == 0.5:
        return _chain(site, "sqrt", *inverse)
    if size in (1, 2, 3, 4):
        return _chain(site, *["multiply"] * int(size - 1), *inverse, inputs=(x,) * int(size))
    if size % 2 == 1:  # the last factor brings the sign
        powers = "abs", "log", ("multiply", size - 1), "exp", "multiply"
        return _chain(site, *powers, *inverse, inputs=(x, x))
    return _chain(site, *["abs"] * (size % 2 == 0), "log", ("multiply", exponent), "exp")


@rule("Cast")
def _cast(site: Site) -> Tensor:
    """Every float is the model's own dtype."""
    if site.attribute("to") not in (_FLOATS if site.x.dtype.kind == "f" else {7}):
        raise ModelError("on a device, floats can be cast only to floats")
    return site.x
