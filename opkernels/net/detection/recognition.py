"""This module tells which head a model has, or refuses the model.

Shapes alone cannot tell: YOLOX, decoded YOLOX, YOLOv6 and a transposed YOLOv8 may all give
(1, 8400, 85). So the graph, its metadata and the values of one trial run are evidence too.
"""

from collections.abc import Mapping

import numpy as np

from opkernels._core.errors import ModelError
from opkernels.net import model
from opkernels.net.detection import description, heads
from opkernels.net.detection.heads import END_TO_END, V5, V8, YOLOX, YOLOX_DECODED, Head, Layout
from opkernels.net.graph import Graph

MAX_OFFSET = 16  # No raw box reaches this, in cells or as a logarithm. Boxes in pixels do.
MAX_FRACTION = 2  # No box reaches this as a fraction of the picture.
MAX_SCORE = 1.01  # A probability may be rounded to above 1.
_GIVE_HEAD = "give --head (head= in Python)"
_ORIENTED = "it has an oriented (OBB) head, and rotated boxes are not supported"
_EXTRAS = {"segment": "masks", "pose": "keypoints"}


def check_task(graph: Graph) -> None:
    """Refuse a model that is of another kind on the face of it, before it is compiled."""
    task = graph.metadata.get("task", "detect")
    if task == "obb":
        raise _refusal(graph, _ORIENTED)
    if task != "detect" and task not in _EXTRAS and "names" in graph.metadata:
        raise _refusal(graph, f"its metadata says that its task is {task!r:.40}")
    if "DETR" in graph.metadata.get("head", "") or "GridSample" in _operators(graph):
        raise _refusal(graph, "it has a DETR head, and only YOLO's heads are supported")


def recognised(
    graph: Graph, outputs: Mapping[str, np.ndarray], size: heads.Size, head: Head | None, names: int
) -> Layout:
    """Return how to read the graph, given its `outputs` for an input of `size`.

    `head` is the caller's choice, if there is one. `names` counts the class names, or is 0.
    """
    name, masks = _outputs(graph, outputs)
    output = outputs[name]
    try:
        if not np.isfinite(output).all():
            raise ModelError("is not finite")
        if head is END_TO_END or (head is None and _is_end_to_end(graph, output, size)):
            layout = _end_to_end(name, output, masks)
        else:
            layout = _dense(graph, name, output, masks, size, head, names)
        table = layout.table(output)
        layout = layout._replace(fractions=_gives_fractions(graph, layout, table[:, :4], size))
        _check_values(layout, table, size)
    except ModelError as error:
        raise _refusal(graph, f"its output {name!r}, of shape {output.shape}, {error}") from None
    return layout


def _refusal(graph: Graph, cause: str) -> ModelError:
    return ModelError(f"cannot detect with {graph.name}: {cause}")


def _operators(graph: Graph) -> set[str]:
    return {node.op for node in graph.nodes}


def _outputs(graph: Graph, outputs: Mapping[str, np.ndarray]) -> tuple[str, int]:
    """Return the name of the table, and the number of a segmenter's mask prototypes.

    Old exports of YOLOv5 also give their raw feature maps, which have five axes.
    """
    tables = [name for name, output in outputs.items() if output.ndim < 4]
    maps = [output.shape[1] for output in outputs.values() if output.ndim == 4]
    if len(tables) == 1 and outputs[tables[0]].ndim > 1 and len(maps) < 2:
        return tables[0], sum(maps)
    listed = ", ".join(f"{name} {output.shape}" for name, output in outputs.items())
    raise _refusal(
        graph,
        f"a YOLO head gives one table of boxes and scores, and its outputs are {listed:.400}."
        " If some tensor is such a table, choose it with --output (graph.select in Python)",
    )


def _is_end_to_end(graph: Graph, output: np.ndarray, size: heads.Size) -> bool:
    if description.is_end_to_end(graph) or _operators(graph) & {"TopK", "NonMaxSuppression"}:
        return True
    rows, columns = output.shape[-2:]
    return columns == 6 and not _has_grid(rows, size) and bool((output[..., 5] % 1 == 0).all())


def _has_grid(rows: int, size: heads.Size) -> bool:
    """Return whether there are one or three rows for each cell of a feature pyramid."""
    return bool(heads.strides_of(rows, size) or heads.strides_of(rows / 3, size))


def _end_to_end(name: str, output: np.ndarray, masks: int) -> Layout:
    extra = output.shape[-1] - 6
    if extra == 1:
        raise ModelError(
            "has 7 columns, as an oriented (OBB) head or YOLOv7's NMS has. Neither is supported"
        )
    if extra < 0:
        raise ModelError("does not have an end-to-end head's x0, y0, x1, y1, score and class")
    return Layout(END_TO_END, name, extras="masks" if masks else "keypoints" if extra else None)


def _dense(
    graph: Graph,
    name: str,
    output: np.ndarray,
    masks: int,
    size: heads.Size,
    head: Head | None,
    names: int,
) -> Layout:
    """Return the layout of a head that has a row for each anchor."""
    if output.ndim != 3 or min(output.shape[1:]) < 5:
        raise ModelError("is not that of a YOLO head, which has a box and scores for each anchor")
    # The rows lie along the axis that fits a grid, or else the other one fits the class names.
    fits = [(_has_grid(n, size), not 4 <= n - names - masks <= 5, n) for n in output.shape[1:]]
    transposed = fits[1] > fits[0]
    table = output[0].T if transposed else output[0]
    strides = heads.strides_of(len(table), size)
    head = head or _head(graph, table, size, transposed, table.shape[1] - masks - names)
    if head is YOLOX and not strides:
        raise ModelError(f"does not have a row for each cell of YOLOX's grids at {size}")
    classes, extras = table.shape[1] - masks - head.first_class, "masks" if masks else None
    if head is V8 and not masks:
        if (extras := _EXTRAS.get(graph.metadata.get("task", ""))) and names:
            classes = min(len(description.class_names(graph, required=False)) or names, classes)
        elif extra := _columns_past_sigmoid(graph, name, 1 if transposed else 2):
            if extra == 1:
                raise ModelError(f"ends in an angle: {_ORIENTED}")
            classes, extras = classes - extra, "keypoints or masks"
    if classes < 1:
        raise ModelError(f"has no room for the class scores of the {head.name} head")
    return Layout(head, name, transposed, classes, strides, extras)


def _head(graph: Graph, table: np.ndarray, size: heads.Size, transposed: bool, lead: int) -> Head:
    """Choose among the dense heads. `lead` is the number of columns less that of class names."""
    one_anchor = heads.strides_of(len(table), size)
    if "task" in graph.metadata and "names" in graph.metadata:  # YOLOv5 states no task.
        return V8
    if heads.strides_of(len(table) / 3, size) and not transposed:
        return V5
    boxes = table[:, :4]
    if one_anchor and abs(boxes).max() < MAX_OFFSET and not _sweep(boxes, one_anchor, size):
        return YOLOX
    if one_anchor and not transposed and (table[:, 4] == 1).all():  # This is YOLOv6.
        return V5
    if "Exp" in _operators(graph):  # Only YOLOX decodes its sizes with it.
        if one_anchor and not transposed and "Softmax" not in _operators(graph):
            return YOLOX_DECODED
    elif lead == 4 or (one_anchor and transposed):
        return V8
    if lead == 5 and not transposed and "stride" in graph.metadata:
        return V5
    if one_anchor or lead in (4, 5):
        raise ModelError(
            "is ambiguous: it could be that of yolox_decoded, v5 or v8, whose scores and"
            f" preprocessing differ; {_GIVE_HEAD}"
        )
    raise ModelError(
        f"is not recognised as a YOLO head's at {size[1]}x{size[0]}. If it is one,"
        f" {_GIVE_HEAD} as one of {', '.join(heads.HEADS)}"
    )


def _columns_past_sigmoid(graph: Graph, name: str, axis: int) -> int:
    """Return how many columns the graph concatenates after the sigmoid of its class scores."""
    producers = {output: node for node in graph.nodes for output in node.outputs}
    pending = [(name, axis)]
    extras: list[tuple[str, int]] = []
    for _ in graph.nodes:  # The parts are visited from the last column to the first.
        if not pending:
            break
        name, axis = pending.pop()
        node = producers.get(name)
        if node and node.op in ("Identity", "Cast", "QuantizeLinear", "DequantizeLinear"):
            pending.append((node.inputs[0], axis))
        elif node and node.op == "Transpose":
            pending.append((node.inputs[0], node.attributes.get("perm", (2, 1, 0))[axis]))
        elif node and node.op == "Concat" and node.attributes["axis"] % 3 == axis:
            pending += [(part, axis) for part in node.inputs]
        elif node and node.op == "Sigmoid":
            shapes = model.shapes(graph) if extras else {}
            return sum(shapes[part][along] for part, along in extras)
        else:
            extras.append((name, axis))
    return 0


def _gives_fractions(graph: Graph, layout: Layout, boxes: np.ndarray, size: heads.Size) -> bool:
    """Small boxes are taken as fractions if the grid shows it, or if Ultralytics made the file."""
    if layout.head is YOLOX or not 0 < abs(boxes).max(initial=0) < MAX_FRACTION:
        return False
    return _sweep(boxes, layout.strides, size) if layout.strides else "stride" in graph.metadata


def _sweep(boxes: np.ndarray, strides: tuple[int, ...], size: heads.Size) -> bool:
    """Return whether the boxes, as fractions of the picture, follow their cells across it."""
    places = heads.grid(strides, size)[:, :2] / size[::-1]
    distance = np.median(abs(boxes[:, :2] - places))
    return bool(abs(boxes).max() < MAX_FRACTION and distance < np.median(places.std(0)) / 2)


def _check_values(layout: Layout, table: np.ndarray, size: heads.Size) -> None:
    """Refuse values that the head cannot have given."""
    head, boxes = layout.head, layout.in_pixels(table[:, :4], size)
    scores = table[:, 4 : 5 if head is END_TO_END else layout.class_columns.stop]
    if scores.size and (scores.min() < 0 or scores.max() > MAX_SCORE):
        raise ModelError(
            f"has values from {scores.min():.3g} to {scores.max():.3g} where the {head.name} head"
            " has probabilities. They may be logits, or the columns of a pose, segmentation or"
            f" oriented head. If the head is another one, {_GIVE_HEAD}"
        )
    if head is END_TO_END and (table[:, 5] % 1).any():
        raise ModelError("does not have an end-to-end head's class indices in its sixth column")
    reach = abs(boxes).max(initial=0)
    if head is YOLOX:
        if reach > 4 * MAX_OFFSET:
            raise ModelError(f"has boxes in pixels, not raw ones; {_GIVE_HEAD} as yolox_decoded")
    elif 0 < reach < (MAX_OFFSET if boxes.min(initial=0) < 0 and layout.strides else MAX_FRACTION):
        raise ModelError(f"does not have boxes in pixels, as the {head.name} head does")
    elif layout.strides:
        # A row's box lies around its cell, which shows whether it is given by its corners.
        cells = heads.grid(layout.strides, size)
        middles = cells[:, :2] + cells[:, 2:] / 2
        readings = boxes[:, :2], (boxes[:, :2] + boxes[:, 2:]) / 2
        as_centres, as_corners = (np.median(abs(centres - middles)) for centres in readings)
        if as_corners < min(as_centres / 2, MAX_OFFSET):
            raise ModelError(
                f"has boxes as corners, and the {head.name} head has centres and sizes"
            )
