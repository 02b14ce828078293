"""These rules lower ONNX's reductions and CumSum."""

from collections.abc import Sequence

from opkernels import cumsum, pool, reduce
from opkernels._core.dtypes import INT8, INT16, INT64, UINT8, UINT16, UINT32
from opkernels._core.errors import ModelError
from opkernels._core.integers import axis_of
from opkernels._kernels.reduce.problem import KINDS
from opkernels.net.lowering.context import LoweringContext, rule
from opkernels.net.lowering.logic import cast
from opkernels.net.program import Tensor

_KINDS = {"Reduce" + kind.title().replace("_", ""): kind for kind in KINDS}
_KINDS |= {"GlobalAveragePool": "mean", "GlobalMaxPool": "max"}


@rule(*_KINDS)
def _reduce(context: LoweringContext) -> Tensor:
    x, op, rank = context.x, context.node.op, context.x.rank
    first = 2 if op.startswith("Global") else 0
    every = () if context.attribute("noop_with_empty_axes") else range(first, rank)
    given = context.numbers(1, every)
    # PyTorch gives a scalar the axes 0 and -1.
    axes = [] if not rank and set(given) <= {0, -1} else sorted({axis_of(a, rank) for a in given})
    y = reduced(context, _KINDS[op], x, axes)
    if context.attribute("keepdims", 1):
        return y
    return context.reshape(y, [y.shape[i] for i in range(rank) if i not in axes])


def reduced(context: LoweringContext, kind: str, x: Tensor, axes: Sequence[int]) -> Tensor:
    """Reduce over `axes`, which are sorted, and keep them with a size of 1.

    The mean of each feature map always becomes a global pool, so that fusion can find it.
    """
    if x.dtype in (INT8, UINT8, INT16, UINT16, UINT32):  # The kernels lack these.
        return cast(context, reduced(context, kind, cast(context, x, INT64), axes), x.dtype)
    is_map = x.rank == 4 and not x.is_empty and x.dtype.is_float
    if kind == "mean" and is_map and list(axes) in ([2, 3], [1, 2]):
        return context.apply(pool.Param("average", layout="NCHW" if 3 in axes else "NHWC"), x)
    return context.apply(reduce.Param(kind, axes), x)


@rule("CumSum")
def _cumulative_sum(context: LoweringContext) -> Tensor:
    if len(axis := context.numbers(1, [])) != 1:
        raise ModelError("its axis must be one number")
    exclusive, reverse = (bool(context.attribute(name)) for name in ("exclusive", "reverse"))
    return context.apply(cumsum.Param(axis[0], exclusive=exclusive, reverse=reverse), context.x)
