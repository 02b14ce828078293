"""A reduction combines the values along some axes. A scan gives each running sum along one."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from opkernels._core import dtypes, kernel
from opkernels._core.dtypes import BOOL, FLOATS, INDICES, DType
from opkernels._core.tensor import TensorSpec

COMBINES = ("add", "multiply", "greater", "lesser", "log_add_exp")
# One of these is applied to each value, and one to each result. "average" divides by the count.
FUNCTIONS = ("unchanged", "absolute", "square", "average", "root", "logarithm")


class Kind(NamedTuple):
    combine: str
    before: str = "unchanged"
    after: str = "unchanged"


KINDS = {
    "sum": Kind("add"),
    "mean": Kind("add", after="average"),
    "max": Kind("greater"),
    "min": Kind("lesser"),
    "prod": Kind("multiply"),
    "l1": Kind("add", "absolute"),
    "l2": Kind("add", "square", "root"),
    "sum_square": Kind("add", "square"),
    "log_sum": Kind("add", after="logarithm"),
    "log_sum_exp": Kind("log_add_exp"),
}


class Scan(NamedTuple):
    exclusive: bool  # whether a sum leaves out its own element
    reverse: bool


@dataclass(frozen=True)
class Problem(kernel.Problem):
    """The reduced `axes` stay in the result, with a size of 1. A scan is a "sum" along one axis."""

    kind: str
    source: TensorSpec
    axes: tuple[int, ...]
    result_dtype: DType
    scan: Scan | None = None

    @classmethod
    def of(
        cls, kind: str, src: TensorSpec, axes: Any, dtype: str | None, scan: Scan | None = None
    ) -> "Problem":
        if src.dtype == BOOL and kind not in ("max", "min"):
            raise TypeError(f'booleans have only "max" and "min", not "{kind}"')
        if not src.dtype.is_float and (kind == "log_sum_exp" or dtype):
            what = "a dtype for the result" if dtype else f'"{kind}"'
            raise TypeError(f"{what} needs a src of floats, not {src.dtype}")
        return cls(kind, src, tuple(sorted(axes)), dtypes.of(dtype or src.dtype), scan)

    @property
    def sources(self) -> tuple[TensorSpec]:
        return (self.source,)

    @property
    def dst(self) -> TensorSpec:
        sizes = (
            n if self.scan or i not in self.axes else 1 for i, n in enumerate(self.source.shape)
        )
        return TensorSpec(tuple(sizes), self.result_dtype)

    @property
    def count(self) -> int:
        return math.prod(self.source.shape[axis] for axis in self.axes)


def identity(combine: str, dtype: DType) -> Any:
    """Return the result of combining no values."""
    if combine in ("add", "multiply"):
        return int(combine == "multiply")
    if dtype.is_float:
        return math.inf if combine == "lesser" else -math.inf
    if dtype == BOOL:
        return int(combine == "lesser")
    return dtype.limits.max if combine == "lesser" else dtype.limits.min


class Reduce(kernel.Kernel):
    """This is the base class of the family. `tile` is the neighbouring elements handled at once."""

    family = "reduce"
    dtypes: tuple[DType, ...] = (*FLOATS, *INDICES, BOOL)

    def refusal(self, problem: Any, traits: Any) -> str | None:
        if not isinstance(problem, Problem):
            return "it pools only globally"
        if problem.result_dtype not in self.dtypes:
            return f"{problem.result_dtype} is for the reference device"
        return None
