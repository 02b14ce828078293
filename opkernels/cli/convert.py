"""Turn a file of raw frames into pictures, or pictures into one.

  opkernels convert clip.yuv frame.png --size 1920x1080 --format nv12
  opkernels convert frame-*.png clip.yuv --format yuv420p10le --matrix bt709

Several frames become frame-0000.png, frame-0001.png and so on, unless the name has %d or %03d.
"""

import argparse
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from opkernels import cvt_color
from opkernels._core.files import replacing
from opkernels._kernels.pixels import formats
from opkernels._kernels.pixels.conversion import CHROMAS, RANGES, SITINGS, STANDARDS
from opkernels._runtime import discovery
from opkernels.cli import files, raw
from opkernels.cvt_color.modes import MODES

_NUMBER = re.compile(r"%(0[0-9])?d")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "inputs", nargs="+", type=Path, metavar="INPUT", help="a raw file, or pictures in order"
    )
    parser.add_argument("output", type=Path, metavar="OUTPUT", help="a picture, or a raw file")
    parser.add_argument("-f", "--format", required=True, help=raw.FORMAT_HELP)
    parser.add_argument(
        "-s", "--size", metavar="WIDTHxHEIGHT", help="the raw frames' size; needed to read them"
    )
    parser.add_argument("--matrix", type=str.lower, choices=STANDARDS, help="default: bt601")
    parser.add_argument(
        "--range", type=str.lower, choices=RANGES, help="default: limited, but full for yuvj"
    )
    parser.add_argument(
        "--chroma", type=str.lower, choices=CHROMAS,
        help="default: nearest for nv12, nv21, i420, yv12, yuy2, yvyu, uyvy and p010; else linear",
    )  # fmt: skip
    parser.add_argument(
        "--siting", type=str.lower, choices=SITINGS, help="default: left, but center for yuvj"
    )
    parser.add_argument(
        "--frame", type=int, metavar="N", help="read only this frame, counted from 0"
    )
    parser.add_argument("--device", default="cpu", help="default: %(default)s")


def run(options: argparse.Namespace) -> int:
    fmt = raw.format_named(options.format)
    discovery.find(options.device)
    (_decode if files.picture_format(options.output) else _encode)(options, fmt)
    return 0


def _decode(options: argparse.Namespace, fmt: formats.Format) -> None:
    path = options.inputs[0]
    # A forgotten output name would otherwise make the last picture the output.
    if len(options.inputs) > 1 or files.picture_format(path):
        raise ValueError(
            f"to write pictures such as {options.output}, the input must be one raw file"
        )
    if options.size is None:
        raise ValueError("a raw file does not store its size: give it, as in --size 1920x1080")
    clip = raw.Clip(path, fmt, raw.parse_size(options.size))
    numbers = clip.numbers(options.frame)
    names = [_numbered(options.output, number, len(numbers) > 1) for number in numbers]
    files.check_distinct(names, [path])
    param = _param(options, f"YUV2RGB_{fmt.name}", fmt.name, "rgb24")
    for name, planes in zip(names, clip.frames(numbers), strict=True):
        rgb = cvt_color.op(planes, param, options.device)
        files.write_picture(name, rgb if rgb.itemsize == 1 else np.rint(rgb / 257).astype(np.uint8))
    print(f"Wrote {names[0]}" + f" to {names[-1]}, {len(names)} frames" * (len(names) > 1))


def _encode(options: argparse.Namespace, fmt: formats.Format) -> None:
    # Any other suffix would mislabel the raw bytes, and may mean that the output's name was
    # forgotten, in which case the last input would be overwritten.
    if options.output.suffix and not raw.has_raw_name(options.output):
        raise ValueError(
            "the output must be a picture such as frame.png or a raw file such as clip.yuv,"
            f" not {options.output}"
        )
    if fmt.mosaic:
        raise ValueError(f"{fmt.name} can be read but not written")
    if options.frame is not None:
        raise ValueError("--frame picks a frame of a raw file; to write one, name only its picture")
    files.check_distinct([options.output], options.inputs)
    param = _param(options, f"RGB2YUV_{fmt.name}", "rgb24", fmt.name)
    size = options.size and raw.parse_size(options.size)
    with replacing(options.output) as file:
        for path, rgb in _pictures(options.inputs, options.output):
            if (size := size or rgb.shape[:2]) != rgb.shape[:2]:
                raise ValueError(
                    f"{path} is {rgb.shape[1]}x{rgb.shape[0]},"
                    f" but the frames are {size[1]}x{size[0]}"
                )
            planes = [np.empty(operand.shape, operand.dtype) for operand in raw.layout(fmt, *size)]
            cvt_color.op(rgb, param, options.device, out=raw.in_call_order(fmt, planes))
            file.writelines(plane.tobytes() for plane in planes)
    count = len(options.inputs)
    print(
        f"Wrote {options.output}: {count} {fmt.name} frame{'s' * (count > 1)}"
        f" of {size[1]}x{size[0]}"
    )


def _param(options: argparse.Namespace, mode: str, source: str, target: str) -> cvt_color.Param:
    """Return OpenCV's conversion for a format that has its name, or else the standard's."""
    settings = {name: getattr(options, name) for name in ("matrix", "range", "chroma", "siting")}
    if mode in MODES:
        return cvt_color.Param(mode, **settings)
    if "P010" in (source, target):
        settings["chroma"] = options.chroma or "nearest"
    return cvt_color.Param(source=source, target=target, **settings)


def _pictures(paths: list[Path], output: Path) -> Iterator[tuple[Path, np.ndarray]]:
    for path in paths:
        try:
            yield path, files.read_picture(path)
        except ValueError as error:
            if files.kind_of(path) not in (None, files.RAW):
                raise
            raise ValueError(
                f"{error}. To decode a raw file, name a picture such as frame.png, not {output}"
            ) from error


def _numbered(path: Path, number: int, many: bool) -> Path:
    if _NUMBER.search(path.name):
        return path.with_name(_NUMBER.sub(lambda match: match[0] % number, path.name))
    return path.with_stem(f"{path.stem}-{number:04}") if many else path
