"""This module declares the parts of a GraphDef that inference needs, and decodes their values."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from opkernels._core.errors import ModelError
from opkernels.net.formats import schema
from opkernels.net.formats.sketch import Sketch

GraphDef = schema.messages(
    GraphDef="1.node:Node[]",
    Node="1.name:bytes 2.op:bytes 3.input:bytes[] 5.attr:Entry[]",
    Entry="1.key:bytes 2.value:Value",
    Value="1.list:List 2.s:bytes 3.i:int64 4.f:float 5.b:bool 6.type:int32 7.shape:Shape"
    " 8.tensor:Tensor",
    List="3.i:int64[] 6.type:int32[] 7.shape:Shape[]",
    Tensor="1.dtype:int32 2.shape:Shape 4.content:bytes 5.float32:float[] 6.float64:double[]"
    " 7.int32:int32[] 10.int64:int64[] 11.bool:bool[] 13.float16:int32[]",
    Shape="2.dim:Dimension[] 3.unknown_rank:bool",
    Dimension="1.size:int64",
)
DTYPES = {
    1: "float32", 2: "float64", 3: "int32", 4: "uint8", 5: "int16", 6: "int8", 9: "int64",
    10: "bool", 19: "float16",
}  # fmt: skip


class Attributes(Mapping[str, Any]):
    """This mapping gives one node's attributes as plain values.

    A list becomes a tuple. Shapes and tensors stay protobuf messages.
    """

    def __init__(self, node: Any) -> None:
        self._values = {text(entry.key): entry.value for entry in node.attr}

    def __getitem__(self, key: str) -> Any:
        if key not in self._values:
            raise KeyError(f"no attribute {key}")
        for field, value in self._values[key].ListFields():
            if field.name == "list":
                return (*value.i, *value.type, *value.shape)
            return text(value) if field.name == "s" else value
        raise KeyError(f"no value for {key}")

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)


def text(value: bytes) -> str:
    return value.decode(errors="replace")


def dtype_of(number: int) -> str:
    if number not in DTYPES:
        raise ModelError(
            f"it has TensorFlow's type {number}, which is not a supported numeric type"
        )
    return DTYPES[number]


def array(tensor: Any, sketch: Sketch) -> np.ndarray:
    """Decode a TensorProto. If its list of values stops early, the last value fills the rest."""
    dtype = np.dtype(dtype_of(tensor.dtype)).newbyteorder("<")
    size = math.prod(shape := sketch.reserve([d.size for d in tensor.shape.dim]))
    if tensor.content:
        values = np.frombuffer(tensor.content, dtype, len(tensor.content) // dtype.itemsize)
    else:
        values = np.array(getattr(tensor, dtype.name, tensor.int32))
        values = values.astype("<u2").view(dtype) if dtype == np.float16 else values.astype(dtype)
        values = np.pad(
            values, (0, max(size - values.size, 0)), "edge" if values.size else "constant"
        )
    if values.size != size:
        raise ModelError(f"it has {values.size} values for a tensor of shape {shape}")
    return values.reshape(shape)
