"""This module settles the size of a detector's input, and makes that input from a picture."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from opkernels import preprocess
from opkernels._core.integers import pair, round_up
from opkernels._core.tensor import Array
from opkernels._runtime.arrays import to_device
from opkernels.net.detection import description
from opkernels.net.detection.heads import Size
from opkernels.net.graph import Graph
from opkernels.net.inputs import image_input

USUAL_SIZE = (640, 640)


class ImageInput(NamedTuple):
    """This is a detector's input, with its sizes settled.

    exported: the size that the file fixes, if that is not `size`.
    guessed: whether neither the caller nor the file gave the size.
    stride: a picture is padded only to a multiple of this, as Ultralytics does if the size is free.
    """

    name: str
    layout: str
    batch: int
    channels: int
    size: Size
    of_bytes: bool
    exported: Size | None
    guessed: bool
    stride: int | None

    @classmethod
    def of(cls, graph: Graph, size: int | Sequence[int] | None) -> "ImageInput":
        name, layout, sizes = image_input(graph)
        asked = None if size is None else pair("size", size, 1)
        stated = asked or graph.preprocessing.get("size") or description.size(graph)
        height, width = pair("size", stated or USUAL_SIZE, 1)
        own, is_free = (sizes["H"] or height, sizes["W"] or width), not (sizes["H"] or sizes["W"])
        return cls(
            name, layout, sizes["N"] or 1, sizes["C"] or 3, asked or own,
            of_bytes=graph.inputs[name].dtype == "uint8",
            exported=own if asked not in (None, own) else None,
            guessed=not (stated or (sizes["H"] and sizes["W"])),
            stride=description.stride(graph) if is_free else None,
        )  # fmt: skip

    @property
    def shape(self) -> tuple[int, ...]:
        sizes = dict(zip("NCHW", (self.batch, self.channels, *self.size), strict=True))
        return tuple(sizes[axis] for axis in self.layout)

    def noise(self) -> np.ndarray:
        """Return an input for a trial run, which is in range for every head."""
        values = np.random.default_rng(0).random(self.shape, np.float32)
        return (values * 255).astype(np.uint8) if self.of_bytes else values


class Fed(NamedTuple):
    """This is a network's input and its size, with the way back to the picture and that one's."""

    input: Array
    size: Size
    mapping: preprocess.Mapping
    picture_size: Size


class Feed:
    """A feed preprocesses pictures. `given` settings replace the `usual` ones."""

    def __init__(
        self, image: ImageInput, usual: Mapping[str, Any], given: Mapping[str, Any], device: str
    ) -> None:
        self.settings = {
            **usual,
            **({"align": "center"} if given.get("fit", "letterbox") != "letterbox" else {}),
            **({"scale": 1, "mean": 0, "std": 1, "dtype": "uint8"} if image.of_bytes else {}),
            **({"order": "GRAY"} if image.channels == 1 else {}),
            **given,
            "size": image.size,
            "layout": image.layout,
        }
        self._image, self._device = image, device
        self._params = {image.size: preprocess.Param(**self.settings)}

    def __call__(self, picture: Array) -> Fed:
        if not (isinstance(picture, tuple) or hasattr(picture, "shape")):
            raise TypeError(
                f"picture must be an array, not {type(picture).__name__}; for a file, give"
                ' np.asarray(PIL.Image.open(file).convert("RGB"))'
            )
        planes = to_device(picture, self._device)
        plan = self._plan(planes, size := self._image.size)
        frame = plan._problem.source
        if frame.images != 1:
            raise ValueError(f"a detector takes one picture at a time, not {frame.images}")
        sides = frame.height, frame.width
        if (stride := self._image.stride) and self.settings.get("fit") == "letterbox":
            rotated = sides[::-1] if self._params[size].rotate % 180 else sides
            scale = min(np.divide(size, rotated))
            height, width = (round_up(max(round(side * scale), 1), stride) for side in rotated)
            plan = self._plan(planes, size := (height, width))
        # A model with a fixed batch gets the picture in every place.
        copies = [[0, 0, *sides[::-1]]] * self._image.batch if self._image.batch > 1 else None
        return Fed(plan(planes, boxes=copies), size, plan.mapping(), sides)

    def _plan(self, planes: Array, size: Size) -> preprocess.PreprocessPlan:
        if size not in self._params:
            self._params[size] = preprocess.Param(**{**self.settings, "size": size})
        several = isinstance(planes, tuple)
        shape = tuple(plane.shape for plane in planes) if several else planes.shape
        dtype = planes[0].dtype if several else planes.dtype
        if dtype != np.uint8:  # Other samples have a range that the head's scale would not suit.
            raise TypeError(f"a picture must have dtype uint8, not {dtype}")
        if len(shape) == 2 and not several and "source" not in self.settings:
            raise ValueError(f"a picture must have shape (H, W, 3), not {shape}")
        return preprocess.plan(shape, dtype, self._params[size], self._device)
