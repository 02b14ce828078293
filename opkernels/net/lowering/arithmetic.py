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


@rule("Pow")
def _power(site: Site) -> Tensor:
    exponent, *others = np.unique(site.value(1)).tolist()
    if others or exponent not in (-1, -0.5, 0.5, 1, 2, 3, 4) or site.value(1).size > 1:
        raise ModelError("its exponent must be one number: -1, -0.5, 0.5, 1, 2, 3 or 4")
    if exponent >= 1:
        return _chain(site, *["multiply"] * int(exponent - 1), inputs=(site.x,) * int(exponent))
    return _chain(site, *["sqrt"] * (abs(exponent) == 0.5), *["reciprocal"] * (exponent < 0))


@rule("Cast")
def _cast(site: Site) -> Tensor:
    """Every float is the model's own dtype."""
    if site.attribute("to") not in (_FLOATS if site.x.dtype.kind == "f" else {7}):
        raise ModelError("on a device, floats can be cast only to floats")
    return site.x
