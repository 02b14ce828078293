"""This module reads the labels and the metadata in the zip archive that may end a TFLite file."""

import ast
import contextlib
import io
import json
import zipfile
import zlib
from typing import Any

MAX_BYTES = 1 << 20  # of one attached file
_DESCRIPTIONS = ("metadata.json", "temp_meta.txt")  # Ultralytics writes one of these.
_DAMAGE = (
    zipfile.BadZipFile, zlib.error, ValueError, SyntaxError, TypeError, RuntimeError, EOFError,
    OverflowError, MemoryError,
)  # fmt: skip


def read(content: bytes) -> dict[str, Any]:
    """Return the `labels` and the `metadata` of a Graph, as far as the file has them.

    The network does not depend on the archive, so one that is absent or damaged is passed over.
    """
    found: dict[str, Any] = {}
    with contextlib.suppress(*_DAMAGE), zipfile.ZipFile(io.BytesIO(content)) as archive:
        names = archive.namelist()
        lists = [name for name in names if "label" in name.lower() and name.endswith(".txt")]
        if len(lists) == 1:
            found["labels"] = tuple(map(str.strip, _text(archive, *lists).rstrip().splitlines()))
        if name := next((name for name in _DESCRIPTIONS if name in names), None):
            parse: Any = json.loads if name.endswith(".json") else ast.literal_eval
            pairs = dict(parse(_text(archive, name))).items()
            found["metadata"] = {str(key): str(value) for key, value in pairs}
    return found


def _text(archive: zipfile.ZipFile, name: str) -> str:
    # Only these two methods are unpacked a piece at a time.
    if archive.getinfo(name).compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise ValueError(f"{name} has an unusual compression")
    with archive.open(name) as file:
        if len(content := file.read(MAX_BYTES + 1)) > MAX_BYTES:
            raise ValueError(f"{name} is too long")
    return content.decode("utf-8-sig")
