"""Small graphs that end as each family's exports do, with known objects in their outputs."""

import numpy as np

from opkernels.net.graph import Graph, Input, Node

SIZE = 64, 96  # A picture of 192×192 is shrunk by 3, and has 32 columns of padding.
NAMES = ["cat", "dog", "cup"]
# Each has a row, a box as centre and size, a class and a score. The first suppresses the second.
OBJECTS = [
    (40, (40, 30, 20, 28), 1, 0.9),
    (41, (41, 30, 20, 28), 1, 0.8),
    (103, (40, 31, 20, 28), 0, 0.6),
    (124, (60, 56, 30, 30), 2, 0.5),
    (3, (30, 10, 8, 8), 0, 0.2),
]
CORNERS = np.array([[30, 16, 50, 44], [30, 17, 50, 45], [45, 41, 75, 71]])
CENTRED = ((CORNERS - [16, 0, 16, 0]) * 3).clip(0, 192)
TOP_LEFT = (CORNERS * 3).clip(0, 192)
ULTRALYTICS = {"names": str(dict(enumerate(NAMES))), "stride": "32", "task": "detect"}


def cells(size=SIZE, strides=(8, 16, 32)):
    return np.array(
        [(x, y, s) for s in strides for y in range(size[0] // s) for x in range(size[1] // s)],
        float,
    )


def table(head, strides=(8, 16, 32)):
    """The rows that a head gives for OBJECTS, with an unlikely box on every other cell."""
    if head == "end_to_end":
        rows = np.zeros((20, 6))
        rows[:3] = np.c_[CORNERS, [0.9, 0.6, 0.5], [1, 0, 2]]
        return rows
    grid = np.tile(cells(strides=strides), (3 if head == "v5" else 1, 1))
    step = grid[:, 2:]
    boxes, scores = np.c_[(grid[:, :2] + 0.5) * step, step, step], np.full((len(grid), 3), 0.01)
    for row, box, index, score in OBJECTS:
        boxes[row], scores[row, index] = box, score
    if head == "yolox":
        boxes = np.c_[boxes[:, :2] / step - grid[:, :2], np.log(boxes[:, 2:] / step)]
    if head == "v8":
        return np.c_[boxes, scores]
    objectness = np.ones((len(grid), 1)) if head == "v6" else scores.max(1, keepdims=True) ** 0.5
    return np.c_[boxes, objectness, scores / objectness]


def giving(output, metadata=(), then=(), others=(), gains=None, shape=(1, 3, *SIZE)):
    """A graph that gives `output`, plus its input's channel means times `gains`.

    `then` holds more nodes, from "table" to "y". `others` holds the shapes of further outputs.
    """
    nodes = [("GlobalAveragePool", ["x"], "pooled"), ("Flatten", ["pooled"], "means")]
    constants, tables = {}, {"table": output} | {f"y{i}": np.ones(s) for i, s in enumerate(others)}
    for name, values in tables.items():
        weight = np.zeros((3, values.size)) if gains is None else gains.reshape(3, -1)
        constants[f"{name}_w"], constants[f"{name}_b"] = (
            np.float32(weight),
            np.float32(values).ravel(),
        )
        constants[f"{name}_shape"] = np.int64([-1, *values.shape[1:]])
        nodes += [("Gemm", ["means", f"{name}_w", f"{name}_b"], f"{name}_flat")]
        nodes += [("Reshape", [f"{name}_flat", f"{name}_shape"], name)]
    nodes += then or [("Identity", ["table"], "y")]
    made = tuple(Node(op, y, tuple(xs), (y,), dict(*rest)) for op, xs, y, *rest in nodes)
    outputs = ("y", *list(tables)[1:])
    return Graph("tiny", {"x": Input(shape)}, outputs, made, constants, metadata=dict(metadata))


def export(head, metadata=(), **options):
    rows = table(head)[None]
    if head == "yolox_decoded":  # An Exp is the mark of its decoding.
        return giving(np.log(rows), metadata, [("Exp", ["table"], "y")], **options)
    return giving(rows.swapaxes(1, 2) if head == "v8" else rows, metadata, **options)
