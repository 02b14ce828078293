"""Time the kernels on one convolution, and save the fastest for later runs.

    opkernels tune --src 1x56x56x64 --layout NHWC --weight 128x64x3x3 --padding 1 --activation relu

The options are those of conv2d.Param. Later runs use the saved kernel when all of them match.
"""

import argparse
import re
import sys
import warnings
from typing import Any

import numpy as np

from opkernels import conv2d
from opkernels._core import activations
from opkernels._core.dtypes import FLOATS, UINT8
from opkernels._core.geometry import BORDERS
from opkernels._core.maps import LAYOUTS_BY_RANK
from opkernels.conv2d import choice, tuner, tuning_file

_LAYOUTS = [layout for pair in LAYOUTS_BY_RANK.values() for layout in pair]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    shape: dict[str, Any] = {"type": _sizes(3, 4, 5), "required": True, "metavar": "SHAPE"}
    add("--src", **shape, help="3, 4 or 5 sizes, in the layout's order")
    add("--weight", **shape, help="out x in / groups x the kernel's sizes")
    for name in "stride", "dilation":
        add(f"--{name}", type=_sizes(1, 2, 3), default=1, help="N, HxW or DxHxW (default: 1)")
    add(
        "--padding", type=_padding, default=0,
        help="N, one for each axis, two for each as in TOP,BOTTOM,LEFT,RIGHT, same or valid"
        " (default: 0)",
    )  # fmt: skip
    add("--padding-mode", choices=BORDERS, default="zeros", help="(default: zeros)")
    add("--groups", type=int, default=1)
    add("--activation", choices=activations.names())
    add("--layout", choices=_LAYOUTS, default="NCHW", help="(default: channels first)")
    add(
        "--dtype",
        choices=(*FLOATS, UINT8),
        default="float32",
        help="(default: float32)",
    )
    add("--precision", choices=("exact", "fast"), default="exact", help="(default: exact)")
    add("--device", default="cpu", help="(default: cpu)")
    add("--file", help="the tuning file (default: OPKERNELS_TUNING, or one in the cache folder)")


def run(options: argparse.Namespace) -> int:
    with warnings.catch_warnings():
        warnings.simplefilter("default")
        warnings.showwarning = lambda text, *_: print(
            f"opkernels: warning: {text}", file=sys.stderr
        )
        path = choice.tuning().file if options.file is None else choice.as_path(options.file)
        if path is None:
            raise ValueError("there is no tuning file to save in: name one with --file")
        times, key = tuner.measure(options.src, options.dtype, _param(options), options.device)
        saved = tuning_file.save(path, key, *next(iter(times.items())))
    for name, seconds in times.items():
        print(f"{name:28} {seconds * 1e6:12.1f} us")
    if not saved:
        raise ValueError("the winner was not saved: name another file with --file")
    print(f"saved the first in {path}")
    return 0


def _param(options: argparse.Namespace) -> conv2d.Param:
    rng, quant = np.random.default_rng(0), None
    spread = max(np.prod(options.weight[1:], dtype=float), 1) ** 0.5
    weight: np.ndarray = rng.standard_normal(options.weight, np.float32) / np.float32(spread)
    if options.dtype == "uint8":
        weight = rng.integers(-64, 64, options.weight, np.int8)
        quant = conv2d.Quant(src=(1 / 74, 128), weight=(1 / 37 / spread, 0), dst=(1 / 40, 128))
    names = ("stride", "dilation", "padding_mode", "groups", "activation", "layout", "precision")
    slope, padding = 0.1 if options.activation == "leaky_relu" else None, options.padding
    if isinstance(padding, tuple) and len(padding) == 2 * (weight.ndim - 2):
        padding = list(zip(padding[::2], padding[1::2], strict=True))
    settings = {name: getattr(options, name) for name in names}
    return conv2d.Param(weight, padding=padding, slope=slope, quant=quant, **settings)


def _sizes(*counts: int) -> Any:
    def parse(text: str) -> int | tuple[int, ...]:
        parts = re.split(r"\s*[x×X,]\s*", text.strip())
        if len(parts) not in counts or not all(part.isdecimal() for part in parts):
            wanted = " or ".join(map(str, counts))
            raise argparse.ArgumentTypeError(
                f"{text!r} is not {wanted} whole numbers, joined by x or commas"
            )
        return tuple(map(int, parts)) if len(parts) > 1 else int(parts[0])

    return parse


def _padding(text: str) -> Any:
    return text if text in ("same", "valid") else _sizes(1, 2, 3, 4, 6)(text)
