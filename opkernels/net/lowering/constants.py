"""This module does constant folding, for weights and for shape arithmetic.

The host computes the values, mostly with ONNX's evaluator, once the budget has paid for them.
"""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from opkernels._core import dtypes, ufuncs
from opkernels._core.cache import BoundedCache
from opkernels._core.dtypes import INT64, UINT64
from opkernels._core.errors import ModelError
from opkernels.net import branches
from opkernels.net.graph import OPSET, Graph, Node
from opkernels.net.limits import Budget
from opkernels.net.lowering import costs, integer_weights
from opkernels.net.lowering.context import RULES, LoweringContext, blamed
from opkernels.net.lowering.shapes import slice_index
from opkernels.net.program import Step, StepBuilder, Tensor

SHAPE_OPS = ("Shape", "Size")  # These do not read their input's values.
_NOT_FOLDABLE = (
    "Random", "Bernoulli", "Multinomial", "If", "Loop", "Scan", "Optional",
    # The cost of these has no simple bound, or their meaning differs between opsets.
    "RNN", "GRU", "LSTM", "RoiAlign", "MaxRoiPool", "MaxUnpool", "NonMaxSuppression", "DeformConv",
    "Col2Im", "GridSample", "DFT", "STFT", "Mel", "TfIdf", "String", "GroupNormalization",
    "LpPool", "ConvInteger", "QLinearConv", "HammingWindow",
)  # fmt: skip
# ONNX's evaluator is slow on these, and often wrong.
_WINDOWED = ("Conv", "ConvTranspose", "MaxPool", "AveragePool", "LRN", "Resize")
_TEXT = 8  # ONNX's code for strings
# These are folded again at each new shape, so their evaluators are kept, each with its node.
_SHAPE_ARITHMETIC = (
    "Add", "Sub", "Mul", "Div", "Mod", "Neg", "Floor", "Ceil", "Min", "Max", "Cast", "Gather",
    "Concat", "Equal", "Where", "Range", "Transpose", "Split",
)  # fmt: skip
_kept: BoundedCache[tuple[Node, Any]] = BoundedCache(1024)  # by the node's `id`


def can_evaluate(op: str) -> bool:
    import onnx.defs

    return onnx.defs.has(op, OPSET) and not op.startswith(_NOT_FOLDABLE) and "Sequence" not in op


def folded(
    graph: Graph, given: Mapping[str, np.ndarray] | None = None, budget: Budget | None = None
) -> Graph:
    """Return the graph with the `given` inputs as constants, and with constant nodes folded."""
    graph = integer_weights.kept(graph, given or ())
    known, nodes = {**graph.constants, **(given or {})}, []
    budget = budget or Budget(known.values())
    pending = list(reversed(graph.nodes))
    while pending:
        if (node := pending.pop()).op == "If" and node.inputs[0] in known:
            with blamed(node, ()):
                branch = branches.taken(node, known[node.inputs[0]])
            pairs = zip(branch.outputs, node.outputs, strict=True)
            pending += [Node("Identity", node.name, (x,), (y,), {}) for x, y in pairs if y]
            pending += reversed(branch.nodes)
            continue
        if not all(name in known for name in node.inputs if name):
            nodes.append(node)
            continue
        with blamed(node, ()):
            results = evaluate(
                node, [known[name] if name else None for name in node.inputs], budget
            )
            known.update(zip(node.outputs, results, strict=False))
    known.pop("", None)
    inputs = {name: value for name, value in graph.inputs.items() if name not in known}
    return dataclasses.replace(graph, inputs=inputs, nodes=tuple(nodes), constants=known).select()


def try_fold(
    node: Node, inputs: Sequence[Tensor | None], budget: Budget
) -> list[np.ndarray] | None:
    """Return the node's output values, or None if they depend on run-time data."""
    if node.op in SHAPE_OPS and inputs[0]:
        shape = inputs[0].shape[node.attributes.get("start") : node.attributes.get("end")]
        return [np.array(shape if node.op == "Shape" else math.prod(shape), np.int64)]
    if any(tensor and tensor.value is None for tensor in inputs):
        return None
    return evaluate(node, [tensor and tensor.value for tensor in inputs], budget)


@np.errstate(all="ignore")
def evaluate(node: Node, values: Sequence[Any], budget: Budget) -> list[np.ndarray]:
    if node.op == "Identity":
        return [values[0]]
    if node.op in SHAPE_OPS:
        return try_fold(node, [_tensor(values[0])], budget) or []
    if not can_evaluate(node.op):
        raise ModelError("it cannot be computed from constants")
    arrays = [x for x in values if x is not None]
    if node.attributes.get("to") == _TEXT or any(x.dtype.kind in "OSU" for x in arrays):
        raise ModelError("it works on strings")
    if node.attributes.get("training_mode") or (node.op == "Dropout" and np.any(values[2:3])):
        raise ModelError("it is in training mode")
    if node.op.startswith("Reduce") and not values[0].ndim:  # A scalar has no axes to name.
        node, values = node._replace(inputs=node.inputs[:1]), values[:1]
    if node.op in _WINDOWED:
        results = _by_rule(node, values, budget)
    else:
        cost, is_fill = costs.cost_of(node, values), node.op.startswith("Constant")
        budget.check_bytes(cost.values * (4 if is_fill else max(values[0].itemsize, 4)))
        budget.spend_work(cost.work)
        results = _EVALUATORS.get(node.op, _by_onnx)(node, values, budget)
    if any(node.outputs[len(results) :]):
        raise ValueError(f"it has {len(results)} results for {len(node.outputs)} outputs")
    for result in results:
        budget.check_tensor("its result", result.shape)
        budget.spend_bytes(result.nbytes)
    return results


def _by_onnx(node: Node, values: Sequence[Any], _: Budget) -> list[np.ndarray]:
    from onnx.reference import ReferenceEvaluator

    from opkernels.net.node_proto import node_proto

    def make() -> tuple[Node, Any]:
        return node, ReferenceEvaluator(node_proto(node), opsets={"": OPSET})

    try:
        evaluator = (_kept.fetch(id(node), make) if node.op in _SHAPE_ARITHMETIC else make())[1]
        results = evaluator.run(None, dict(zip(node.inputs, values, strict=True)))
    except MemoryError:
        raise
    except Exception as error:  # The evaluator has no exception type of its own.
        raise ValueError(str(error.__cause__ or error)) from error
    return [np.asarray(result) for result in results]


def _tensor(value: np.ndarray) -> Tensor:
    return Tensor(value.shape, dtypes.of(value.dtype), value)


def _lowered(node: Node, values: Sequence[Any], budget: Budget) -> tuple[Tensor, list[Step], Any]:
    """Lower the node as if its first input were data. Return that, the steps and the result."""
    x, builder = Tensor(values[0].shape, dtypes.FLOAT32), StepBuilder()
    inputs = [x, *(None if value is None else _tensor(value) for value in values[1:])]
    made = RULES[node.op].lower(
        LoweringContext(node, inputs, builder, "exact", budget, lambda _: None)
    )
    return x, builder.steps, made


def _by_rule(node: Node, values: Sequence[Any], budget: Budget) -> list[np.ndarray]:
    """Run the node's own steps on the reference device."""
    x, steps, made = _lowered(node, values, budget)
    if not dtypes.of(values[0].dtype).is_float:
        raise ModelError(f"its input must be floats, not {values[0].dtype}")
    for step in filter(lambda step: step.param, steps):
        budget.check_tensor("its result", step.output.shape)
        budget.check_bytes(4 * (cost := costs.cost_of_step(step)).values)
        budget.spend_work(cost.work)
    known = {x: values[0]}
    for step in steps:
        source = known[step.inputs[0]]
        if step.param:
            source = step.operator.plan_for(source, step.param, "reference")(source)
        known[step.output] = source.reshape(step.output.shape)
    return [known[y] for y in ([made] if isinstance(made, Tensor) else made)]


def _padded(node: Node, values: Sequence[Any], budget: Budget) -> list[np.ndarray]:
    """Pad a constant of any dtype. ONNX's evaluator cannot crop."""
    x, (_, steps, made) = values[0], _lowered(node, values, budget)
    if not steps:
        return [x]
    sides, mode = steps[0].param.widths, steps[0].param.mode
    cuts = zip(x.shape, sides, strict=True)
    kept = x[tuple(slice(max(-a, 0), max(n + min(b, 0), 0)) for n, (a, b) in cuts)]
    given = values[2] if len(values) > 2 and np.size(values[2]) and values[2] is not None else 0
    fill = np.ravel(given)[0]
    if not (kept.size and math.prod(made.shape)):
        return [np.full(made.shape, fill, x.dtype)]
    settings: Any = {"constant_values": fill} if mode == "constant" else {}
    return [np.pad(kept, np.maximum(sides, 0), mode, **settings)]


def _reshaped(node: Node, values: Sequence[Any], budget: Budget) -> list[np.ndarray]:
    return [values[0].reshape(_lowered(node, values, budget)[2].shape)]


def _filled(node: Node, values: Sequence[Any], _: Budget) -> list[np.ndarray]:
    """Return a broadcast, which takes no memory until something reads it."""
    value = np.reshape(node.attributes.get("value", np.float32(0)), ())
    return [np.broadcast_to(value, values[0].tolist())]


def _expanded(_: Node, values: Sequence[Any], __: Budget) -> list[np.ndarray]:
    x, shape = values
    return [np.broadcast_to(x, np.broadcast_shapes(x.shape, tuple(np.ravel(shape).tolist())))]


def _sliced(_: Node, values: Sequence[Any], __: Budget) -> list[np.ndarray]:
    return [np.asarray(values[0][slice_index(values[0].shape, *values[1:])])]


def _divided(node: Node, values: Sequence[Any], budget: Budget) -> list[np.ndarray]:
    """Fold Div, Mod or Pow. Integers get the exact results that a device gives."""
    x, y = values
    if x.dtype.kind not in "iu" or y.dtype.kind not in "iu":
        return _by_onnx(node, values, budget)
    names = {
        "Div": "divide",
        "Pow": "power",
        "Mod": "fmod" if node.attributes.get("fmod") else "mod",
    }
    domain = UINT64 if x.dtype == UINT64 else INT64
    return [ufuncs.evaluate(names[node.op], domain, dtypes.of(x.dtype), x, y)]


def _dequantised(node: Node, values: Sequence[Any], _: Budget) -> list[np.ndarray]:
    x, scale, zero, *_rest = *values, None
    return [integer_weights.dequantised(x, scale, zero, node.attributes)]


def _quantised(node: Node, values: Sequence[Any], budget: Budget) -> list[np.ndarray]:
    x, scale, zero, *_ = *values, None
    if zero is None or zero.dtype.kind not in "iu":
        return _by_onnx(node, values, budget)
    scale, offset = (integer_weights.spread(a, x.shape, node.attributes) for a in (scale, zero))
    y, limits = np.rint(x.astype(np.float32) / scale.astype(np.float32)), np.iinfo(zero.dtype)
    return [np.asarray(np.clip(y + offset, limits.min, limits.max)).astype(zero.dtype)]


def _combined(node: Node, values: Sequence[Any], budget: Budget) -> list[np.ndarray]:
    x, y = values
    if x.dtype != y.dtype or x.dtype.kind not in "iuf":
        return _by_onnx(node, values, budget)
    return [np.asarray(_ARITHMETIC[node.op](x, y))]


def _gathered(node: Node, values: Sequence[Any], budget: Budget) -> list[np.ndarray]:
    (x, indices), axis = values, node.attributes.get("axis", 0)
    is_valid = -x.ndim <= axis < x.ndim and indices.dtype.kind == "i" and indices.size
    if not (is_valid and -x.shape[axis] <= indices.min() <= indices.max() < x.shape[axis]):
        return _by_onnx(node, values, budget)
    return [np.asarray(x.take(indices, axis))]


_ARITHMETIC: dict[str, Any] = {"Add": np.add, "Sub": np.subtract, "Mul": np.multiply}
# On these, ONNX's evaluator is wasteful, or differs from ONNX Runtime and from the rules for data.
# It is also slow to import, and most exporters' arithmetic on shapes needs no more than these.
_EVALUATORS = {
    "ConstantOfShape": _filled,
    "Expand": _expanded,
    "Pad": _padded,
    "DequantizeLinear": _dequantised,
    "QuantizeLinear": _quantised,
    "Slice": _sliced,
    "Gather": _gathered,
    **dict.fromkeys(_ARITHMETIC, _combined),
    **dict.fromkeys(("Div", "Mod", "Pow"), _divided),
    **dict.fromkeys(("Reshape", "Flatten", "Squeeze", "Unsqueeze"), _reshaped),
}
