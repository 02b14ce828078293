"""This module turns rows of numbers, such as boxes or matrices, into a table that a kernel reads.

A formula gives each row of the table, in float64. NumPy evaluates it for rows on the host. For rows
on an accelerator it is traced into a kernel, so the host neither reads them nor waits for them.
"""

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple, Protocol

import numpy as np

from opkernels._backends import expression_code
from opkernels._core import dtypes, kernel
from opkernels._core.cache import BoundedCache
from opkernels._core.dtypes import FLOAT64, FLOATS, INDICES, DType
from opkernels._core.expressions import DOUBLE, Number, lifted, node
from opkernels._core.kernel import Launch
from opkernels._core.sources import SUFFIXES, Source
from opkernels._core.structs import PER_CALL, CType, Index
from opkernels._core.tensor import Array, Shape, TensorSpec
from opkernels._runtime import discovery, interop
from opkernels._runtime.arrays import to_host
from opkernels._runtime.plan import Plan

GROUP = 64
_DEVICE_DTYPES = (*FLOATS, FLOAT64, *INDICES)


class Formula(Hashable, Protocol):
    """A formula maps a row's numbers, a height and a width to a row of the table."""

    @property
    def dtype(self) -> DType: ...

    def __call__(self, row: Sequence[Number], height: Number, width: Number) -> list[Number]: ...


class Arguments(NamedTuple):
    dst: Annotated[Array, CType.pointer("Result")]
    src: Annotated[Array, CType.pointer("const Input")]
    rows: Index
    height: int
    width: int


@dataclass(frozen=True)
class Problem(kernel.Problem):
    formula: Formula
    source: TensorSpec
    rows: int
    size: tuple[int, int]

    @property
    def sources(self) -> tuple[TensorSpec, ...]:
        return (self.source,)

    @property
    def columns(self) -> int:
        return math.prod(self.source.shape) // self.rows

    @property
    def dst(self) -> TensorSpec:
        return TensorSpec((self.rows, len(_traced(self.formula, self.columns))), self.formula.dtype)


@dataclass(frozen=True, repr=False)
class Tabulate(kernel.Kernel):
    device: str
    family, name, dtypes = "table", "table_rows", _DEVICE_DTYPES

    def sources(self, problem: Problem) -> tuple[Source]:
        results, dtype = _traced(problem.formula, problem.columns), problem.source.dtype
        code = expression_code.statements(
            results, [f"row[{i}] = {{}}" for i in range(len(results))]
        )
        source = Source.of(
            f"image/table{SUFFIXES[self.device]}", DOUBLES=dtype == FLOAT64, SRC=dtype,
            DST=problem.formula.dtype, INPUTS=problem.columns, OUTPUTS=len(results), FORMULA=code,
        )  # fmt: skip
        return (source,)

    def prepare(self, problem: Problem, param: Any, device: Any) -> Launch:
        arguments = Arguments(PER_CALL, PER_CALL, problem.rows, *problem.size)
        bind = device.binder(*self.sources(problem), problem.rows, GROUP, arguments)
        return Launch(lambda src, dst, workspace: bind(dst, src))


@functools.lru_cache(64)
def _traced(formula: Formula, columns: int) -> list[Any]:
    row = [node("number", (), DOUBLE, setting=(i,)) for i in range(columns)]
    size = (node("size", (), DOUBLE, setting=(name,)) for name in ("height", "width"))
    return [lifted(value, formula.dtype.numpy) for value in formula(row, *size)]


_plans: BoundedCache[Plan] = BoundedCache(256)


class Rows(NamedTuple):
    """These are a caller's numbers. `array` is float64 if it is on the host, or else untouched."""

    array: Array
    shape: Shape
    device: Any  # the accelerator that holds them and can tabulate them, or None

    @classmethod
    def of(cls, name: str, value: Any) -> "Rows":
        if not isinstance(value, np.ndarray | list | tuple):
            try:
                view = interop.view(value := interop.detached(value, name), name)
                home = discovery.home(view, name)
            except TypeError:
                home = None
            if (
                home
                and home.computes_float64
                and view.size
                and dtypes.of(view.dtype) in _DEVICE_DTYPES
            ):
                return cls(value, view.shape, home)
        array = on_host(name, value)
        return cls(array, array.shape, None)

    def tabulated(self, formula: Formula, rows: int, columns: int, size: tuple[int, int]) -> Array:
        """Return the table of these numbers as `rows` of `columns`, where the numbers are."""
        if self.device is None:
            return _evaluated(formula, self.array.reshape(rows, columns), size)
        problem = Problem(
            formula,
            TensorSpec(self.shape, dtypes.of(interop.view(self.array, "numbers").dtype)),
            rows,
            size,
        )
        make: Callable[[], Plan] = functools.partial(
            Plan, problem, Tabulate(self.device.kind), None, self.device
        )
        return _plans.fetch((problem, self.device), make)._run(self.array, None)


def on_host(name: str, value: Any) -> np.ndarray:
    try:
        array = np.asarray(value if isinstance(value, list | tuple) else to_host(value))
        # NumPy would turn None into NaN, and drop an imaginary part.
        if (kind := array.dtype.kind) != "c" and not (kind == "O" and None in array):
            return array.astype(float)
    except (TypeError, ValueError):
        pass
    if isinstance(value, list | tuple) and True in (absent := [item is None for item in value]):
        raise TypeError(
            f"{name} must be an array of numbers, but item {absent.index(True)} is None"
        )
    raise TypeError(f"{name} must be an array of numbers, not {value!r:.60}")


@np.errstate(all="ignore")
def _evaluated(formula: Formula, rows: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    # NumPy's scalars are several times faster than its arrays of one element.
    results = formula(list(rows[0] if len(rows) == 1 else rows.T), *map(np.float64, size))
    table = np.empty((len(rows), len(results)), formula.dtype.numpy)
    for column, values in enumerate(results):
        table[:, column] = values
    return table
