"""This module reads raw files, which hold frames one after another with no header."""

import re
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from opkernels._core import dtypes
from opkernels._core.tensor import TensorSpec
from opkernels._kernels.pixels import formats
from opkernels._kernels.pixels.frame import Frame
from opkernels.cli import files, messages

FORMAT_HELP = "the raw frames' format, such as nv12, i420, yuy2, yuv420p10le or bayer_rggb8"


class Clip(NamedTuple):
    """A clip is a raw file. `option` names the flag that gave its size, for error messages."""

    path: Path
    fmt: formats.Format
    size: tuple[int, int]
    option: str = "--size"

    @property
    def frame_bytes(self) -> int:
        return sum(operand.nbytes for operand in layout(self.fmt, *self.size))

    def numbers(self, only: int | None) -> range:
        """Check the file, and return the indices of all its frames, or of frame `only`."""
        path, (height, width) = self.path, self.size
        if not stat.S_ISREG((status := path.stat()).st_mode):
            raise ValueError(f"{path} must be a regular file, so that its length can be checked")
        if (kind := files.kind_of(path)) not in (None, files.RAW):
            name = self.fmt.name if self.fmt.name.islower() else "nv12"
            remedy = f"; extract them, as in: ffmpeg -i {path} -pix_fmt {name} clip.yuv"
            raise ValueError(f"{path} is {kind}, not raw frames" + remedy * files.is_video(path))
        count, rest = divmod(status.st_size, self.frame_bytes)
        if rest or not count:
            raise ValueError(
                f"{path} has {status.st_size} bytes, but a {width}x{height} {self.fmt.name} frame"
                f" has {self.frame_bytes}: that is {count} whole frames and {rest} bytes over."
                f" Check {self.option} and --format"
            )
        if not has_raw_name(path):
            messages.note(f"assuming that {path} is raw frames, with no header")
        if only is None:
            return range(count)
        if not 0 <= only < count:
            raise ValueError(f"--frame must be from 0 to {count - 1} for {path}, not {only}")
        return range(only, only + 1)

    def frames(self, numbers: range) -> Iterator[tuple[np.ndarray, ...]]:
        operands = layout(self.fmt, *self.size)
        with self.path.open("rb") as file:
            file.seek(numbers[0] * self.frame_bytes)
            for number in numbers:
                planes = [
                    np.frombuffer(file.read(o.nbytes), o.dtype).reshape(o.shape) for o in operands
                ]
                self._check_depth(planes, first=number == numbers[0])
                yield in_call_order(self.fmt, planes)

    def _check_depth(self, planes: list[np.ndarray], first: bool) -> None:
        """Formats of several depths have the same length, so only the samples can show a mix-up."""
        if (fmt := self.fmt).bits <= 8:
            return
        used = int(np.bitwise_or.reduce([np.bitwise_or.reduce(plane, None) for plane in planes]))
        found = f"{self.path} has samples of {used.bit_length()} bits"
        if used >> fmt.bits + fmt.shift:
            raise ValueError(f"{found}, but {fmt.name} has {fmt.bits}. Check --format")
        if first and used and used.bit_length() <= fmt.bits + fmt.shift - 4:
            messages.note(f"{found}, which is nearly black in {fmt.name}. Check --format")


def has_raw_name(path: Path) -> bool:
    return files.kind_of(path) == files.RAW or formats.find(path.suffix[1:]) is not None


def format_named(name: str) -> formats.Format:
    return formats.named("--format", name)


def parse_size(text: str, option: str = "--size") -> tuple[int, int]:
    """Parse WIDTHxHEIGHT, and return (height, width)."""
    if not (match := re.fullmatch(r"\s*([1-9][0-9]*)\s*[xX×]\s*([1-9][0-9]*)\s*", text)):
        raise ValueError(f"{option} must be WIDTHxHEIGHT, such as 1920x1080, not {text!r}")
    return int(match[2]), int(match[1])


def layout(fmt: formats.Format, height: int, width: int) -> tuple[TensorSpec, ...]:
    """Return the specs of the arrays that make up one frame, in the file's order."""
    frame = Frame(fmt, dtypes.of(fmt.dtypes[0]), None, height, width)
    if planes := frame.planes():
        return planes
    if whole := frame.whole():
        return (whole,)
    raise ValueError(f"{fmt.name} needs an even width, not {width}")


def in_call_order(fmt: formats.Format, planes: list[np.ndarray]) -> tuple[np.ndarray, ...]:
    """Order a file's planes as the operators take them. YV12 stores V before U."""
    return (planes[0], planes[2], planes[1]) if fmt.name == "YV12" else tuple(planes)
