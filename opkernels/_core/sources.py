"""The text of CUDA and OpenCL kernels."""

import re
from pathlib import Path
from typing import Any, NamedTuple

PACKAGE = Path(__file__).parents[1]
SUFFIXES = {"opencl": ".cl", "cuda": ".cu"}  # by the kind of device
_INCLUDE = re.compile(r'^#include "(.+)".*$')


class Source(NamedTuple):
    """One build of a kernel. `file` defines a function of the same name, less the suffix."""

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
        """The whole program with its includes written out, so every cache sees an edit to one."""
        name = "kernels_cuda" if self.file.endswith(".cu") else "kernels_cl"
        folder = PACKAGE / name if (PACKAGE / name).is_dir() else PACKAGE.parent / name
        defines = "".join(f"#define {key} {_literal(value)}\n" for key, value in self.defines)
        return defines + _expand(folder, self.file, set())


def _literal(value: object) -> str:
    if isinstance(value, tuple):
        return "{" + ", ".join(map(_literal, value)) + "}"
    if isinstance(value, float):
        return f"{value!r}f"
    return str(int(value) if isinstance(value, bool) else value)


def _expand(folder: Path, file: str, seen: set[str]) -> str:
    """A file is included once, so headers need no guards."""
    if file in seen:
        return ""
    seen.add(file)
    lines = [f'#line 1 "{file}"']
    for number, line in enumerate((folder / file).read_text(encoding="utf-8").splitlines(), 1):
        if include := _INCLUDE.match(line):
            lines += [_expand(folder, include[1], seen), f'#line {number + 1} "{file}"']
        else:
            lines.append(line)
    return "\n".join(lines) + "\n"
