"""Rearrange channels into blocks of pixels.

>>> import numpy as np
>>> op(np.float32([1, 2, 3, 4]).reshape(1, 4, 1, 1), Param(2))[0, 0]
array([[1., 2.],
       [3., 4.]], dtype=float32)
>>> plan((1, 8, 5, 5), "float32", Param(2, order="CRD")).out_shape
(1, 2, 10, 10)
"""

from opkernels._core import layouts
from opkernels._core.integers import whole
from opkernels._core.maps import LAYOUTS, Maps
from opkernels._core.param import MapsParam, one_of
from opkernels._core.tensor import TensorSpec
from opkernels._kernels import strided
from opkernels._kernels.strided.copies import Copy, Problem, StridedView
from opkernels._runtime.operator import Operator
from opkernels._runtime.registry import register

__all__ = ["Param", "op", "plan"]


class Param(MapsParam):
    """This immutable Param spreads each pixel's channels over `block` × `block` pixels.

    order: "DCR", as in TensorFlow and ONNX, or "CRD", as in PyTorch's `pixel_shuffle`.
    layout: "NCHW" or "NHWC".

    >>> Param(2, order="CRD")
    Param(block=2, order='CRD', layout='NCHW')
    """

    block: int
    order: str
    layout: str

    def __init__(self, block: int, *, order: str = "DCR", layout: str = "NCHW") -> None:
        self._freeze(
            block=whole("block", block, 1),
            order=one_of("order", order, ("DCR", "CRD")),
            layout=one_of("layout", layout, LAYOUTS),
        )

    def _keeps_images_apart(self, rank: int) -> bool:
        return True

    def _problem(self, src: TensorSpec) -> Problem:
        given, block = Maps.of(src.shape, self.layout), self.block
        channels, extra = divmod(given.channels, block**2)
        if extra:
            raise ValueError(
                f"src must have a multiple of {block**2} channels, not {given.channels}"
            )
        result = Maps(given.batch, channels, given.height * block, given.width * block)
        # y and x count within a block.
        sizes = dict(zip("NCHWyx", (*given._replace(channels=channels), block, block), strict=True))
        axes = self.layout.replace("C", "yxC" if self.order == "DCR" else "Cyx")
        dst = self.layout.replace("HW", "HyWx")
        box = tuple(sizes[axis] for axis in dst)
        read = StridedView.through(tuple(sizes[axis] for axis in axes)).along(
            list(map(axes.index, dst))
        )
        copy = Copy(box, (StridedView.through(box), read))
        return strided.problem([src], [result.shape(self.layout)], [copy])


_OPERATOR = register(
    Operator(
        __name__, Param, strided.KERNELS, inputs=strided.ONE_SOURCE, layout=layouts.channels_last
    )
)
op, plan = _OPERATOR.entry_points()
