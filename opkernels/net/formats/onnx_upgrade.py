"""This module converts ONNX nodes of any opset from 7 on to the graph's own opset."""

import collections
import math
from collections.abc import Collection
from typing import Any

import numpy as np

from opkernels._core.errors import ModelError
from opkernels.net import branches
from opkernels.net.formats import onnx_quantised
from opkernels.net.graph import Node

_INTS, _FLOAT = np.int64, np.float32
# Each entry gives the opset at which these attributes became inputs, and lists them in input order.
_BECAME_INPUTS: dict[str, tuple[int, dict[str, Any]]] = {
    "Clip": (11, {"min": _FLOAT, "max": _FLOAT}),
    "Pad": (11, {"pads": _INTS, "value": _FLOAT}),
    "Slice": (10, {"starts": _INTS, "ends": _INTS, "axes": _INTS}),
    "Split": (13, {"split": _INTS}),
    "Squeeze": (13, {"axes": _INTS}),
    "Unsqueeze": (13, {"axes": _INTS}),
    "Upsample": (9, {"scales": _FLOAT}),
    "Dropout": (12, {"ratio": _FLOAT}),
    "TopK": (10, {"k": _INTS}),
    "ReduceSum": (13, {"axes": _INTS}),
    **{
        f"Reduce{kind}": (18, {"axes": _INTS})
        for kind in ("Mean", "Max", "Min", "Prod", "L1", "L2", "LogSum", "LogSumExp", "SumSquare")
    },
}
_CONSTANTS = {
    "value": None,
    "value_float": _FLOAT,
    "value_floats": _FLOAT,
    "value_int": _INTS,
    "value_ints": _INTS,
}


class Upgrade:
    """An upgrade converts one node per call, and adds the constants it needs to `constants`.

    The names that it makes up clash with neither `constants` nor `tensors`. `defaults` names the
    constants that a caller may replace.
    """

    def __init__(
        self,
        opset: int,
        constants: dict[str, np.ndarray],
        tensors: set[str],
        defaults: Collection[str],
    ) -> None:
        self._opset, self._constants, self._taken = opset, constants, {*constants, *tensors}
        self._defaults, self._repeats = defaults, collections.Counter[str]()

    def __call__(self, node: Node) -> list[Node]:
        node = self._with_inputs(node)
        op, opset, attributes = node.op, self._opset, dict(node.attributes)
        if not any(node.outputs):
            return []
        if op == "If":
            return [branches.rewritten(node, self)]
        if op == "Constant" and len(attributes) == 1 and (key := min(attributes)) in _CONSTANTS:
            self._constants[node.outputs[0]] = np.array(attributes[key], _CONSTANTS[key])
            return []
        if op in onnx_quantised.FORMS:
            return onnx_quantised.as_qdq(node, self._unique_name)
        if op in onnx_quantised.RENAMED:
            return [node._replace(op=onnx_quantised.RENAMED[op])]
        if op == "Upsample" or (op == "Resize" and opset < 11):
            return self._old_resize(node)
        if op == "Split" and not any(node.inputs[1:]):
            attributes.setdefault("num_outputs", len(node.outputs))
        elif op in ("BatchNormalization", "Cast"):  # Shapes and types imply these attributes.
            attributes = {k: v for k, v in attributes.items() if k not in ("spatial", "round_mode")}
        elif (
            op in ("Softmax", "LogSoftmax", "Hardmax")
            and opset < 13
            and attributes.get("axis") != -1
        ):
            return self._softmax_of_rows(node)
        elif op == "Scatter":
            node = node._replace(op="ScatterElements")
        elif op == "GridSample" and attributes.get("mode") in ("linear", "cubic"):
            attributes["mode"] = f"bi{attributes['mode']}"
        elif op == "Swish":
            return self._swish(node)
        elif op == "Gelu":
            return self._gelu(node)
        elif op == "RMSNormalization":
            return self._rms_norm(node)
        return [node._replace(attributes=attributes)]

    def _with_inputs(self, node: Node) -> Node:
        since, kinds = _BECAME_INPUTS.get(node.op, (0, {}))
        if self._opset >= since:
            return node
        given = node.attributes
        inputs = [
            self._constant(node, np.array(given[k], kinds[k], ndmin=k == "k")) if k in given else ""
            for k in kinds
        ]
        while inputs and not inputs[-1]:
            inputs.pop()
        rest = {key: value for key, value in given.items() if key not in kinds}
        return node._replace(inputs=(node.inputs[0], *inputs), attributes=rest)

    def _old_resize(self, node: Node) -> list[Node]:
        """Convert an Upsample, or a Resize of opset 10, which rounds up on an axis that shrinks."""
        x, scales = node.inputs[:2]
        mode = node.attributes.get("mode", "nearest").replace("bilinear", "linear")

        def settings(rounding: str) -> dict[str, Any]:
            fixed = {"mode": mode, "coordinate_transformation_mode": "asymmetric"}
            return fixed | {"nearest_mode": rounding}

        def resize(x: str, scales: str, rounding: str) -> Node:
            return Node("Resize", node.name, (x, "", scales), node.outputs, settings(rounding))

        known = None if scales in self._defaults else self._constants.get(scales)
        if node.op == "Upsample" or mode != "nearest" or (known is not None and np.all(known >= 1)):
            return [resize(x, scales, "floor")]
        if known is not None and np.all(known <= 1):
            return [resize(x, scales, "ceil")]
        one = self._constant(node, np.array(1, _FLOAT))
        down, up = (self._new(node, op, scales, one) for op in ("Min", "Max"))
        shrunk = self._new(node, "Resize", x, "", down.name, **settings("ceil"))
        return [down, up, shrunk, resize(shrunk.name, up.name, "floor")]

    def _softmax_of_rows(self, node: Node) -> list[Node]:
        """Convert a softmax from before opset 13, which flattens all the axes from `axis` on."""
        shape = self._new(node, "Shape", *node.inputs)
        rows = self._new(node, "Flatten", *node.inputs, axis=node.attributes.get("axis", 1))
        result = self._new(node, node.op, *rows.outputs, axis=-1)
        return [
            shape,
            rows,
            result,
            Node("Reshape", node.name, (result.name, shape.name), node.outputs, {"allowzero": 1}),
        ]

    def _swish(self, node: Node) -> list[Node]:
        decomposition, (x,) = _Decomposition(self, node), node.inputs
        scaled = decomposition.add("Mul", x, node.attributes.get("alpha", 1))
        return decomposition.end("Mul", x, decomposition.add("Sigmoid", scaled))

    def _gelu(self, node: Node) -> list[Node]:
        decomposition, (x,) = _Decomposition(self, node), node.inputs
        add, form = decomposition.add, node.attributes.get("approximate", "none")
        if form == "none":
            odd = add("Erf", add("Mul", x, math.sqrt(0.5)))
        elif form == "tanh":
            cubic = add("Add", x, add("Mul", add("Mul", add("Mul", x, x), x), 0.044715))
            odd = add("Tanh", add("Mul", cubic, math.sqrt(2 / math.pi)))
        else:
            raise ModelError(
                f'Gelu {node.name} must have approximate "none" or "tanh", not {form!r}'
            )
        return decomposition.end("Mul", add("Mul", x, 0.5), add("Add", odd, 1))

    def _rms_norm(self, node: Node) -> list[Node]:
        decomposition, (x, scale) = _Decomposition(self, node), node.inputs
        add, axis = decomposition.add, node.attributes.get("axis", -1)
        first, zero, one = (self._constant(node, np.array(n, _INTS)) for n in (axis, 0, 1))
        axes = add("Range", first, zero if axis < 0 else add("Size", add("Shape", x)), one)
        mean = add("ReduceMean", add("Mul", x, x), axes)
        size = add("Sqrt", add("Add", mean, node.attributes.get("epsilon", 1e-5)))
        return decomposition.end("Mul", add("Div", x, size), scale)

    def _new(self, node: Node, op: str, *inputs: str, **attributes: Any) -> Node:
        name = self._unique_name(f"{node.name}/{op.lower()}")
        return Node(op, name, inputs, (name,), attributes)

    def _constant(self, node: Node, value: np.ndarray) -> str:
        name = self._unique_name(f"{node.name}/constant")
        self._constants[name] = value
        return name

    def _unique_name(self, stem: str) -> str:
        name = stem
        while name in self._taken:
            self._repeats[stem] += 1
            name = f"{stem}{self._repeats[stem] + 1}"
        self._taken.add(name)
        return name


class _Decomposition:
    """A decomposition collects the nodes that replace a function the graph's opset lacks."""

    def __init__(self, upgrade: Upgrade, node: Node) -> None:
        self._upgrade, self._node, self._nodes = upgrade, node, list[Node]()

    def add(self, op: str, *operands: str | float) -> str:
        """Add a node, and return its output. A number takes the type of the function's input."""
        inputs = [x if isinstance(x, str) else self._number(x) for x in operands]
        self._nodes.append(self._upgrade._new(self._node, op, *inputs))
        return self._nodes[-1].name

    def end(self, op: str, *inputs: str) -> list[Node]:
        return [*self._nodes, Node(op, self._node.name, inputs, self._node.outputs, {})]

    def _number(self, value: float) -> str:
        constant = self._upgrade._constant(self._node, np.array(value, _FLOAT))
        return self.add("CastLike", constant, self._node.inputs[0])
