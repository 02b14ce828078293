"""This module finds the rows of a head's output whose scores pass a threshold."""

from typing import NamedTuple

import numpy as np

from opkernels._core.tensor import Array
from opkernels._runtime.arrays import to_host
from opkernels.net import model
from opkernels.net.detection.heads import END_TO_END, Layout
from opkernels.net.graph import Graph, Input, Node


class Candidates(NamedTuple):
    """These are rows, with their undecoded boxes, and the score and index of each one's best class.

    A score that is NaN passes every threshold, so that it is noticed.
    """

    rows: np.ndarray
    boxes: np.ndarray
    scores: np.ndarray
    classes: np.ndarray


class Selector:
    """A selector reads one model's outputs.

    The class scores are nearly all of an output. So a device reduces them before the download,
    and the host looks only at those of the rows that may pass.
    """

    def __init__(self, layout: Layout, device: str) -> None:
        self._layout = layout
        self._reduce = model.compile(_reduction(layout), device)

    def __call__(self, output: Array, threshold: float) -> Candidates:
        layout, objectness = self._layout, self._layout.head.objectness
        if layout.head is END_TO_END:
            table = layout.table(to_host(output))
            rows, scores, classes = np.arange(len(table)), table[:, 4], table[:, 5]
        elif isinstance(output, np.ndarray):
            table = layout.table(output)
            bounds = table[:, 4] if objectness else table[:, layout.class_columns].max(1)
            rows = np.flatnonzero(~(bounds <= threshold))
            each = table[rows, layout.class_columns]
            scores, classes = each.max(1), each.argmax(1)
        else:
            reduced = self._reduce(output)
            table, best, index = (layout.table(to_host(reduced[name])) for name in _RESULTS)
            rows, scores, classes = np.arange(len(table)), best[:, 0], index[:, 0]
        if objectness:
            scores = scores * table[rows, 4]
        kept = np.flatnonzero(~(scores <= threshold))
        return Candidates(rows[kept], table[rows[kept], :4], scores[kept], classes[kept])


_RESULTS = ("lead", "best", "index")


def _reduction(layout: Layout) -> Graph:
    """Return the graph that gives the columns before the classes, the best score and its index."""
    axis, columns = 1 if layout.transposed else 2, layout.class_columns
    values = {"zero": 0, "start": columns.start, "stop": columns.stop, "axis": axis}
    nodes = (
        Node("Slice", "lead", ("output", "zero", "start", "axis"), ("lead",), {}),
        Node("Slice", "scores", ("output", "start", "stop", "axis"), ("scores",), {}),
        Node("ReduceMax", "best", ("scores", "axis"), ("best",), {}),
        Node("ArgMax", "index", ("scores",), ("index",), {"axis": axis}),
    )
    constants = {name: np.array([value], np.int64) for name, value in values.items()}
    return Graph("best_classes", {"output": Input(None)}, _RESULTS, nodes, constants)
