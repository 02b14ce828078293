"""This module defines the small calls with which `opkernels warm` compiles a group of kernels.

Together the calls reach the group's usual builds. They are run and not just planned, since PoCL
finishes compiling a kernel only at its first launch.
"""

import argparse
import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from opkernels import conv2d, cvt_color, matmul, net, preprocess, resize
from opkernels._backends.cpu import threads
from opkernels._core import dtypes
from opkernels._core.errors import UnsupportedError
from opkernels._core.kernel import Kernel, candidates
from opkernels._kernels.pixels import formats
from opkernels._kernels.pixels.frame import Frame
from opkernels._runtime import discovery
from opkernels.cli import models
from opkernels.conv2d import choice
from opkernels.cvt_color.modes import MODES

USUAL_MODES = (
    *(f"YUV2{order}_{fmt}" for fmt in ("NV12", "I420", "YUY2") for order in ("RGB", "BGR")),
    *("RGB2BGR", "BGR2RGB", "RGB2GRAY", "BGR2GRAY"),
)
PRODUCTS = (8, 8), (8, 64), (256, 256)  # The CPU has a kernel for each.
# Each entry is (input channels, output channels, groups). Kernels are compiled separately for
# channel counts that are small, that leave a partial block, and that fill whole blocks.
CHANNELS = (
    (1, 1, 1),
    (3, 8, 1),
    (3, 1, 1),
    (1, 24, 1),
    (16, 32, 1),
    (64, 64, 1),
    (32, 32, 32),
    (3, 3, 3),
)


class WarmUpJob(NamedTuple):
    """A warm-up job is a named call that can be pickled and run in another process."""

    name: str
    function: Callable[..., None]
    arguments: tuple[Any, ...]

    def perform(self) -> str:
        self.function(*self.arguments)
        return self.name


THREADS = WarmUpJob("cpu threads", threads.compile_pool, ())


def convolutions(device: str, dtypes: Sequence[str]) -> Iterator[WarmUpJob]:
    found = discovery.find(device)
    for kernel in candidates(choice.kernels(), found.kind, found.traits):
        misplaced = found.kind == "opencl" and kernel.on_gpu == found.is_cpu  # type: ignore[attr-defined]
        for dtype in (dtype for dtype in dtypes if dtype in kernel.dtypes and not misplaced):
            yield WarmUpJob(f"{device} {dtype} {kernel}", _convolve, (device, dtype, kernel.name))


def _convolve(device: str, dtype: str, name: str) -> None:
    kind = discovery.find(device).kind
    kernel = next(k for k in choice.kernels() if (k.device, k.name) == (kind, name))
    quant = conv2d.Quant((1, 0), (1, 0), (1, 0)) if dtype == "uint8" else None
    for (ins, outs, groups), layout, (taps, stride, side) in itertools.product(
        CHANNELS, ("NCHW", "NHWC"), _windows(kernel)
    ):
        weight = np.ones((outs, ins // groups, *taps), np.int8 if quant else np.float32)
        param = conv2d.Param(weight, stride=stride, groups=groups, layout=layout, quant=quant)
        shape = [{"N": 1, "C": ins}.get(axis, side) for axis in layout]
        with contextlib.suppress(UnsupportedError):
            conv2d.plan(shape, dtype, param, device, kernel=name)(np.zeros(shape, dtype))


def _windows(kernel: Kernel) -> list[tuple[Any, Any, int]]:
    """List the (filter size, strides, input side) combinations to run this kernel with."""
    if kernel.needs.get("row"):
        return [((1, 1), 1, 1)]
    y, x = ((*kernel.needs.get(axis, ()), None, None) for axis in "yx")
    strides = y[1] or 1, x[1] or 1
    return [((y[0] or taps, x[0] or taps), strides, 16) for taps in (3, 1)]


def operators(device: str, dtypes: Sequence[str]) -> Iterator[WarmUpJob]:
    return (WarmUpJob(f"{device} {d} operators", _operate, (device, d)) for d in dtypes)


def _operate(device: str, dtype: str) -> None:
    builder, ends = net.Builder("operators"), []
    for channels in 3, 8:
        x = builder.input(f"x{channels}", (1, channels, 12, 12))
        y = x.max_pool(2, 2)
        y = y.unpool(y).average_pool(3, 1).lrn().sigmoid()
        ends += [y, y.global_average_pool().flatten().softmax()]
    ends.append(y.batch_norm("norm").relu().conv("after", 16, 1))  # These fuse as a prologue.
    model = net.compile(builder.graph(*ends), device, dtype=dtype)
    for given in {dtype, "float32"}:
        model(*(np.zeros((1, channels, 12, 12), given) for channels in (3, 8)))
    for result, (rows, columns) in itertools.product({dtype, "float32"}, PRODUCTS):
        src = np.zeros((rows, rows), dtype), np.zeros((rows, columns), dtype)
        matmul.op(src, matmul.Param(dtype=result), device)


def images(device: str, sources: Sequence[str]) -> Iterator[WarmUpJob]:
    for source in sources:
        arguments = device, {"size": (8, 8), "source": source}
        yield WarmUpJob(f"{device} preprocess {source}", _preprocess, arguments)
    yield WarmUpJob(f"{device} resize", _resize, (device,))
    yield from (colour(device, mode) for mode in USUAL_MODES)


def colour(device: str, mode: str, dtypes: Sequence[str] = ()) -> WarmUpJob:
    """Return a job that runs a colour mode in its default dtype and in any supported `dtypes`."""
    return WarmUpJob(f"{device} {mode}", _convert, (device, mode, dtypes))


def _convert(device: str, mode: str, dtypes: Sequence[str]) -> None:
    (src, dst), frame = MODES[mode], _frame(MODES[mode][0])
    for dtype in {frame.dtype.name, *dtypes} & {*src.dtypes} & {*dst.dtypes} or {frame.dtype.name}:
        cvt_color.op(frame.astype(dtype), cvt_color.Param(mode), device)


def _resize(device: str) -> None:
    for side in 8, 9:  # The CPU has a kernel for halving.
        resize.op(np.zeros((16, 16, 3), np.uint8), resize.Param((side, side)), device)


def _preprocess(device: str, settings: dict[str, Any]) -> None:
    param = preprocess.Param(**settings)
    preprocess.op(_frame(formats.FORMATS[param.source]), param, device)


def _frame(fmt: formats.Format) -> np.ndarray:
    dtype = dtypes.of(fmt.dtypes[0])
    whole = Frame(fmt, dtype, None, 16, 16).whole()
    assert whole
    return np.zeros(whole.shape, dtype)


def model(
    options: argparse.Namespace, dtypes: Sequence[str], sources: Sequence[str]
) -> Iterator[WarmUpJob]:
    # Load the model in the parent process first, so that an error or a download happens only once.
    graph = models.graph_of(options, seed=0)
    for dtype, batch in itertools.product(dtypes, options.batch or [None]):
        shapes = models.shapes(graph, options.size, batch)
        name = f"{options.device} {dtype} {graph.name}, {', '.join(map(str, shapes.values()))}"
        yield WarmUpJob(name, _infer, (options, dtype, shapes))
    for source in sources if graph.preprocessing else ():
        arguments = options.device, {"size": (8, 8), **graph.preprocessing, "source": source}
        yield WarmUpJob(f"{options.device} preprocess {source}", _preprocess, arguments)


def _infer(options: argparse.Namespace, dtype: str, shapes: dict[str, tuple[int, ...]]) -> None:
    graph = models.graph_of(options, seed=0).select(inputs=shapes)
    compiled = net.compile(graph, options.device, dtype=dtype)
    for floats in {dtype, "float32"}:
        kinds = {n: floats if "float" in x.dtype else x.dtype for n, x in graph.inputs.items()}
        compiled({name: np.zeros(shapes[name], kind) for name, kind in kinds.items()})
