"""Every CUDA kernel compiles, with no spills, for each architecture that it serves."""

import os
import re

import numpy as np
import pytest

from opkernels import conv2d, cvt_color, preprocess, resize
from opkernels.cvt_color.modes import MODES
from opkernels.image.formats import FORMATS
from opkernels.image.frame import Frame
from opkernels.runtime.cuda import compiler
from opkernels.runtime.cuda.traits import Traits
from opkernels.runtime.kernel import REGISTRY, candidates
from opkernels.testing import Case, image

CARDS = [Traits(75, 40, 64 << 10), Traits(80, 108, 163 << 10), Traits(90, 132, 227 << 10)]


def shape(fmt, dtype):
    return Frame(fmt, np.dtype(dtype), None, 4, 4).whole().shape


CASES = {
    "conv": [
        Case(conv2d.Param(np.ones((8, 8, 3, 3)), layout=layout), (1, 8, 8, 8), dtype)
        for layout in ("NCHW", "NHWC")
        for dtype in ("float32", "float16")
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


@pytest.mark.parametrize(
    ("card", "kernel"),
    [(card, kernel) for card in CARDS for kernel in candidates(REGISTRY, "cuda", card)],
    ids=lambda value: getattr(value, "architecture", None) or value.name,
)
def test_compiles_without_spills(card, kernel):
    try:
        compiler.version()
    except (ImportError, RuntimeError):
        if os.environ.get("CI"):
            raise
        pytest.skip('needs NVRTC, from the "dev" extra')
    problems = [
        case.problem for case in CASES[kernel.family] if not kernel.refuses(case.problem, card)
    ]
    builds = {source for problem in problems for source in kernel.sources(problem)}
    assert builds
    for source in builds:
        report = compiler.report(source, card.architecture)
        assert re.findall(r"(\d+) bytes (?:stack frame|spill stores)", report) == ["0", "0"], (
            source,
            report,
        )
        assert "serialized" not in report
