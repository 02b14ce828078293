"""This module detects a model file's format, and reports any bad file as a ModelError."""

import contextlib
import dataclasses
import enum
import re
from collections.abc import Iterator
from pathlib import Path

from opkernels._core.errors import ModelError


class Format(enum.Enum):
    ONNX = "an ONNX file"
    PROTOTXT = "a Caffe definition"
    CAFFEMODEL = "a Caffe weights file"
    GRAPH_DEF = "a frozen TensorFlow graph"
    TFLITE = "a TFLite file"
    TORCH7 = "a Torch7 file"


@dataclasses.dataclass(frozen=True, repr=False)
class Buffer:
    """This is a model file in memory. `path` is where it was read from, if that is known."""

    content: bytes
    path: Path | None = None

    def __repr__(self) -> str:
        return str(self.path or "the model in memory")

    @property
    def stem(self) -> str:
        return self.path.stem if self.path else "model"

    @property
    def suffix(self) -> str:
        return self.path.suffix if self.path else ""


Source = Path | Buffer
SUFFIXES = {
    ".onnx": Format.ONNX,
    ".prototxt": Format.PROTOTXT,
    ".caffemodel": Format.CAFFEMODEL,
    ".pb": Format.GRAPH_DEF,
    ".tflite": Format.TFLITE,
    ".t7": Format.TORCH7,
    ".net": Format.TORCH7,
}
MAX_PROTOBUF = 2**31 - 1  # bytes
_SNIFF_BYTES = 1 << 16  # how much of a file is read to detect its format
# The first pattern that matches the start of a file decides. A string in place of a Format is the
# error message for a kind of file that cannot be read.
_SIGNATURES: dict[bytes, Format | str] = {
    rb"\Z": "it is empty",
    rb"(\xef\xbb\xbf)?version https://git-lfs": (
        "it is a Git LFS pointer; fetch the model with git lfs pull"
    ),
    rb"\s*<(?i:!doctype|html)": "it is a web page; download the file itself",
    rb"PK\x03\x04|\x80[\x02-\x05]": "it is a zip file or a pickle; export a PyTorch model as ONNX",
    rb"\x1f\x8b": "it is compressed with gzip; unpack it",
    rb"\x89HDF": "it is an HDF5 file; export the model as ONNX or TFLite",
    rb"(?s:....)TFL3": Format.TFLITE,
    rb"[34]\r?\n1\r?\n": "it is a Torch7 file in ASCII; save it as binary",
    rb"\x08\x01\x12": "it is a SavedModel; freeze it with convert_variables_to_constants_v2",
    rb"[\x03\x04]\0\0\0\x01\0\0\0": Format.TORCH7,
    rb"\x08": Format.ONNX,
    rb"\n[\x80-\xff]{0,4}[\0-\x7f]\n[\x80-\xff]?[\0-\x7f][ -~]+\x12": Format.GRAPH_DEF,
    rb"(\n[\0-\x7f][ -~]*)?(\x12|\x1a|\x32\x02\x08|\xa2\x06)": Format.CAFFEMODEL,
    rb"[^\0]*?^node[ \t]*\{": "it is a TensorFlow graph as text; give the frozen .pb file",
    rb"[^\0]*?\blayers?[\s:]{0,99}\{": Format.PROTOTXT,
}
# Decoding or translating a corrupt file can raise any of these. ModelError is a ValueError.
_DECODE_ERRORS = (
    ValueError,
    TypeError,
    LookupError,
    AttributeError,
    ArithmeticError,
    RecursionError,
)


def format_of(path: Source) -> Format:
    """Return a file's format, from its suffix if that is a known one, or else from its content."""
    with reading(path):
        if isinstance(found := _sniff(path), str):
            raise ModelError(found)
        if found == Format.ONNX and path.suffix.lower() == ".pb":  # Both formats use this suffix.
            return found
        if not (found := SUFFIXES.get(path.suffix.lower(), found)):
            raise ModelError("it is not an ONNX, Caffe, TensorFlow, TFLite or Torch7 model")
        return found


def _sniff(path: Source) -> Format | str | None:
    if isinstance(path, Buffer):
        head = path.content[:_SNIFF_BYTES]
    else:
        with path.open("rb") as file:
            head = file.read(_SNIFF_BYTES)
    return next((kind for sign, kind in _SIGNATURES.items() if re.match(sign, head, re.M)), None)


def format_error(path: Source, wanted: Format, detail: str = "") -> ModelError:
    """Return the error for a file that does not decode as `wanted`."""
    if isinstance(found := _sniff(path), Format) and found != wanted:
        return ModelError(f"it looks like {found.value}, not {wanted.value}")
    return ModelError(f"it is cut short, or is not {wanted.value}{detail and f': {detail}'}")


def content(path: Source, most: int = MAX_PROTOBUF) -> bytes:
    if (size := len(path.content) if isinstance(path, Buffer) else path.stat().st_size) > most:
        raise ModelError(f"it has {size:,} bytes, and the limit is {most:,}")
    return path.content if isinstance(path, Buffer) else path.read_bytes()


@contextlib.contextmanager
def reading(name: object) -> Iterator[None]:
    """Turn a decoding failure inside the block into a ModelError that names the file."""
    try:
        yield
    except ModelError as error:
        raise ModelError(f"cannot read {name}: {error}") from error.__cause__
    except MemoryError as error:
        raise ModelError(f"cannot read {name}: it needs more memory than there is") from error
    except _DECODE_ERRORS as error:
        raise ModelError(f"cannot read {name}: it is damaged: {error}") from error
