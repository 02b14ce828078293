"""This module draws test cases for elementwise ops and strided copies, and verifies the results."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from hypothesis import strategies as st

from opkernels import concat, depth_to_space, elementwise, pad, tile, transpose, ufunc
from opkernels import slice as slicing
from opkernels._core import chains, functions, ufuncs
from opkernels._core.chains import Chain
from opkernels._core.compare import assert_within, rounding
from opkernels._core.dtypes import BOOL, FLOAT32, FLOATS, INT8, UINT8, of
from opkernels._core.functions import FUNCTIONS
from opkernels._core.integers import round_up
from opkernels._core.kernel import Kernel
from opkernels._core.tensor import Shape
from opkernels._kernels.strided import bytewise, reference
from opkernels._kernels.strided.copies import DTYPES, ByteOp
from opkernels.testing import quantised
from opkernels.testing.case import Case, Run
from opkernels.testing.sizes import near

FUNCTION_ERROR = 1e-6  # This is each function's relative error. OpenCL allows 5 ulps.
_SHAPES = st.builds(
    lambda outer, rows, columns: (*outer, rows, columns),
    st.lists(st.integers(1, 4), max_size=3),
    near(8) | st.just(300),
    near(16) | near(4),
) | st.sampled_from([(), (1,), (20_000,)])
_SIDES = st.integers(2, 5) | near(32).filter(lambda n: n > 1)


@st.composite
def cases(draw: st.DrawFn, kernel: Kernel, dtypes: Sequence[str]) -> Case:
    dtype, shape = draw(st.sampled_from([*dtypes, *FLOATS])), draw(_SHAPES)
    is_copy = dtype in (UINT8, INT8) and draw(st.integers(0, 2)) == 2
    if kernel.needs.get("byte_op") and not is_copy:
        return _byte_op(draw, shape, dtype)
    typed = (
        kernel.needs.get("ufunc") or kernel.needs.get("byte_op") or dtype not in (*FLOATS, UINT8)
    )
    if kernel.needs.get("byte_op") is None and typed and (dtype in FLOATS or draw(st.booleans())):
        return _ufunc(draw, shape, dtype)
    makers: list[Any] = [_transposition] if typed else [_chain, _transposition, _chain]
    if shape and (typed or dtype != UINT8):
        padding = functools.partial(_padding, [0, 1] if typed else [0, -np.inf, 2.5])
        makers += [_concatenation, _slice, _depth_to_space, padding, _tiling]
    others = [each for each in FLOATS if each != dtype]
    cast = draw(
        st.sampled_from(
            FLOATS if dtype == UINT8 and not typed else [None, None, *others * (dtype in FLOATS)]
        )
    )
    if kernel.needs.get("picture"):
        makers, shape = [_interleaving], (2, draw(st.integers(2, 4)), 4 * draw(near(256)))
    if kernel.needs.get("transposition"):
        unit = draw(st.sampled_from([1, 8]))  # Aligned sides take wide accesses.
        makers = [_last_axis_transposition]
        shape = tuple(round_up(draw(_SIDES), unit) for _ in range(3))
    param, shapes = draw(st.sampled_from(makers))(draw, shape, cast)
    return Case(
        param, shapes, dtype, draw(st.integers(0, 2**16)),
        nonfinite=draw(st.booleans()), pitch=draw(st.sampled_from([0, 1, 16])),
    )  # fmt: skip


def _chain(draw: st.DrawFn, shape: Shape, cast: str | None) -> tuple[Any, Any]:
    binary = st.sampled_from(functions.names(2))
    with_number = st.tuples(binary, st.sampled_from([0.0, 0.25, -3.0, 40.0]))
    unary = st.sampled_from(functions.names(1))
    chain = draw(st.lists(binary | with_number | unary, max_size=3))
    param = elementwise.Param(*chain, dtype=cast)
    return param, _broadcastable(draw, shape, 1 + sum(op.takes_source for op in param.chain))


def _ufunc(draw: st.DrawFn, shape: Shape, dtype: str) -> Case:
    names = [name for name in ufuncs.NAMES if ufuncs.UFUNCS[name].formula(of(dtype))]
    name = draw(st.sampled_from(names) | st.just("cast"))
    given = [draw(st.sampled_from(FLOATS)) if dtype in FLOATS else dtype for _ in range(2)]
    return Case(
        ufunc.Param(name, dtype=draw(st.sampled_from(DTYPES)) if name == "cast" else None),
        _broadcastable(draw, shape, arity := ufuncs.UFUNCS[name].arity),
        (BOOL, *given)[-arity:], draw(st.integers(0, 2**16)),
        nonfinite=draw(st.booleans()), pitch=draw(st.sampled_from([0, 1, 16])),
    )  # fmt: skip


def _byte_op(draw: st.DrawFn, shape: Shape, dtype: str) -> Case:
    function = draw(st.sampled_from(["lookup", "add", "multiply", "dequantise"]))
    shape = draw(st.sampled_from([shape, (3, 5, 21), (*shape[:-1], 150)]))
    shapes: Any = shape
    given: Any = dtype
    if dtype in FLOATS and draw(st.booleans()):
        param = bytewise.quantise(draw(quantised.QUANTISATIONS))
    elif function == "lookup":
        param = bytewise.lookup(draw(quantised.TABLES), draw(st.sampled_from([UINT8, INT8])))
        given = INT8 if dtype == INT8 else UINT8
    elif function == "dequantise":
        result = of(dtype) if dtype in FLOATS else FLOAT32
        param, given = bytewise.dequantise(draw(quantised.QUANTISATIONS), result), UINT8
    else:
        constants, given = draw(quantised.arithmetic(function)), (UINT8, UINT8)
        if dtype in FLOATS:
            constants, given = constants._replace(y_zero=0), (UINT8, FLOAT32)
        param, shapes = bytewise.Param(ByteOp(function, constants)), _broadcastable(draw, shape, 2)
    if shapes is shape and draw(st.booleans()):
        param = param._replace(axes=tuple(draw(st.permutations(range(len(shape))))))
    return Case(
        param, shapes, given, draw(st.integers(0, 2**16)),
        nonfinite=draw(st.booleans()), pitch=draw(st.sampled_from([0, 1, 16])),
    )  # fmt: skip


def _broadcastable(draw: st.DrawFn, shape: Shape, count: int) -> tuple[Shape, ...]:
    shapes = []
    for _ in range(count):
        some = tuple(draw(st.sampled_from([size, 1])) for size in shape)
        shapes.append(draw(st.sampled_from([shape, some, shape[-1:]])))
    return tuple(shapes)


def _transposition(draw: st.DrawFn, shape: Shape, cast: str | None) -> tuple[Any, Any]:
    return transpose.Param(draw(st.permutations(range(len(shape)))), dtype=cast), shape


def _last_axis_transposition(draw: st.DrawFn, shape: Shape, cast: str | None) -> tuple[Any, Any]:
    """Draw a transposition that moves the last axis."""
    axes = draw(st.sampled_from([(0, 2, 1), (2, 1, 0), (2, 0, 1), (1, 2, 0)]))
    return transpose.Param(axes, dtype=cast), shape


def _interleaving(draw: st.DrawFn, shape: Shape, cast: str | None) -> tuple[Any, Any]:
    if draw(st.booleans()):
        return bytewise.quantise(draw(quantised.QUANTISATIONS))._replace(axes=(0, 2, 1)), shape
    return transpose.Param((0, 2, 1), dtype=cast), shape


def _concatenation(draw: st.DrawFn, shape: Shape, cast: str | None) -> tuple[Any, Any]:
    axis, sizes = (
        draw(st.integers(0, len(shape) - 1)),
        draw(st.lists(st.integers(0, 9), max_size=3)),
    )
    return concat.Param(axis), (shape, *((*shape[:axis], n, *shape[axis + 1 :]) for n in sizes))


def _slice(draw: st.DrawFn, shape: Shape, cast: str | None) -> tuple[Any, Any]:
    parts = [st.slices(size).filter(range(size).__getitem__) for size in shape]
    return slicing.Param([draw(st.just(slice(None)) | part) for part in parts]), shape


def _depth_to_space(draw: st.DrawFn, shape: Shape, cast: str | None) -> tuple[Any, Any]:
    block, layout = draw(st.integers(1, 3)), draw(st.sampled_from(["NCHW", "NHWC"]))
    sizes = {"N": 2, "C": draw(near(8)) * block**2, "H": draw(near(2)), "W": draw(near(8))}
    order = draw(st.sampled_from(["DCR", "CRD"]))
    return depth_to_space.Param(block, order=order, layout=layout), tuple(map(sizes.get, layout))


def _padding(
    values: list[float], draw: st.DrawFn, shape: Shape, cast: str | None
) -> tuple[Any, Any]:
    sides = st.just((0, 0)) | st.tuples(st.integers(0, 3), st.integers(0, 3))
    widths = [(0, 0)] * (len(shape) - 2) + [draw(sides) for _ in shape[-2:]]
    mode = draw(st.sampled_from(["constant", "edge", "reflect", "symmetric", "wrap"]))
    return pad.Param(widths, mode=mode, value=draw(st.sampled_from(values))), shape


def _tiling(draw: st.DrawFn, shape: Shape, cast: str | None) -> tuple[Any, Any]:
    repeats = [draw(st.integers(1, 3)) for _ in shape[-3:]]
    return tile.Param([1] * (len(shape) - 3) + repeats), shape


def verify(run: Run) -> None:
    """Check that copies are exact, and that each function is within its error."""
    p: Any = run.case.problem
    for i, (result, spec) in enumerate(zip(run.results, p.outputs, strict=True)):
        exact = np.empty(spec.shape, float if spec.dtype.is_float else spec.dtype)
        tolerance, in_range = np.zeros(spec.shape), np.ones(spec.shape, bool)
        parts: tuple[Any, ...]
        for copy in (copy for copy in p.spread() if copy.views[0].array == i):
            if p.byte_op:
                values = reference.byte_values(p.byte_op, *reference.operands(copy, run.sources))
                parts = values, 0, True
            elif p.ufunc:
                parts = _of_ufunc(p, reference.ufunc_values(p, copy, run.sources))
            else:
                parts = _expected(copy.chain, *reference.operands(copy, run.sources))
            for array, values in zip((exact, tolerance, in_range), parts, strict=True):
                reference.view(array, copy.sizes, copy.views[0])[...] = values
        if not spec.dtype.is_float:
            np.testing.assert_array_equal(result, exact, strict=True)
            continue
        tolerance += np.where(tolerance > 0, rounding(exact, spec.dtype), 0)
        assert_within(result[in_range], exact[in_range], spec.dtype, tolerance[in_range])


def _of_ufunc(problem: Any, values: np.ndarray) -> tuple[Any, ...]:
    """Return what `_expected` does, for a ufunc's values."""
    size = _magnitude(values.astype(float))
    selects = problem.ufunc in ("where", "cast") and problem.sources[-1].dtype.is_float
    return values, 0 if selects else FUNCTION_ERROR * size, (size == 0) | (size > 1e-30)


@np.errstate(all="ignore")
def _expected(chain: Chain, x: np.ndarray, *others: np.ndarray) -> tuple[np.ndarray, ...]:
    """Return a chain's values, their tolerances, and a mask of where it stays in float32's range.

    Each function adds an error of its own, and propagates the error of its input.
    """
    error, in_range, rest = np.zeros(x.shape), np.ones(x.shape, bool), iter(others)
    for op in chain:
        x, second = np.asarray(x, float), [next(rest)] if op.takes_source else []
        error = error + FUNCTIONS[op.function].input_error * _magnitude(x)
        x, *ends = (chains.evaluate((op,), at, second) for at in (x, x - error, x + error))
        passed = np.nan_to_num(np.fmax(*(np.abs(end - x) for end in ends)), posinf=0)
        error = passed + FUNCTION_ERROR * _magnitude(x)
        in_range &= ~np.isfinite(x) | (x == 0) | (np.abs(np.log10(np.abs(x))) < 30)
    return x, error, in_range


def _magnitude(x: np.ndarray) -> np.ndarray:
    return np.abs(np.nan_to_num(x, posinf=0, neginf=0))
