"""A norm divides sets of values by a measure of their size, and then scales and shifts them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from opkernels._core import dtypes, kernel
from opkernels._core.activations import Activation
from opkernels._core.device import Device
from opkernels._core.dtypes import FLOAT32, FLOATS, DType
from opkernels._core.integers import ceil_div, round_up
from opkernels._core.kernel import Launch, in_sequence
from opkernels._core.param import real
from opkernels._core.tensor import Array, Shape, TensorSpec

KINDS = ("layer", "rms", "l2", "l1")
# A group norm has three stages, each of which is a launch:
#   moments: for each chunk of pixels and each channel, it writes three planes: the chunk's first
#       value, the chunk's mean less that value, and the sum of squared deviations from that mean.
#   factors: for each image and channel, it writes three planes, which are m, a and b.
#   apply: each result is the activation of (x - m) a + b.
STAGES = ("moments", "factors", "apply")

Vector: TypeAlias = tuple[Shape, bytes]  # float64 values that broadcast to a row


@dataclass(frozen=True)
class Problem(kernel.Problem):
    source: TensorSpec
    result_dtype: DType
    epsilon: float
    row: Shape  # The source is a matrix, whose rows are its last axes.
    vectors: tuple[Vector, ...]  # the scale, the bias and any slopes

    @property
    def columns(self) -> int:
        return math.prod(self.row)

    @property
    def sources(self) -> tuple[TensorSpec]:
        return (self.source,)

    @property
    def dst(self) -> TensorSpec:
        return TensorSpec(self.source.shape, self.result_dtype)

    @property
    def rows(self) -> int:
        return math.prod(self.source.shape) // max(self.columns, 1)

    @np.errstate(over="ignore")
    def constants(self, dtype: Any = np.float32) -> np.ndarray:
        """Return each of `vectors` as a whole row, one after another."""
        arrays = (np.frombuffer(values).reshape(shape) for shape, values in self.vectors)
        return np.array([np.broadcast_to(array, self.row) for array in arrays], dtype).ravel()


@dataclass(frozen=True)
class LayerProblem(Problem):
    """Each row is normalised on its own, as `layer_norm.Param` defines for each kind."""

    kind: str

    @property
    def weight(self) -> float:
        """Return the factor of a row's sums, which makes means of them if the kind uses means."""
        return 1 / max(self.columns, 1) if self.kind in ("layer", "rms") else 1


@dataclass(frozen=True)
class GroupProblem(Problem):
    """A row is a pixel. Each group of neighbouring columns is normalised over an image's rows."""

    groups: int
    activation: Activation

    @property
    def images(self) -> int:
        return self.source.shape[0]

    @property
    def pixels(self) -> int:
        return math.prod(self.source.shape[1:-1])

    def in_stages(self, device: Device, chunk: int, binds: Sequence[Callable[..., Any]]) -> Launch:
        """Join the stages, each of which is bound to its result, `src` and the last result."""
        moments, factors = (
            TensorSpec((self.images, count, 3, self.columns), FLOAT32)
            for count in (ceil_div(self.pixels, chunk), 1)
        )
        start = round_up(moments.nbytes, 256)

        def bind(src: Array, dst: Array, workspace: Array) -> Callable[[], None]:
            parts = device.part(workspace, 0, moments), device.part(workspace, start, factors)
            stages = zip(binds, (*parts, dst), (None, *parts), strict=True)
            return in_sequence(*(stage(result, src, last) for stage, result, last in stages))

        return Launch(bind, workspace=start + factors.nbytes)


class Norm(kernel.Kernel):
    """This is the base class of both families. `tile` is the columns handled at once."""

    dtypes: tuple[DType, ...] = FLOATS

    def refusal(self, problem: Problem, traits: Any) -> str | None:
        if problem.result_dtype not in self.dtypes:
            return f"{problem.result_dtype} is for the reference device"
        return None


def result_dtype(src: TensorSpec, wanted: str | None) -> DType:
    return src.dtype if wanted is None else dtypes.of(wanted)


def checked_epsilon(epsilon: Any) -> float:
    if not 0 <= real("epsilon", epsilon) < 1e38:
        raise ValueError(f"epsilon must be finite and at least 0, not {epsilon!r}")
    return float(epsilon)


def checked_numbers(name: str, values: Any) -> np.ndarray:
    array = np.asarray(values)
    if dtypes.of(array.dtype).kind not in "fiu":
        raise TypeError(f"{name} must be numbers, not {values!r:.60}")
    return array.astype(np.float64)


def per_column(row: Shape, **vectors: np.ndarray) -> tuple[Vector, ...]:
    """Check that each vector broadcasts to a row, and return them in a hashable form."""
    for name, values in vectors.items():
        try:
            np.broadcast_to(values, row)
        except ValueError:
            raise ValueError(f"{name} must broadcast to {row}, not be {values.shape}") from None
    return tuple((values.shape, values.tobytes()) for values in vectors.values())
