"""This module supplies a layer's weights, from a caffemodel or from a random seed."""

import collections
import math
from typing import Any

import numpy as np

from opkernels._core.errors import ModelError
from opkernels._core.tensor import Shape
from opkernels.net.formats import files, schema
from opkernels.net.formats.sketch import Sketch
from opkernels.net.weights import Weights

# Packed numeric fields are declared as bytes, so that NumPy can read them without a Python loop.
_Net = schema.messages(
    Net="100.layer:Layer[] 2.layers:OldLayer[]",
    Layer="1.name:bytes 7.blobs:Blob[]",
    OldLayer="4.name:bytes 6.blobs:Blob[] 1.layer:OldestLayer",
    OldestLayer="1.name:bytes 50.blobs:Blob[]",
    Blob="1.num:int32 2.channels:int32 3.height:int32 4.width:int32 5.data:bytes[] 7.shape:Shape"
    " 8.double_data:bytes[] 10.raw_data_type:int32 12.raw_data:bytes",
    Shape="1.dim:int64[]",
)
_RAW_TYPES = {0: "<f8", 1: "<f4", 2: "<f2"}  # raw_data_type, in NVIDIA's fork of Caffe
ANY = -1  # in a shape, a size to infer from the stored weights


def stored(path: files.Source) -> dict[str, list[Any]]:
    """Map each layer name to a list with the blobs of every weighted layer of that name."""
    net = schema.decoded(_Net, path, files.Format.CAFFEMODEL)
    found = collections.defaultdict(list)
    for layer in (*net.layer, *(old.layer if old.HasField("layer") else old for old in net.layers)):
        if layer.blobs:
            found[layer.name.decode(errors="replace")].append(layer.blobs)
    if not (net.layer or net.layers):
        raise files.format_error(path, files.Format.CAFFEMODEL, "it has no layers")
    return dict(found)


class Blobs:
    """This class hands out one layer's blobs in order. With a `seed`, missing ones are random."""

    def __init__(self, name: str, blobs: Any, seed: int | None) -> None:
        self._name, self._blobs, self._seed, self._taken = name, blobs, seed, 0

    def take(
        self, sketch: Sketch, shape: Shape, mean: float = 0, spread: float = 0, filler: Any = None
    ) -> np.ndarray:
        """Return the next blob, in `shape`.

        `mean` and `spread` describe random weights. A bilinear or constant `filler` supplies the
        blob if the layer has none stored.
        """
        i, self._taken = self._taken, self._taken + 1
        if i < len(self._blobs):
            return _array(self._blobs[i], shape)
        filled = not self._blobs and filler is not None and filler.type in ("bilinear", "constant")
        if not filled and self._seed is None:
            count = f"only {len(self._blobs)} of its blobs" if self._blobs else "no weights for it"
            raise ModelError(f"the caffemodel has {count}")
        if ANY in shape:
            raise ModelError("its weights depend on the input's size: give that in `inputs`")
        sketch.reserve(shape)
        if filled and filler.type == "bilinear" and len(shape) == 4:
            return np.broadcast_to(np.outer(*map(_tent, shape[2:])), shape)
        if self._seed is None:
            return np.full(shape, filler.value, np.float32)
        return Weights(None, self._seed).get(f"{self._name}/{i}", shape, mean, spread)

    @property
    def left(self) -> int:
        return max(len(self._blobs) - self._taken, 0)


def _array(blob: Any, wanted: Shape) -> np.ndarray:
    if blob.raw_data:
        values = np.frombuffer(blob.raw_data, _RAW_TYPES[blob.raw_data_type])
    else:
        parts, dtype = (blob.double_data, "<f8") if blob.double_data else (blob.data, "<f4")
        values = np.frombuffer(b"".join(parts), dtype)
    legacy = (blob.num, blob.channels, blob.height, blob.width)
    shape = legacy if any(legacy) else tuple(blob.shape.dim)
    if math.prod(shape) != values.size:
        raise ModelError(f"the caffemodel has {values.size} values for a blob of shape {shape}")
    rest = math.prod(size for size in wanted if size != ANY)
    sizes = tuple(values.size // max(rest, 1) if size == ANY else size for size in wanted)
    # Old files give every blob four axes.
    if [size for size in shape if size != 1] != [size for size in sizes if size != 1]:
        raise ModelError(f"it needs weights of shape {wanted}, and the caffemodel has {shape}")
    return values.reshape(sizes)


def _tent(taps: int) -> np.ndarray:
    """Return the filter taps with which a deconvolution interpolates linearly."""
    factor = (taps + 1) // 2
    return np.float32(1) - np.abs(np.arange(taps, dtype=np.float32) - (taps - 1) / 2) / factor
