"""This private operator runs a network's byte ops: see `ByteOp`."""

from collections.abc import Sequence

from opkernels._core import layouts
from opkernels._core.dtypes import UINT8, DType
from opkernels._core.param import BaseParam
from opkernels._core.quantised import Arithmetic, Rounding
from opkernels._core.tensor import Quantisation, Shape, TensorSpec, broadcast_shape
from opkernels._kernels import strided
from opkernels._kernels.strided.copies import ByteOp, Copy, Problem, StridedView, broadcast
from opkernels._runtime.operator import Operator
from opkernels._runtime.registry import register


class Param(BaseParam):
    """The sources broadcast together. An op of one source may also permute its `axes`."""

    op: ByteOp
    dtype: DType
    axes: Shape | None

    def __init__(self, op: ByteOp, dtype: DType = UINT8, axes: Shape | None = None) -> None:
        self._freeze(op=op, dtype=dtype, axes=axes)

    @property
    def quantisation(self) -> Quantisation:
        """Return that of the bytes which are quantised or dequantised."""
        function, (zero, scale, _, _, rounding), _ = self.op
        return Quantisation(scale, rounding.zero_point if function == "quantise" else zero)

    def _result_shape(self, shapes: Sequence[Shape]) -> Shape | None:
        return None if self.axes else broadcast_shape(shapes)

    def _keeps_images_apart(self, rank: int) -> bool:
        return not self.axes or self.axes[0] == 0

    def _problem(self, *sources: TensorSpec) -> Problem:
        copy = broadcast([source.shape for source in sources])
        if self.axes:
            sizes = tuple(copy.sizes[axis] for axis in self.axes)
            copy = Copy(sizes, (StridedView.through(sizes), copy.views[1].along(self.axes)))
        return Problem(sources, (TensorSpec(copy.sizes, self.dtype),), (copy,), byte_op=self.op)


def quantise(to: Quantisation) -> Param:
    return Param(ByteOp("quantise", Arithmetic(0, to.scale, rounding=Rounding(to.zero_point))))


def dequantise(of: Quantisation, dtype: DType) -> Param:
    return Param(ByteOp("dequantise", Arithmetic(of.zero_point, of.scale)), dtype)


def lookup(table: bytes, dtype: DType = UINT8) -> Param:
    return Param(ByteOp("lookup", table=table), dtype)


def function_of(param: object) -> str | None:
    """Return the name of a Param's byte op, or None if it is another operator's."""
    return param.op.function if isinstance(param, Param) else None


OPERATOR = register(
    Operator(__name__, Param, strided.KERNELS, inputs=strided.SOURCES, layout=layouts.any_order)
)
