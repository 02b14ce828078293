"""A detector is a model with its head's preprocessing, decoding and suppression."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from opkernels import functional
from opkernels._core.entries import entry
from opkernels._core.errors import ModelError
from opkernels._core.integers import is_sequence, whole
from opkernels._core.param import flag, fraction, one_of
from opkernels._core.tensor import Array
from opkernels._runtime.arrays import to_host
from opkernels.net import formats
from opkernels.net.detection import description, heads, recognition
from opkernels.net.detection.candidates import Candidates, Selector
from opkernels.net.detection.detections import Detections
from opkernels.net.detection.feed import Feed, ImageInput
from opkernels.net.graph import Graph
from opkernels.net.model import Model, compile

MAX_CANDIDATES = 30_000  # Only this many of the likeliest rows go to suppression.


class Detector:
    """A detector finds the objects in a picture with a YOLO model. See docs/detection.md.

    `model` is a graph, or anything that `net.load` takes. Its head is recognised from one trial
    run, and one that is unknown or ambiguous raises a ModelError.

    head: "yolox", "yolox_decoded", "v5", "v8" or "end_to_end", to settle an ambiguous output.
    labels: the names of the classes. The default is those in the model's metadata.
    threshold: the score that a detection must exceed.
    iou: if two boxes' IoU exceeds this, the less likely is dropped. The default is the head's.
    agnostic: whether boxes of different classes suppress each other too.
    top: the most detections in one picture.
    size: the (height, width) of the network's input, if the model leaves it free.
    preprocessing: arguments of `preprocess.Param` that replace the head's, such as `source`.
    dtype, method: as in `compile`.

    >>> detector = Detector("yolo11n.onnx")  # doctest: +SKIP
    >>> detector(np.zeros((480, 640, 3), np.uint8)).boxes.shape  # doctest: +SKIP
    (0, 4)
    >>> from opkernels import net
    >>> Detector(net.zoo.squeezenet_v1_1(), "reference")
    Traceback (most recent call last):
    opkernels._core.errors.ModelError: cannot detect with squeezenet_v1_1: ...
    """

    head: str
    labels: tuple[str, ...]
    preprocessing: dict[str, Any]
    notes: tuple[str, ...]

    @entry
    def __init__(
        self,
        model: Graph | Any,
        device: str | None = None,
        *,
        head: str | None = None,
        labels: Sequence[str] | None = None,
        threshold: float = 0.25,
        iou: float | None = None,
        agnostic: bool = False,
        top: int = 300,
        size: int | Sequence[int] | None = None,
        preprocessing: Mapping[str, Any] | None = None,
        dtype: Any = "float32",
        method: str | Mapping[str, str] | None = None,
    ) -> None:
        chosen = heads.HEADS.get(one_of("head", head, (None, *heads.HEADS)))
        self._threshold, self._top = fraction("threshold", threshold), whole("top", top, 1)
        self._iou = None if iou is None else fraction("iou", iou)
        self._agnostic = flag("agnostic", agnostic)
        if labels is not None and not is_sequence(labels):
            raise TypeError(
                f"labels must be a list of names, not {labels!r:.60}; for a file with one name on"
                " each line, give Path(file).read_text().splitlines()"
            )
        graph = model if isinstance(model, Graph) else formats.load(model)
        graph = graph.with_floats()
        recognition.check_task(graph)
        own = description.class_names(graph, required=labels is None)
        self.labels = own if labels is None else tuple(map(str, labels))
        names, image = len(own or self.labels), ImageInput.of(graph, size)

        free = graph.select(inputs={image.name: (None,) * 4})
        self._model = compile(free, device, dtype=dtype, method=method)
        self._layout = layout = _layout(self._model, image, chosen, names)
        if len(graph.outputs) > 1:  # A segmenter's prototypes need not be computed.
            self._model = compile(free, device, dtype=dtype, method=method, outputs=layout.output)
        classes = layout.classes or names
        if (own or labels is not None) and len(self.labels) != classes:
            raise ModelError(
                f"there are {len(self.labels)} labels, and {graph.name} has {classes} classes in"
                f" its {layout.head.name} head; give other --labels (labels= in Python)"
            )
        usual = graph.preprocessing or layout.head.preprocessing
        self._feed = Feed(image, usual, preprocessing or {}, self._model.device)
        self._select = Selector(layout, self._model.device)
        self.head, self.preprocessing = layout.head.name, dict(self._feed.settings)
        self.notes = _notes(graph, image, layout, told=bool(preprocessing))

    def __repr__(self) -> str:
        return f"<Detector {self._model.graph.name} ({self.head}) on {self._model.device}>"

    @entry
    def __call__(self, picture: Array) -> Detections:
        """Return the objects in a picture of bytes, which is (H, W, 3) RGB by default."""
        fed = self._feed(picture)
        found = self._select(self._model(fed.input), self._threshold)
        with np.errstate(all="ignore"):
            boxes = heads.corners(self._layout, found.boxes, found.rows, fed.size)
        self._check(found, boxes)
        order = np.argsort(-found.scores, kind="stable")[:MAX_CANDIDATES]
        if (usual := self._layout.head.iou) and len(order) > 1:
            apart = boxes[order]
            if not self._agnostic:  # Each class is moved clear of the others.
                apart += found.classes[order, None] * (np.ptp(apart) + 1)
            iou = usual if self._iou is None else self._iou
            order = order[functional.nms(apart, found.scores[order].astype(apart.dtype), iou)]
        order = order[: self._top]
        boxes = fed.mapping.to_source(boxes[order]).clip(0, fed.picture_size[::-1] * 2)
        classes = found.classes[order].astype(np.int64)
        labels = [self.labels[index] if self.labels else None for index in classes]
        return Detections(boxes.astype(np.float32), found.scores[order], classes, labels)

    def _check(self, found: Candidates, boxes: np.ndarray) -> None:
        """Refuse what the trial run could not show, since a network may find nothing in noise."""
        name, classes = self._model.graph.name, found.classes
        if not (np.isfinite(boxes).all() and np.isfinite(found.scores).all()):
            raise ModelError(
                f"the output of {name} is not finite: check its preprocessing and its dtype"
            )
        if (
            (found.scores > recognition.MAX_SCORE).any()
            or (classes % 1).any()
            or (classes < 0).any()
        ):
            raise ModelError(
                f"the output of {name} is not that of the {self.head} head: it has a score above 1,"
                " or a class that is no index"
            )
        if len(boxes) and abs(boxes).max() < recognition.MAX_FRACTION:
            raise ModelError(
                f"the boxes of {name} are not in pixels, as the {self.head} head's are"
            )
        if self.labels and classes.max(initial=0) >= len(self.labels):
            raise ModelError(
                f"there are {len(self.labels)} labels, and {name} found class {classes.max():.0f}"
            )


def _layout(model: Model, image: ImageInput, head: heads.Head | None, names: int) -> heads.Layout:
    """Run the model once, and recognise its head."""
    graph, (height, width) = model.graph, image.exported or image.size
    fixed = f"{graph.name} was exported for {width}x{height}, and takes no other size"
    try:
        results = model(image.noise())
    except ModelError as error:
        if not image.exported:
            raise
        raise ModelError(f"{fixed}: {error}") from None
    named = results if isinstance(results, dict) else {graph.outputs[0]: results}
    outputs = {name: to_host(result) for name, result in named.items()}
    sized = graph.select(inputs={image.name: image.shape})
    layout = recognition.recognised(sized, outputs, image.size, head, names)
    if image.exported and layout.head is not heads.YOLOX:  # The others' grids are constants.
        raise ModelError(fixed)
    return layout


def _notes(graph: Graph, image: ImageInput, layout: heads.Layout, told: bool) -> tuple[str, ...]:
    notes = []
    if image.guessed:
        height, width = image.size
        notes.append(f"{graph.name} takes pictures of any size; assuming --size {width}x{height}")
    is_known = told or graph.preprocessing or "stride" in graph.metadata
    if layout.head is heads.END_TO_END and not is_known:  # Any family may end in suppression.
        notes.append(
            f"{graph.name} does not state its preprocessing;"
            " assuming Ultralytics' --order RGB --scale 1/255 --align center"
        )
    if layout.extras:
        notes.append(f"{graph.name} also gives {layout.extras}, which are left out")
    return tuple(notes)
