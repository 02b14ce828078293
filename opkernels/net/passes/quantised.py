"""This pass finds integer kernels for what lies between a dequantise and a quantise.

Going forwards, it notes which tensors are bytes that were dequantised, and which are a function of
one byte. At each quantise it looks back for a way to make those bytes from others. It leaves every
float step in place, and those that nothing needs any more are then dropped.
"""

import dataclasses
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np

from opkernels import concat, conv2d, depth_to_space, elementwise, interpolate, pad, pool, tile
from opkernels import slice as slicing
from opkernels import transpose as transposing
from opkernels._core import chains, quantised
from opkernels._core.dtypes import FLOAT32, INT8, UINT8, DType
from opkernels._core.quantised import EVERY_BYTE, FLIP_SIGN, Arithmetic, Rounding
from opkernels._core.tensor import Quantisation
from opkernels._kernels.conv import quant
from opkernels._kernels.indexing import top_k
from opkernels._kernels.strided import bytewise
from opkernels._kernels.strided.bytewise import function_of
from opkernels._kernels.strided.copies import ByteOp
from opkernels.net.lowering import integer_weights
from opkernels.net.program import Program, Step, Tensor

MAX_DEPTH = 32  # A quantise looks back through at most this many steps.
MAX_SUM_FACTOR = 64  # Beyond this, a factor of 16 bits could move a sum by a quarter of a step.
_CLAMPS = ("relu", "relu6", "maximum", "minimum")
_FLOATS = Quantisation(1.0, 0)


class _Function(NamedTuple):
    """The tensor is `values[root]`."""

    root: Tensor
    values: np.ndarray


def compute_in_integers(program: Program) -> Program:
    if not any(function_of(step.param) for step in program.steps):
        return program
    rewriter = _Rewriter(program)
    for step in program.steps:
        rewriter.add(step)
    return program.with_steps(rewriter.steps)


class _Rewriter:
    def __init__(self, program: Program) -> None:
        self.steps: list[Step] = []
        self._results, self._readers = set(program.outputs.values()), program.readers()
        self._producers: dict[Tensor, Step] = {}
        self._functions: dict[Tensor, _Function] = {}
        self._replaced: dict[Tensor, Tensor] = {}
        self._made: dict[Hashable, Tensor] = {}

    def add(self, step: Step) -> None:
        step = step._replace(inputs=tuple(self._replaced.get(x, x) for x in step.inputs))
        x, y, function = step.inputs[0], step.outputs[0], function_of(step.param)
        if function == "quantise":
            self._replaced[y] = self._bytes(x, step.param.quantisation, step.layer, MAX_DEPTH)
        elif function == "lookup" and y not in self._results:
            root, values = self._function(x)
            table = quantised.looked_up(step.param.op.table, values)
            self._replaced[y] = self._lookup(step.layer, root, table, y.dtype)
        elif isinstance(step.param, top_k.Param) and step.param.scan and (of := self._levels(x)):
            self._keep(step._replace(inputs=of[:1]))  # Bytes have the order of their values.
        elif not self._rearrange_bytes(step):
            self._keep(step)

    def _keep(self, step: Step) -> Tensor:
        x, y = step.inputs[0], step.outputs[0]
        self.steps.append(step)
        self._producers[y] = step
        if function_of(step.param) == "dequantise":
            root, levels = self._function(x)
            values = quantised.dequantise(levels, step.param.quantisation)
            self._functions[y] = _Function(root, values)
        elif isinstance(step.param, elementwise.Param) and (found := self._composed(step)):
            self._functions[y] = found
        return y

    def _emit(self, like: Step, param: Any, *inputs: Tensor, dtype: DType = UINT8) -> Tensor:
        """Add the step that makes the bytes of `like`'s result."""
        return self._keep(Step(like.layer, param, inputs, (Tensor(like.outputs[0].shape, dtype),)))

    # Functions of one byte

    def _function(self, x: Tensor) -> _Function:
        return self._functions.get(x) or _Function(x, EVERY_BYTE)

    def _composed(self, step: Step) -> _Function | None:
        found = [
            self._functions.get(x) for x in step.inputs if x.value is None or x.value.size != 1
        ]
        if not (found and found[0]) or any(not f or f.root is not found[0].root for f in found):
            return None
        if (root := found[0].root).shape != step.output.shape:
            return None
        first, *others = (
            self._functions[x].values if x.value is None else x.value.item() for x in step.inputs
        )
        with np.errstate(over="ignore"):
            return _Function(root, chains.evaluate(step.param.chain, first, others).astype(FLOAT32))

    def _lookup(self, layer: str, root: Tensor, table: np.ndarray, dtype: DType = UINT8) -> Tensor:
        if dtype == root.dtype and np.array_equal(table, EVERY_BYTE):
            return root
        if (key := (root, table.tobytes(), dtype)) not in self._made:
            y = self._made[key] = Tensor(root.shape, dtype)
            self._keep(Step(layer, bytewise.lookup(table.tobytes(), dtype), (root,), (y,)))
            self._functions[y] = _Function(root, table)
        return self._made[key]

    # Bytes that were dequantised

    def _levels(self, x: Tensor) -> tuple[Tensor, Quantisation] | None:
        """Return the uint8 tensor that `x` stands for, if it is that dequantised or made signed."""
        step = self._producers.get(x)
        if step and function_of(step.param) == "dequantise":
            return step.inputs[0], step.param.quantisation
        if x.dtype == INT8 and step and function_of(step.param) == "lookup":
            root, values = self._function(x)
            return self._lookup(step.layer, root, values ^ 128), Quantisation(1.0, 128)
        return None

    def _rearrange_bytes(self, step: Step) -> bool:
        """Move a rearrangement before its inputs' dequantisation, and return whether it could."""
        if not _rearranges(step) or not all(levels := list(map(self._levels, step.inputs))):
            return False
        inputs, (of, *others) = zip(*filter(None, levels), strict=True)
        y, fill = step.output, _fill(step.param)
        if set(others) - {of} or quantised.dequantise(quantised.quantise(fill, of), of) != fill:
            return False
        moved = self._emit(step, _on_bytes(step.param, of), *inputs)
        back = bytewise.dequantise(of, y.dtype)
        back = bytewise.lookup(FLIP_SIGN, INT8) if y.dtype == INT8 else back
        self.add(Step(step.layer, back, (moved,), (y,)))
        return True

    # The bytes of a float tensor

    def _bytes(self, x: Tensor, to: Quantisation, layer: str, depth: int) -> Tensor:
        if (x, to) not in self._made:
            self._made[x, to] = self._without_floats(x, to, depth) or self._keep(
                Step(layer, bytewise.quantise(to), (x,), (Tensor(x.shape, UINT8),))
            )
        return self._made[x, to]

    def _without_floats(self, x: Tensor, to: Quantisation, depth: int) -> Tensor | None:
        if not (step := self._producers.get(x)):
            return None
        if function := self._functions.get(x):
            return self._lookup(step.layer, function.root, quantised.quantise(function.values, to))
        needs = {r.param.op if function_of(r.param) else id(r) for r in self._readers[x]}
        if len(needs) > 1 or not depth or len(step.outputs) > 1:
            return None
        if _rearranges(step) and step.inputs[0].dtype.is_float:
            inputs = (self._bytes(each, to, step.layer, depth - 1) for each in step.inputs)
            return self._emit(step, _on_bytes(step.param, to), *inputs)
        if isinstance(step.param, elementwise.Param):
            return self._clamp(step, to, depth) or self._binary(step, to)
        if isinstance(step.param, integer_weights.Param):
            return self._layer(step, to)
        return self._window(step, to)

    def _clamp(self, step: Step, to: Quantisation, depth: int) -> Tensor | None:
        """Quantise before a clamp, since the two commute."""
        chain = step.param.chain
        if len(step.inputs) > 1 or any(op.function not in _CLAMPS for op in chain):
            return None
        if not (before := self._without_floats(step.inputs[0], to, depth - 1)):
            return None
        root, levels = self._function(before)
        clamped = chains.evaluate(chain, quantised.dequantise(levels, to))
        return self._lookup(step.layer, root, quantised.quantise(clamped, to))

    def _binary(self, step: Step, to: Quantisation) -> Tensor | None:
        (op, *rest), sides = step.param.chain, []
        if rest or len(step.inputs) != 2 or op.function not in ("add", "subtract", "multiply"):
            return None
        for x, sign in zip(step.inputs, (1, -1 if op.function == "subtract" else 1), strict=True):
            x = x if x.value is None else dataclasses.replace(x, dtype=FLOAT32)
            levels, (scale, zero) = self._levels(x) or (x, _FLOATS)
            sides.append((levels, Quantisation(sign * scale, zero)))
        (x, x_of), (y, y_of) = sorted(sides, key=lambda side: side[0].dtype != UINT8)
        if op.function == "multiply":
            function, constants = op.function, Arithmetic.of_product(x_of, y_of, to)
        elif _can_add(x_of, to) and (y.dtype != UINT8 or _can_add(y_of, to)):
            function, constants = "add", Arithmetic.of_sum(x_of, y_of, to)
        else:
            return None
        if x.dtype != UINT8 or y.dtype not in (UINT8, FLOAT32) or not constants.is_tame:
            return None
        return self._emit(step, bytewise.Param(ByteOp(function, constants)), x, y)

    def _window(self, step: Step, to: Quantisation) -> Tensor | None:
        param, levels = step.param, self._levels(step.inputs[0])
        is_mean = isinstance(param, pool.Param) and param.kind == "average"
        is_linear = isinstance(param, interpolate.Param) and param.method == "linear"
        if not levels or not (is_mean or (is_linear and not param.antialias)):
            return None
        x, of = levels
        constants = Arithmetic.of_product(of, _FLOATS, to)
        # Interpolation's weights have 8 bits, which is too few for a result with finer steps.
        if not constants.is_tame or (is_linear and to.scale < of.scale):
            return None
        return self._emit(step, _with_arithmetic(param, constants, of), x)

    def _layer(self, step: Step, to: Quantisation) -> Tensor | None:
        param, levels = step.param, list(map(self._levels, step.inputs))
        if not all(levels) or not quant.is_clamp(param.activation) or param.residual_last:
            return None
        inputs, (of, *residual) = zip(*filter(None, levels), strict=True)
        if not all(_can_add(each, to) for each in residual):
            return None
        zeros, unit, bias = param.zero_points.tolist(), of.scale * param.scales, param.bias
        try:
            if bias is not None:
                with np.errstate(all="raise"):
                    bias = np.rint(param.bias / unit).astype(np.int32)
                if np.abs(bias * unit - param.bias).max() > to.scale / 4:
                    return None
            weight = param.scales.tolist(), zeros if len(set(zeros)) > 1 else zeros[0]
            layer = param._plain(bias=bias, quant=conv2d.Quant(of, weight, to, *residual))
            layer._epilogue(UINT8)
        except (ValueError, FloatingPointError):  # A scale is not positive, or a sum may overflow.
            return None
        return self._emit(step, layer, *inputs)


def _can_add(x: Quantisation, result: Quantisation) -> bool:
    return abs(x.scale) <= MAX_SUM_FACTOR * result.scale


def _rearranges(step: Step) -> bool:
    """Return whether each result is one of the inputs, or a fill, whatever their scale."""
    param = step.param
    if isinstance(param, pool.Param | interpolate.Param):
        return getattr(param, "kind", None) == "max" or getattr(param, "method", "") == "nearest"
    kinds = (module.Param for module in (concat, depth_to_space, pad, slicing, tile, transposing))
    return param is None or isinstance(param, tuple(kinds))


def _fill(param: Any) -> float:
    return param.value if isinstance(param, pad.Param) else getattr(param, "fill", 0)


def _on_bytes(param: Any, of: Quantisation) -> Any:
    """Return the Param that rearranges bytes as `param` does their values."""
    if isinstance(param, pool.Param | interpolate.Param):
        unchanged = Arithmetic(of.zero_point, rounding=Rounding(of.zero_point))
        return _with_arithmetic(param, unchanged, of)
    if isinstance(param, pad.Param):
        return param._replace(value=float(quantised.quantise(param.value, of)))
    return param._replace(dtype=None) if isinstance(param, transposing.Param) else param


def _with_arithmetic(param: Any, constants: Arithmetic, of: Quantisation) -> Any:
    if isinstance(param, interpolate.Param):
        return param._replace(arithmetic=constants, fill=param.fill / of.scale)
    return param._replace(arithmetic=constants)
