"""Every CUDA kernel compiles, with no spills, for each architecture that it serves.

All the builds take five minutes, so without OPKERNELS_TEST_ALL a sample stands for them: each
kernel once, and each file in each number format for each architecture.
"""

import collections
import functools
import os
import re
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

from opkernels import conv2d, cvt_color, lrn, pool, preprocess, resize, softmax, transpose, unpool
from opkernels._backends.cuda import compiler, driver
from opkernels._backends.cuda.traits import Traits
from opkernels._core.kernel import REGISTRY, candidates
from opkernels._core.param import Unchanging
from opkernels._kernels.pixels.formats import FORMATS
from opkernels._kernels.pixels.frame import Frame
from opkernels.conv_winograd.filtering import SIZES
from opkernels.cvt_color.modes import MODES
from opkernels.functional import _resident
from opkernels.testing import Case, image

FLOATS = ("float32", "float16")
CARDS = [Traits(75, 40, 64 << 10), Traits(80, 108, 163 << 10), Traits(90, 132, 227 << 10)]


def shape(fmt, dtype):
    return Frame(fmt, np.dtype(dtype), None, 4, 4).whole().shape


def weights(shape, dtype):
    """Floats lie as a network's transposed matrices do."""
    return np.ones(shape, np.int8) if dtype == "uint8" else Unchanging(np.ones(shape, order="F"))


CASES = {
    "conv": [
        Case(
            conv2d.Param(
                weights((8, 8 // groups, *taps), dtype),
                groups=groups,
                stride=stride,
                layout=layout,
                precision=precision,
                quant=conv2d.Quant((1, 0), (1, 0), (1, 0)) if dtype == "uint8" else None,
            ),
            (1, 8, 8, 8) if taps != (1, 1) else (1, 8, 1, 1) if layout == "NCHW" else (1, 1, 1, 8),
            dtype,
        )
        for taps in [*SIZES, (7, 7), (1, 1)]
        for groups, stride in [(1, 1), (8, 1), (8, 2)]
        for layout in ("NCHW", "NHWC")
        for dtype, precision in [
            ("float32", "exact"),
            ("float32", "fast"),
            ("float16", "exact"),
            ("uint8", "exact"),
        ]
    ],
    "strided": [
        Case(transpose.Param((1, 0), dtype=result), (4, 4), dtype)
        for dtype in (*FLOATS, "uint8")
        for result in FLOATS
    ],
    "window": [
        Case(param, shape if isinstance(param, pool.Param) else (shape, shape), dtype)
        for param in [
            *(pool.Param(kind, 1, layout="NHWC") for kind in ("max", "average", "argmax")),
            unpool.Param(1, layout="NHWC"),
        ]
        for shape in [(1, 1, 1, 8), (1, 1, 1, 3)]
        for dtype in FLOATS
    ],
    "normalise": [
        Case(param, (1, 4), dtype)
        for param in (softmax.Param(), softmax.Param(log=True), lrn.Param())
        for dtype in FLOATS
    ],
    "cvt_color": [
        Case(cvt_color.Param(m), shape(MODES[m][0], t), t) for m, t in image.COLOR_BUILDS
    ],
    "resample": [
        *(
            Case(resize.Param((2, 2), method=m, antialias=a), (4, 4, c), t)
            for t, m, a, cs in image.RESIZE_BUILDS
            for c in cs
        ),
        *(
            Case(preprocess.Param((2, 2), **s), shape(FORMATS[s["source"]], t), t)
            for t, s in image.PREPROCESS_BUILDS
        ),
    ],
}


@functools.cache
def builds(card):
    """By kernel."""
    problems = {family: [case.problem for case in cases] for family, cases in CASES.items()}
    return {
        kernel: dict.fromkeys(
            source
            for problem in problems[kernel.family]
            if not kernel.refuses(problem, card)
            for source in kernel.sources(problem)
        )
        for kernel in candidates(REGISTRY, "cuda", card)
        if kernel.family != "conv_transpose"  # it has no code of its own
    }


def sample(card):
    """The builds that bring the most that is new, until nothing is."""
    traits = {}
    for kernel, sources in builds(card).items():
        for source in sources:
            settings = {
                (source.file, *s)
                for s in source.defines
                if s[0] in ("ELEMENT", "FORMAT", "MODE", "BYTES")
            }
            traits.setdefault(source, settings | {source.file}).update(
                [kernel] * (card == CARDS[-1])
            )
    seen = set()
    while traits[source := max(traits, key=lambda s: len(traits[s] - seen))] - seen:
        seen |= traits[source]
        yield source


@pytest.mark.parametrize("card", CARDS, ids=lambda card: card.architecture)
def test_the_cases_reach_every_kernel(card):
    assert not [kernel for kernel, sources in builds(card).items() if not sources]


@pytest.fixture
def nvrtc():
    try:
        compiler.version()
    except (ImportError, RuntimeError):
        if os.environ.get("CI"):
            raise
        pytest.skip('needs NVRTC, from the "dev" extra')


@pytest.mark.parametrize("half", [0, 1])
@pytest.mark.parametrize("card", CARDS, ids=lambda card: card.architecture)
def test_compiles_without_spills(nvrtc, card, half):
    every = dict.fromkeys(source for sources in builds(card).values() for source in sources)
    faults = {}
    for source in list(every if os.environ.get("OPKERNELS_TEST_ALL") else sample(card))[half::2]:
        report = compiler.report(source, card.architecture)
        spills = re.findall(r"(\d+) bytes (?:stack frame|spill stores)", report)
        if spills != ["0", "0"] or "serialized" in report:
            faults[source] = report
    assert not faults


@pytest.mark.parametrize("card", CARDS, ids=lambda card: card.architecture)
def test_the_packer_of_weights_compiles(nvrtc, card):
    report = compiler.report(_resident.source("cuda", 2, 4), card.architecture)
    assert "0 bytes spill stores" in report


class StandIn:
    """As much of an array as a launcher looks at."""

    data = SimpleNamespace(ptr=0)

    def __init__(self, strides=()):
        self.strides = strides

    def __getitem__(self, part):
        return self


def test_launchers_pack_as_many_bytes_as_their_kernels_take(nvrtc, monkeypatch):
    """The driver copies the struct's size from whatever it is given, and checks nothing."""
    card = CARDS[-1]
    monkeypatch.setitem(sys.modules, "cupy", mock.Mock())
    monkeypatch.setattr(driver, "im2col_map", lambda *_: bytes(128))
    packed, builds_of = collections.defaultdict(set), {}

    # Not imported, or the module would keep the mock.
    class Recorder(runpy.run_path(Path(driver.__file__).with_name("device.py"))["CudaDevice"]):
        traits = card

        def __init__(self):
            pass

        def constant(self, host):
            return StandIn()

        def launcher(self, source, *_, **__):
            builds_of[source.file] = source
            return lambda argument: packed[source.file].add(len(argument))

    device = Recorder()
    for kernel in builds(card):
        cases = [case for case in CASES[kernel.family] if not kernel.refuses(case.problem, card)]
        for case in cases[0], *cases[-24::4], cases[-1]:
            p, launch = case.problem, kernel.prepare(case.problem, case.param, device)
            src = tuple(StandIn(operand.strides()) for operand in p.sources)
            arrays = src if len(src) > 1 else src[0], StandIn(p.dst.strides()), StandIn()
            launch.bind(*arrays, *[None] * len(p.extras))()
    assert set(packed) == {source.file for sources in builds(card).values() for source in sources}
    for file, sizes in packed.items():
        # With no entry point there is no code to generate, which makes this quick.
        text = re.sub(r'extern "C" __global__.*', "", builds_of[file].text(), flags=re.DOTALL)
        text += "".join(f"static_assert(sizeof(Arguments) == {size});" for size in sizes)
        compiler._compile(file, text, compiler._options(card.architecture))
