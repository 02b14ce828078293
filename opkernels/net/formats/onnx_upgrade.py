"""Nodes of any opset from 7 on, in the words of the graph's own."""

from typing import Any

import numpy as np

from opkernels.net.graph import Node

_INTS, _FLOAT = np.int64, np.float32
# The opset from which these attributes are inputs, in their order
_BECAME_INPUTS: dict[str, tuple[int, dict[str, Any]]] = {
    "Clip": (11, {"min": _FLOAT, "max": _FLOAT}),
    "Pad": (11, {"pads": _INTS, "value": _FLOAT}),
    "Slice": (10, {"starts": _INTS, "ends": _INTS, "axes": _INTS}),
    "Split": (13, {"split": _INTS}),
    "Squeeze": (13, {"axes": _INTS}),
    "Unsqueeze": (13, {"axes": _INTS}),
    "Upsample": (9, {"scales": _FLOAT}),
    "Dropout": (12, {"ratio": _FLOAT}),
    "ReduceSum": (13, {"axes": _INTS}),
    **{
        f"Reduce{kind}": (18, {"axes": _INTS})
        for kind in ("Mean", "Max", "Min", "Prod", "L1", "L2")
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
    """It adds to `constants`, under names that are not among those or the `tensors`."""

    def __init__(self, opset: int, constants: dict[str, np.ndarray], tensors: set[str]) -> None:
        self._opset, self._constants, self._taken = opset, constants, {*constants, *tensors}

    def __call__(self, node: Node) -> list[Node]:
        node = self._with_inputs(node)
        op, opset, attributes = node.op, self._opset, dict(node.attributes)
        if op == "Constant" and (key := next(iter(attributes), None)) in _CONSTANTS:
            self._constants[node.outputs[0]] = np.array(attributes[key], _CONSTANTS[key])
            return []
        if op == "Upsample" or (op == "Resize" and opset < 11):
            mode = attributes.get("mode", "nearest").replace("bilinear", "linear")
            attributes = {
                "mode": mode,
                "coordinate_transformation_mode": "asymmetric",
                "nearest_mode": "floor",
            }
            node = node._replace(op="Resize", inputs=(node.inputs[0], "", node.inputs[1]))
        elif op == "Split" and not any(node.inputs[1:]):
            attributes["num_outputs"] = len(node.outputs)
        elif op in ("BatchNormalization", "Cast"):  # the shapes and the types say as much
            attributes = {k: v for k, v in attributes.items() if k not in ("spatial", "round_mode")}
        elif op in ("Softmax", "LogSoftmax") and opset < 13 and attributes.get("axis") != -1:
            return self._softmax_of_rows(node)
        elif op == "Swish":
            return self._swish(node)
        return [node._replace(attributes=attributes)]

    def _with_inputs(self, node: Node) -> Node:
        since, kinds = _BECAME_INPUTS.get(node.op, (0, {}))
        if self._opset >= since:
            return node
        given = node.attributes
        inputs = [
            self._constant(node, np.array(given[k], kinds[k])) if k in given else "" for k in kinds
        ]
        while inputs and not inputs[-1]:
            inputs.pop()
        rest = {key: value for key, value in given.items() if key not in kinds}
        return node._replace(inputs=(node.inputs[0], *inputs), attributes=rest)

    def _softmax_of_rows(self, node: Node) -> list[Node]:
        """It used to take all the axes from `axis` on together."""
        shape = self._new(node, "Shape", *node.inputs)
        rows = self._new(node, "Flatten", *node.inputs, axis=node.attributes.get("axis", 1))
        result = self._new(node, node.op, *rows.outputs, axis=-1)
        return [
            shape,
            rows,
            result,
            Node("Reshape", node.name, result.outputs + shape.outputs, node.outputs, {}),
        ]

    def _swish(self, node: Node) -> list[Node]:
        alpha = self._constant(node, np.array(node.attributes.get("alpha", 1), _FLOAT))
        scaled = self._new(node, "Mul", *node.inputs, alpha)
        gate = self._new(node, "Sigmoid", *scaled.outputs)
        return [scaled, gate, Node("Mul", node.name, node.inputs + gate.outputs, node.outputs, {})]

    def _new(self, node: Node, op: str, *inputs: str, **attributes: Any) -> Node:
        name = self._unused(f"{node.name}/{op.lower()}")
        return Node(op, name, inputs, (name,), attributes)

    def _constant(self, node: Node, value: np.ndarray) -> str:
        name = self._unused(f"{node.name}/constant")
        self._constants[name] = value
        return name

    def _unused(self, name: str) -> str:
        while name in self._taken:
            name += "_"
        self._taken.add(name)
        return name
