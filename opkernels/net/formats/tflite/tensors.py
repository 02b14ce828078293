"""This module describes the tensors of a TFLite file: their names, types, scales and values."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from opkernels._core.errors import ModelError
from opkernels.net.formats.tflite.schema import item
from opkernels.net.formats.tflite.tables import Fields
from opkernels.net.graph import EXACT_DTYPES, Input
from opkernels.net.limits import MAX_AXES, check_limit

BYTES = ("int8", "uint8")
_DTYPES = ("float32", "float16", *EXACT_DTYPES.values())


class Scales(NamedTuple):
    """A real value is (q − zero_point) × scale. Both are scalars, or else vectors along `axis`."""

    scale: np.ndarray
    zero_point: np.ndarray
    axis: int


class Tensor(NamedTuple):
    """This is a tensor as the file declares it. `fields` is its table, and `data` its bytes."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    is_quantised: bool
    fields: Fields
    data: memoryview

    @property
    def is_real(self) -> bool:
        """Return whether its values stand for real numbers, rather than integers or booleans."""
        return "float" in self.dtype or self.is_quantised

    @property
    def lacking(self) -> str | None:
        """Return the kind of tensor that it is, if that kind is not supported."""
        kinds = {
            "variable": self.fields["is_variable"] or self.dtype == "resource",
            "sparse": self.fields["sparsity"],
            self.dtype: self.dtype not in _DTYPES,
            "blockwise or custom quantised": self.fields["quantisation"]["scheme"],
            "externally stored": self.fields["external"],
        }
        return next((f"{kind} tensor" for kind, applies in kinds.items() if applies), None)

    def check_activation(self) -> None:
        """Raise a ModelError unless this tensor can depend on the model's input."""
        if self.lacking:
            cause = self.lacking
        elif self.is_quantised and self.dtype not in BYTES:
            cause = f"quantised {self.dtype} tensor"
        elif self.is_quantised and self.scales().scale.ndim:
            cause = "tensor with a scale for each channel"
        elif self.dtype == "float16":
            cause = "float16 tensor"
        else:
            return
        raise ModelError(f"{self.name} cannot be an activation: opkernels lacks the {cause}")

    def as_input(self) -> Input:
        sizes = self.fields["signature"] or self.shape
        return Input(tuple(None if size < 0 else size for size in sizes), self.dtype)

    def array(self) -> np.ndarray:
        size = math.prod(self.shape) * np.dtype(self.dtype).itemsize
        if len(self.data) != size or min(self.shape, default=0) < 0:
            raise ModelError(f"it has {len(self.data):,} bytes for {self.dtype} of {self.shape}")
        if self.dtype == "bool":  # NumPy's booleans must be 0 or 1.
            return np.frombuffer(self.data, np.uint8).reshape(self.shape) != 0
        return np.frombuffer(self.data, self.dtype).reshape(self.shape)

    def scales(self) -> Scales:
        given = self.fields["quantisation"]
        scale, points, axis = given["scale"], np.asarray(given["zero_point"]), given["axis"]
        if not (np.isfinite(scale) & (scale >= 0)).all():
            raise ModelError(f"{self.name} has a scale that is negative or not finite")
        if len(points) not in (1, len(scale)):
            raise ModelError(f"{self.name} has {len(scale)} scales and {len(points)} zero points")
        if (points != (narrow := points.astype(self.dtype))).any():
            raise ModelError(f"{self.name} has a zero point outside the range of {self.dtype}")
        if len(scale) == 1:
            return Scales(scale.reshape(()), narrow.reshape(()), 0)
        if axis < 0 or self.shape[axis : axis + 1] != scale.shape:
            raise ModelError(f"{self.name} has {len(scale)} scales for axis {axis} of {self.shape}")
        return Scales(scale, np.broadcast_to(narrow, scale.shape), axis)


def described(
    indices: Iterable[int], tables: list[Fields], buffers: list[Fields], content: bytes
) -> dict[int, Tensor]:
    """Describe the tensors at `indices`. Of those that share a name, the first keeps it."""
    found, own, taken = {}, {table["name"] for table in tables}, {""}
    for index in dict.fromkeys(indices):
        table = item(tables, index, "tensor")
        if (name := table["name"]) in taken:
            name = f"{name or 'tensor'}_{index}"
            while name in own or name in taken:
                name += "_"
        taken.add(name)
        rank = max(len(table["shape"]), len(table["signature"]))
        check_limit(f"the rank of {name} is", rank, MAX_AXES)
        data = _data(item(buffers, table["buffer"], "buffer"), content) if table["buffer"] else b""
        # Converters leave scales on floats too, and scales of 0 on plain integers.
        is_quantised = "int" in table["dtype"] and bool(np.any(table["quantisation"]["scale"]))
        shape = tuple(table["shape"])
        found[index] = Tensor(name, shape, table["dtype"], is_quantised, table, memoryview(data))
    return found


def _data(buffer: Fields, content: bytes) -> memoryview:
    """Return a buffer's bytes, which lie after the tables if it has an offset."""
    if (start := buffer["offset"]) < 2:  # An offset of 1 is a writer's placeholder.
        return memoryview(buffer["data"] if len(buffer["data"]) else b"")
    if (end := start + buffer["size"]) > len(content):
        raise ModelError(f"it is cut short: it has {len(content):,} bytes, and weights to {end:,}")
    return memoryview(content)[start:end]
