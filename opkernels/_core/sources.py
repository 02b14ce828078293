"""This module assembles the source text of CUDA and OpenCL kernels.

Two kinds of line are expanded here, before a compiler sees the text:

    #include "folder/header.cuh"
    #from opkernels.some.module import Arguments, MODES, THREADS

The second declares in device code what Python defines, so that the two cannot disagree. A
NamedTuple becomes a struct (see structs.py), a tuple of names an enumeration in capitals, and a
number a constant. `import X as Y` renames a struct or a constant.
"""

import importlib
import re
from pathlib import Path
from typing import Any, NamedTuple

from opkernels._core import structs
from opkernels._core.dtypes import DType

PACKAGE = Path(__file__).parents[1]
SUFFIXES = {"opencl": ".cl", "cuda": ".cu"}  # The keys are kinds of device.
_INCLUDE = re.compile(r'#include "(.+)"')
_IMPORT = re.compile(r"#from (\S+) import ([\w, ]+)")


class Source(NamedTuple):
    """A source is one build of a kernel: a file and its macros. The kernel is named as the file."""

    file: str
    defines: tuple[tuple[str, object], ...]

    @classmethod
    def of(cls, file: str, **defines: object) -> "Source":
        return cls(file, tuple(defines.items()))

    @property
    def function(self) -> str:
        return Path(self.file).stem

    def constant(self, name: str) -> Any:
        return dict(self.defines)[name]

    def text(self) -> str:
        """Return the whole program, expanded, so that every cache sees an edit to a header."""
        defines = "".join(_define(key, value) for key, value in self.defines)
        return defines + _expand(self.file, self.file.endswith(".cu"), set())


def read(path: Path) -> bytes | None:
    """Return a file that came with the package, which may be in a zip, or None if it is absent."""
    loader: Any = __spec__.loader
    try:
        return loader.get_data(str(path))
    except OSError:
        return None


def _define(name: str, value: object) -> str:
    return f"#define {name} {_literal(value)}\n"


def _literal(value: object) -> str:
    if isinstance(value, DType):
        return value.device_name or f"no_device_type_for_{value}"
    if isinstance(value, tuple):
        return "{" + ", ".join(map(_literal, value)) + "}"
    if isinstance(value, float):
        return f"{value!r}f"
    return str(int(value) if isinstance(value, bool) else value)


def _expand(file: str, cuda: bool, seen: set[Any]) -> str:
    """Expand a file. Each is included only once, so headers need no guards."""
    if file in seen:
        return ""
    seen.add(file)
    name = "kernels_cuda" if cuda else "kernels_cl"
    if (content := read(PACKAGE / name / file) or read(PACKAGE.parent / name / file)) is None:
        raise FileNotFoundError(f"cannot read {name}/{file} in {PACKAGE} or beside it")
    lines = [f'#line 1 "{file}"']
    for number, line in enumerate(content.decode().splitlines(), 1):
        resume = f'\n#line {number + 1} "{file}"'
        if included := _INCLUDE.match(line):
            line = _expand(included[1], cuda, seen) + resume
        elif imported := _IMPORT.match(line):
            items = imported[2].split(",")
            line = "\n".join(_declare(imported[1], item, cuda, seen) for item in items) + resume
        lines.append(line)
    return "\n".join(lines) + "\n"


def _declare(module: str, item: str, cuda: bool, seen: set[Any]) -> str:
    name, _, alias = item.strip().partition(" as ")
    value = getattr(importlib.import_module(module), name)
    if isinstance(value, type):
        return structs.declaration(value, alias or name, cuda, seen)
    if isinstance(value, tuple):
        return "".join(_define(member.upper(), number) for number, member in enumerate(value))
    return _define(alias or name, value)
