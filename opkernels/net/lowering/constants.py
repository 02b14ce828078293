"""This module does constant folding, for weights and for shape arithmetic.

ONNX's reference evaluator computes the values on the host.
"""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from opkernels._core.errors import ModelError
from opkernels.net.graph import OPSET, Graph, Node
from opkernels.net.program import Tensor

SHAPE_OPS = ("Shape", "Size")  # These do not read their input's values.
_NOT_FOLDABLE = ("Random", "Bernoulli", "Multinomial", "If", "Loop", "Scan", "Sequence", "Optional")


def can_evaluate(op: str) -> bool:
    import onnx.defs

    return onnx.defs.has(op, OPSET) and not op.startswith(_NOT_FOLDABLE) and "Sequence" not in op


def folded(graph: Graph, given: Mapping[str, np.ndarray] | None = None) -> Graph:
    """Return the graph with the `given` inputs as constants, and with constant nodes folded."""
    known, nodes = {**graph.constants, **(given or {})}, []
    for node in graph.nodes:
        if not all(name in known for name in node.inputs if name):
            nodes.append(node)
            continue
        try:
            known.update(
                zip(node.outputs, evaluate(node, list(map(known.get, node.inputs))), strict=False)
            )
        except ValueError as error:
            raise ModelError(f"{node.op} {node.name} cannot take its constants: {error}") from error
    known.pop("", None)
    inputs = {name: value for name, value in graph.inputs.items() if name not in known}
    return dataclasses.replace(graph, inputs=inputs, nodes=tuple(nodes), constants=known).select()


def try_fold(node: Node, inputs: Sequence[Tensor | None]) -> list[np.ndarray] | None:
    """Return the node's output values, or None if they depend on run-time data."""
    if node.op in SHAPE_OPS and inputs[0]:
        shape = inputs[0].shape[node.attributes.get("start") : node.attributes.get("end")]
        return [np.array(shape if node.op == "Shape" else math.prod(shape), np.int64)]
    if any(tensor and tensor.value is None for tensor in inputs):
        return None
    return evaluate(node, [tensor and tensor.value for tensor in inputs])


def evaluate(node: Node, values: Sequence[Any]) -> list[np.ndarray]:
    if node.op == "Identity":
        return [values[0]]
    from onnx.reference import ReferenceEvaluator

    from opkernels.net.node_proto import node_proto

    try:
        evaluator = ReferenceEvaluator(node_proto(node), opsets={"": OPSET})
        with np.errstate(all="ignore"):
            results = evaluator.run(None, dict(zip(node.inputs, values, strict=True)))
    except MemoryError:
        raise
    except Exception as error:  # The evaluator has no exception type of its own.
        raise ValueError(str(error.__cause__ or error)) from error
    return [np.asarray(result) for result in results]
