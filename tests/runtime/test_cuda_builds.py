"""Every CUDA kernel compiles, with no spills, for each architecture that it serves.

All the builds take five minutes, so without OPKERNELS_TEST_ALL a sample stands for them: each
kernel and each file's settings once for Hopper, and for older cards each file and tensor format.
"""

import functools
import itertools
import os
import re

import numpy as np
import pytest

from opkernels import (
    conv2d,
    conv_grad_bias,
    conv_grad_input,
    conv_grad_weight,
    conv_transpose,
    cumsum,
    group_norm,
    layer_norm,
    lrn,
    matmul,
    pool,
    preprocess,
    reduce,
    resize,
    softmax,
    transpose,
    ufunc,
    unpool,
)
from opkernels._backends.cuda import compiler
from opkernels._backends.cuda.traits import Traits
from opkernels._core import dtypes
from opkernels._core.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOATS
from opkernels._core.kernel import candidates
from opkernels._core.param import BorrowedWeights
from opkernels._core.quantised import FLIP_SIGN, Arithmetic
from opkernels._core.tensor import Quantisation, TensorSpec
from opkernels._kernels import filter, tables
from opkernels._kernels.conv import layout, live
from opkernels._kernels.conv.param import GuardedParam
from opkernels._kernels.conv.prologue import Prologue
from opkernels._kernels.indexing import compact, gather, nms, scatter, top_k
from opkernels._kernels.indexing import sample as sampling
from opkernels._kernels.pixels.formats import FORMATS
from opkernels._kernels.pixels.frame import Frame
from opkernels._kernels.strided import bytewise
from opkernels._kernels.strided.copies import ByteOp
from opkernels._kernels.warp.matrices import Split
from opkernels._runtime import registry
from opkernels.conv_winograd.filtering import SIZES
from opkernels.testing import Case, image, warp

CARDS = [Traits(75, 40, 64 << 10), Traits(80, 108, 163 << 10), Traits(90, 132, 227 << 10)]


def shape(fmt, dtype):
    return Frame(fmt, dtypes.of(dtype), None, 4, 4).whole().shape


def weights(shape, dtype):
    """Floats lie as a network's transposed matrices do."""
    return (
        np.ones(shape, np.int8) if dtype == "uint8" else BorrowedWeights(np.ones(shape, order="F"))
    )


CASES = {
    "conv": [
        Case(
            conv2d.Param(
                weights((8, 8 // groups, *taps), dtype),
                groups=groups,
                stride=stride,
                layout=layout,
                precision=precision,
                activation=activation,
                quant=conv2d.Quant((1, 0), (1, 0), (1, 0)) if dtype == "uint8" else None,
            ),
            (1, 8, 8, 8) if taps != (1, 1) else (1, 8, 1, 1) if layout == "NCHW" else (1, 1, 1, 8),
            dtype,
        )
        for taps in [*SIZES, (7, 7), (1, 1)]
        for groups, stride in [(1, 1), (8, 1), (8, 2)]
        for layout in ("NCHW", "NHWC")
        for dtype, precision, activation in [
            ("float32", "exact", None),
            ("float32", "exact", "gelu"),
            ("float32", "fast", None),
            ("float16", "exact", None),
            ("float16", "exact", "silu"),
            ("bfloat16", "exact", None),
            ("uint8", "exact", None),
        ]
    ],
    "strided": [
        Case(transpose.Param((1, 0), dtype=result), (4, 4), dtype)
        for dtype in (*FLOATS, "uint8")
        for result in FLOATS
    ]
    + [Case(ufunc.Param("abs"), (4,), dtype) for dtype in ("float32", "int64", "uint64")],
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
        Case(param, (1, size), dtype)
        for param in (softmax.Param(), softmax.Param(log=True), lrn.Param())
        for size in (400, 4)
        for dtype in FLOATS
    ],
    "reduce": [
        Case(param, (2, 4096, inner), dtype)
        for param, kinds in [
            (reduce.Param("l2", 1), (*FLOATS, "int32", "int64")),
            (reduce.Param("max", 1), ("float16", "bool")),
            (reduce.Param("log_sum_exp", 1), ("float32",)),
            (cumsum.Param(1), ("float16", "int64")),
        ]
        for dtype in kinds
        for inner in (8, 3)
    ],
    "layer_norm": [
        Case(layer_norm.Param(kind=kind), (1, columns), dtype)
        for kind in ("layer", "l2")
        for columns in (1024, 3, 9000)
        for dtype in FLOATS
    ],
    "group_norm": [
        Case(group_norm.Param(1, activation="silu"), (1, 4, channels), dtype)
        for channels in (8, 3)
        for dtype in FLOATS
    ],
    "gemm": [
        Case(matmul.Param(transpose_a=a, transpose_b=b, **settings), ((4, 4), (4, 4)), dtype)
        for a, b in itertools.product((False, True), repeat=2)
        for settings in ({}, {"precision": "fast", "dtype": "float32"})
        for dtype in FLOATS
    ],
    "gather": [Case(gather.Param("slices"), ((4,), (4,)), ("float32", "int64"))],
    "scatter": [
        Case(scatter.Param("add"), ((4,), (4,), (4,), (4, 1)), dtype)
        for dtype in (*FLOATS, "int64")
    ],
    "top_k": [Case(top_k.Param(1), (4,), dtype) for dtype in ("float32", "float16", "int64")],
    "compact": [Case(compact.Param(), (4,), dtype) for dtype in ("bool", "int64")],
    "nms": [Case(nms.Param(0.5), ((1, 4, 4), (1, 1, 4)), t) for t in (*FLOATS, "float64")],
    "sample": [
        Case(sampling.Param(method, "zeros", False), ((1, 2, 2, channels), (1, 1, 1, 2)), dtype)
        for method in sampling.TAPS
        for channels in (3, 4)
        for dtype in FLOATS
    ],
    "cvt_color": [Case(param, shape(param._formats()[0], t), t) for param, t in image.COLOR_BUILDS],
    "warp": [
        warp.case_of(build, (2, 2), (6, 4) if build[2] == "NV12" else (4, 4, build[2]))
        for build in warp.BUILDS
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


GUARDED = [  # The second filter is in several pieces.
    Case(GuardedParam(np.ones((1, 1, taps, taps))), (1, 1, 200, 200), "float32")
    for taps in (7, 199)
]
POINTWISE = conv2d.Param(np.ones((8, 40, 1, 1)), layout="NHWC", activation="silu")
FUSED = [
    *(
        Case(POINTWISE._replace(prologue=Prologue(*prologue)), (2, 8, 8, 40), dtype)
        for dtype in FLOATS
        for prologue in [(dtype, True, False, None), (FLOAT32, False, True, "relu")]
    ),
    Case(POINTWISE._replace(residual_last=True), (2, 8, 8, 40), FLOAT16),
    *(
        Case(param._replace(expansion=POINTWISE, means=FLOAT16), (1, 8, 8, 40), FLOAT16)
        for taps, stride in [(3, 1), (3, 2), (5, 1), (5, 2), (7, 1)]
        for weight in [np.ones((8, 1, taps, taps))]
        for param in [conv2d.Param(weight, groups=8, stride=stride, layout="NHWC")]
    ),
]
SLIDING = [
    Case(conv2d.Param(np.ones((8, 1, taps, taps)), groups=8, layout=layout), shape, dtype)
    for taps in (9, 31)
    for layout, shape in [("NHWC", (1, 40, 40, 8)), ("NCHW", (1, 8, 40, 40))]
    for dtype in ("float32", "bfloat16")
]
SLIDING += [
    Case(
        conv2d.Param(np.ones((32, size, taps)), groups=32 // size, layout="NWC"), (1, 99, 32), dtype
    )
    for size, taps in [(1, 31), (8, 9)]
    for dtype in (FLOAT16, BFLOAT16)
]
GENERAL = [
    Case(conv2d.Param(weight, groups=groups, padding=1, **settings), shape, dtype)
    for taps, layout in [((3, 3, 3), "NDHWC"), ((5, 5, 5), "NCDHW"), ((3, 3), "NHWC")]
    for groups in (1, 8)
    for weight, shape in [(np.ones((8, 8 // groups, *taps)), (1, *[8] * (len(taps) + 1)))]
    for settings in ({"layout": layout}, {"layout": layout, "padding_mode": "reflect"})
    for dtype in ("float32", "bfloat16")
]
DOUBLES = [
    Case(conv2d.Param(np.ones((8, 8, 3)), activation=activation), (1, 8, 8), "float64")
    for activation in (None, "gelu")
]
UNIT = Quantisation(0.05, 128)
QUANTISED = [
    Case(param._replace(residual_last=last), (1, 8, 8, 16), "uint8")
    for groups in (1, 16)
    for quant in [conv2d.Quant(UNIT, (1, 0), UNIT, residual=UNIT, before_activation=UNIT)]
    for settings in [{"groups": groups, "layout": "NHWC", "activation": "silu", "quant": quant}]
    for param in [conv2d.Param(np.ones((16, 16 // groups, 3, 3), np.int8), **settings)]
    for last in (False, True)
]
CASES["conv"] += GUARDED + FUSED + SLIDING + GENERAL + DOUBLES + QUANTISED
CASES["strided"] += [
    Case(bytewise.quantise(UNIT), (16,), "float32"),
    Case(bytewise.quantise(UNIT)._replace(axes=(1, 0)), (3, 16), "float32"),
    Case(bytewise.dequantise(UNIT, FLOAT16), (16,), "uint8"),
    Case(bytewise.lookup(FLIP_SIGN), (16,), "uint8"),
    *(Case(bytewise.Param(ByteOp(f)), ((16,), (16,)), "uint8") for f in ("add", "multiply")),
]
CASES["window"] += [
    Case(
        pool.Param(kind, 2, layout="NHWC")._replace(arithmetic=Arithmetic()), (1, 2, 2, 16), "uint8"
    )
    for kind in ("max", "average")
]


def filter_pass(axes, taps, is_box=False):
    shape = (taps,) * len(axes)
    weights = b"" if is_box else np.full(shape, 0.1).tobytes()
    return filter.Pass(axes, shape, ((0, 0),) * len(axes), "zeros", weights, taps if is_box else 1)


CASES["filter"] = [
    Case(filter.Param(passes, filter.Settings(dtypes.of(dtype), **settings)), (400, 400), dtype)
    for passes in [
        [filter_pass((axis,), 31, is_box=True) for axis in (0, 1)],
        [filter_pass((axis,), 3) for axis in (0, 1)],
        [filter_pass((0, 1), 7)],
        [filter_pass((1,), 31)],
        [filter_pass((0, 1), 199)],
    ]
    for dtype, settings in [
        ("float32", {}),
        ("bfloat16", {"method": "fft"}),
        ("uint8", {}),
        ("int64", {"truncates": True}),
    ]
]


CASES["conv_transpose"] = (
    [
        Case(
            conv_grad_input.Param(np.ones((1, 1, 3)), 4, padding=1, padding_mode="reflect"),
            (1, 1, 4),
            dtype,
        )
        for dtype in ("float16", "float64")
    ]
    + [
        Case(conv_transpose.Param(np.ones((16, 8, *taps)), stride=2, layout=layout), shape, dtype)
        for taps, layout, shape in [
            ((3, 3), "NHWC", (1, 4, 4, 16)),
            ((2, 2, 2), "NDHWC", (1, 4, 4, 4, 16)),
        ]
        for dtype in ("bfloat16", "float32")
    ]
    + [
        Case(
            conv_transpose.Param(np.ones((8, 1, 3)), stride=2, groups=8, layout="NWC"),
            (1, 4, 8),
            "float16",
        )
    ]
)
CASES["conv_grad_weight"] = [
    Case(
        conv_grad_weight.Param(taps, padding="same", groups=groups, layout=layout, **more),
        (shape, shape),
        dtype,
    )
    for taps, groups in [(3, 1), (3, 8), (7, 8), (31, 8)]
    for layout, shape in [("NHWC", (1, 8, 8, 8)), ("NCDHW", (1, 8, 8, 8, 8))]
    for more in ({}, {"padding_mode": "reflect", "precision": "fast"})
    for dtype in ("float64", "float32", "bfloat16")
] + [Case(conv_grad_bias.Param(layout="NWC"), (1, 8, 8), "float16")]


@functools.cache
def builds(card):
    """By kernel."""
    problems = {family: [case.problem for case in cases] for family, cases in CASES.items()}
    return {
        kernel: dict.fromkeys(
            source
            for problem in problems[kernel.family]
            if not kernel.why_unsupported(problem, card)
            for source in kernel.sources(problem)
        )
        for kernel in candidates(registry.kernels(), "cuda", card)
    }


SETTINGS = (
    "FORMAT", "ELEMENT", "MODE", "SRC", "ACTIVATIONS", "PER_IMAGE", "GROUP", "DOMAIN", "VOLUME",
    "BORDERED", "LOOKS_UP", "QUANTISED", "CLUSTER", "SPLIT_K", "PHASED",
    "KEEPS_CONSTANTS", "ONE_BATCH", "IN_PAIRS",
)  # fmt: skip


def sample(card):
    """The builds that bring the most that is new, until nothing is."""
    traits, is_newest = {}, card == CARDS[-1]
    for kernel, sources in builds(card).items():
        for source in sources:
            names = SETTINGS if is_newest else SETTINGS[:1]
            settings = {(source.file, *s) for s in source.defines if s[0] in names}
            traits.setdefault(source, settings | {source.file}).update([kernel] * is_newest)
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
    for depth, dtype, parts in ((1, 1, 1), FLOAT32, 0), ((1, 2, 4), FLOAT32, 2):
        packing = layout.Layout(np.zeros((1, 1, 8)), np.zeros(depth), dtype, parts)
        source = live.source("cuda", packing, BFLOAT16, FLOAT16)
        assert " 0 bytes spill stores" in compiler.report(source, card.architecture)


@pytest.mark.parametrize("card", CARDS, ids=lambda card: card.architecture)
def test_the_tables_of_matrices_and_boxes_compile(nvrtc, card):
    for formula, columns in (Split(inverts=True), 9), (preprocess.Param((2, 2))._fitting(), 4):
        problem = tables.Problem(formula, TensorSpec((1, columns), FLOAT32), 1, (4, 4))
        (source,) = tables.Tabulate("cuda").sources(problem)
        assert " 0 bytes spill stores" in compiler.report(source, card.architecture)
