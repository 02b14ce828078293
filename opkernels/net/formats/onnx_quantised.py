"""This module rewrites ONNX's QOperator form as QDQ, the one form that a graph has.

Each quantised operator becomes the float one, between DequantizeLinear and QuantizeLinear nodes.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from opkernels._core.errors import ModelError
from opkernels._core.maps import TO_NCHW, TO_NHWC
from opkernels.net.graph import Node

_MICROSOFT = "com.microsoft."


class _Form(NamedTuple):
    """This gives the positions of a node's inputs. A tensor's scale and zero point follow it."""

    op: str
    tensors: tuple[int, ...]
    result: int  # of the result's scale and zero point
    bias: int | None = None
    plain: tuple[int, ...] = ()  # These come first, and are not quantised.


FORMS = {
    "QLinearConv": _Form("Conv", (0, 3), 6, 8),
    "QLinearMatMul": _Form("MatMul", (0, 3), 6),
    f"{_MICROSOFT}QGemm": _Form("Gemm", (0, 3), 7, 6),
    f"{_MICROSOFT}QLinearConcat": _Form("Concat", (), 0),
    f"{_MICROSOFT}QLinearWhere": _Form("Where", (1, 4), 7, plain=(0,)),
    **{f"{_MICROSOFT}QLinear{op}": _Form(op, (0, 3), 6) for op in ("Add", "Mul")},
    **{
        f"{_MICROSOFT}QLinear{op}": _Form(op, (0,), 3)
        for op in ("Sigmoid", "LeakyRelu", "Softmax", "AveragePool", "GlobalAveragePool")
    },
}
RENAMED = {_MICROSOFT + op: op for op in ("QuantizeLinear", "DequantizeLinear")}


def as_qdq(node: Node, name: Callable[[str], str]) -> list[Node]:
    """Return the nodes that replace one of FORMS. `name` makes a name unique."""
    form, nodes = FORMS[node.op], list[Node]()
    given, attributes = (*node.inputs, *[""] * 9), dict(node.attributes)

    def add(op: str, *inputs: str, **settings: Any) -> str:
        made = name(f"{node.name}/{op.lower()}")
        nodes.append(Node(op, made, inputs[: len(inputs) - (not inputs[-1])], (made,), settings))
        return made

    places = form.tensors or range(2, len(node.inputs), 3)
    required = [*form.plain, *places, *(at + 1 for at in places)]
    if not places or not all(given[at] for at in required):
        raise ModelError(f"{node.op} {node.name} lacks an input or its scale")
    axes = _axes(form.op, attributes) + (1,) * len(places)
    floats = [
        add("DequantizeLinear", *given[i : i + 3], axis=a)
        for i, a in zip(places, axes, strict=False)
    ]
    if form.bias and given[form.bias]:
        scale = add("Mul", given[1], given[4])
        if (alpha := attributes.get("alpha", 1)) != 1:
            attributes["beta"] = alpha
        floats.append(add("DequantizeLinear", given[form.bias], scale, axis=-1))
    is_nhwc = attributes.pop("channels_last", 0)
    if attributes.pop("opset", 13) < 13 and attributes.get("axis") != -1:
        shape, rows = add("Shape", *floats), add("Flatten", *floats, axis=attributes.get("axis", 1))
        y = add("Reshape", add("Softmax", rows), shape, allowzero=1)
    else:
        floats = [add("Transpose", *floats, perm=TO_NCHW)] if is_nhwc else floats
        y = add(form.op, *(given[at] for at in form.plain), *floats, **attributes)
        nodes[-1] = nodes[-1]._replace(name=node.name)
        y = add("Transpose", y, perm=TO_NHWC) if is_nhwc else y
    scale, zero = given[form.result : form.result + 2]
    if scale:  # Without a zero point, the result has the type of the inputs.
        zero = zero or add("CastLike", add("Sub", scale, scale), given[places[0]])
        y = add("QuantizeLinear", y, scale, zero)
    return [*nodes[:-1], nodes[-1]._replace(outputs=node.outputs[:1])]


def _axes(op: str, attributes: Mapping[str, Any]) -> tuple[int, ...]:
    """Return the axis along which each operand may have several scales."""
    return {"Conv": (1, 0), "Gemm": (0, 1 - attributes.get("transB", 0)), "MatMul": (-2, -1)}.get(
        op, ()
    )
