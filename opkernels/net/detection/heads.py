"""A head is the convention of a family of detectors: how it is fed, and what its output means.

The output is a table, with a row for each anchor or detection. Its first four columns are a box.
"""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from opkernels._core.integers import ceil_div

Size = tuple[int, int]
_ULTRALYTICS = {"fit": "letterbox", "fill": 114, "order": "RGB", "scale": 1 / 255}
_YOLOX = {"fit": "letterbox", "align": "top_left", "fill": 114, "order": "BGR"}
_PYRAMIDS = (8, 16, 32), (8, 16, 32, 64), (8, 16, 32, 64, 128), (4, 8, 16, 32), (4, 8, 16), (16, 32)


class Head(NamedTuple):
    """This describes one family.

    boxes: "offsets" from a grid cell, with the logarithms of the sizes, in strides; "centres", with
        the sizes, in pixels; or "corners", in pixels, which are followed by a score and a class.
    objectness: whether the class scores follow a column that multiplies them.
    iou: the family's own threshold for suppression, or None if the network needs none.
    """

    name: str
    preprocessing: Mapping[str, Any]
    boxes: str
    objectness: bool
    iou: float | None

    @property
    def first_class(self) -> int:
        """Return the column of the first class's score."""
        return 4 + self.objectness


YOLOX = Head("yolox", _YOLOX, "offsets", True, 0.45)
YOLOX_DECODED = Head("yolox_decoded", _YOLOX, "centres", True, 0.45)
V5 = Head("v5", _ULTRALYTICS, "centres", True, 0.45)
V8 = Head("v8", _ULTRALYTICS, "centres", False, 0.7)
END_TO_END = Head("end_to_end", _ULTRALYTICS, "corners", False, None)
HEADS = {head.name: head for head in (YOLOX, YOLOX_DECODED, V5, V8, END_TO_END)}


class Layout(NamedTuple):
    """This says how to read one model's output.

    transposed: whether the rows lie along the last axis.
    classes: the number of classes. An end-to-end head does not show it.
    strides: those of the feature maps whose cells are the rows, if they are known.
    extras: what the columns past the classes hold, if there are any.
    fractions: whether the boxes are shares of the input's sides, as in TFLite files, not pixels.
    """

    head: Head
    output: str
    transposed: bool = False
    classes: int | None = None
    strides: tuple[int, ...] | None = None
    extras: str | None = None
    fractions: bool = False

    def table(self, output: np.ndarray) -> np.ndarray:
        """Return a view of the first picture's rows."""
        table = output[0] if output.ndim == 3 else output
        return table.T if self.transposed else table

    def in_pixels(self, boxes: np.ndarray, size: Size) -> np.ndarray:
        return boxes * np.tile(size[::-1], 2) if self.fractions else boxes

    @property
    def class_columns(self) -> slice:
        return slice(self.head.first_class, self.head.first_class + (self.classes or 0))


def strides_of(cells: float, size: Size) -> tuple[int, ...] | None:
    """Return the strides of the feature pyramid that has this many cells, or None if none has."""
    for strides in _PYRAMIDS:
        if cells == sum(ceil_div(size[0], s) * ceil_div(size[1], s) for s in strides):
            return strides
    return None


@functools.lru_cache(8)
def grid(strides: tuple[int, ...], size: Size) -> np.ndarray:
    """Return each cell's left edge, top edge and stride, in pixels and in the order of the rows."""
    levels = []
    for stride in strides:
        y, x = np.mgrid[: size[0] : stride, : size[1] : stride].reshape(2, -1)
        levels.append(np.stack([x, y, np.full_like(x, stride)], 1))
    return np.concatenate(levels)


def corners(layout: Layout, boxes: np.ndarray, rows: np.ndarray, size: Size) -> np.ndarray:
    """Decode the boxes of `rows` to x0, y0, x1, y1 in the pixels of an input of `size`."""
    boxes = layout.in_pixels(boxes.astype(np.float64), size)
    if layout.head.boxes == "corners":
        return boxes
    centres, sides = boxes[:, :2], boxes[:, 2:]
    if layout.head.boxes == "offsets":
        cells = grid(layout.strides, size)[rows]
        centres, sides = centres * cells[:, 2:] + cells[:, :2], np.exp(sides) * cells[:, 2:]
    return np.concatenate([centres - sides / 2, centres + sides / 2], 1)
