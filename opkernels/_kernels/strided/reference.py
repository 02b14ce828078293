"""The reference of the strided family: NumPy views, and the functions in float64."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opkernels._core.device import Shape
from opkernels._core.kernel import Kernel, Launch, each_source, register
from opkernels._kernels.strided.problem import (
    BINARY,
    DTYPES,
    Copy,
    ElementwiseOp,
    Problem,
    StridedView,
)

FORMULAS: dict[str, Callable[..., np.ndarray]] = {
    **{name: getattr(np, name) for name in BINARY[:6]},
    **{name: getattr(np, name) for name in ("tanh", "exp", "sqrt", "abs", "reciprocal", "log")},
    "prelu": lambda x, slope: np.where(x < 0, x * slope, x),
    "fill": lambda x, value: np.full_like(x, value),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "silu": lambda x: x / (1 + np.exp(-x)),
    "hard_swish": lambda x: x * np.clip(x / 6 + 0.5, 0, 1),
}


def view(array: np.ndarray, sizes: Shape, walk: StridedView) -> np.ndarray:
    strided, size = np.lib.stride_tricks.as_strided, array.itemsize
    first = strided(array, (walk.start + 1,), (size,))[walk.start :]
    return strided(first, sizes, [step * size for step in walk.steps])


def formulas(
    chain: Sequence[ElementwiseOp], others: Sequence[np.ndarray]
) -> list[Callable[[np.ndarray], np.ndarray]]:
    """Each link, with its second operand."""
    rest = iter(others)

    def bound(link: ElementwiseOp) -> Callable[[np.ndarray], np.ndarray]:
        formula = FORMULAS[link.function]
        if link.function not in BINARY:
            return formula
        other = next(rest) if link.takes_source else link.value
        return lambda x: formula(x, other)

    return list(map(bound, chain))


def operands(move: Copy, sources: Sequence[np.ndarray]) -> list[np.ndarray]:
    return [view(sources[walk.source], move.sizes, walk) for walk in move.views[1:]]


class Reference(Kernel):
    family, device, name = "strided", "reference", "strided_reference"
    dtypes = (*DTYPES, "float64")

    def prepare(self, problem: Problem, param: Any, device: Any) -> Launch:
        @np.errstate(all="ignore")
        def run(src: Any, dst: np.ndarray, workspace: None) -> None:
            for move in problem.spread():
                x, *others = operands(move, each_source(src))
                for formula in formulas(move.chain, others):
                    x = formula(np.asarray(x, np.float64))
                view(dst, move.sizes, move.views[0])[...] = x

        return Launch(lambda *arrays: functools.partial(run, *arrays))


KERNELS = register(Reference())
