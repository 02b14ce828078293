"""One source serves every instruction set."""

import platform

import pytest

from opkernels import cvt_color
from opkernels._backends.cpu import compiler
from opkernels._backends.cpu.target import LANES, Target
from opkernels._core import activations
from opkernels._core.dtypes import FLOAT32, INT16, UINT8
from opkernels.conv_gemm.cpu import gemm

X86 = "x86_64-unknown-linux-gnu"


@pytest.mark.parametrize(
    ("processor", "instruction", "register"),
    [
        (Target(X86, "haswell", "+avx2,+fma,+f16c"), "vfmadd231ps", "ymm"),
        (
            Target(X86, "skylake-avx512", "+avx512f,+avx512bw,+avx512dq,+avx512vl"),
            "vfmadd231ps",
            "zmm",
        ),
        (Target("aarch64-unknown-linux-gnu", "generic", "+neon"), "fmla", ".4s"),
    ],
    ids=["avx2", "avx512", "neon"],
)
def test_the_tile_stays_in_registers(processor, instruction, register):
    (height, width), lanes = gemm.TILES[processor.isa][0], LANES[processor.isa]
    text = compiler.assembly(
        gemm.FACTORY, (height, width, processor.isa, FLOAT32, activations.BASIC, FLOAT32), processor
    )
    loop = max(text.split("\n.LBB"), key=lambda block: block.count(instruction))
    lines = loop[: loop.rindex(instruction)].splitlines()
    assert loop.count(instruction) >= height * width // lanes
    assert not [
        line
        for line in lines
        if ("(%rsp)" in line and register in line) or ("q" in line and "[sp" in line)
    ]
    assert register in loop


@pytest.mark.parametrize(
    ("processor", "instruction"),
    [
        (Target(X86, "haswell", "+avx2,+fma,+f16c"), "vpmaddwd"),
        (Target(X86, "skylake-avx512", "+avx512f,+avx512bw,+avx512dq,+avx512vl"), "zmm"),
        (Target("aarch64-unknown-linux-gnu", "generic", "+neon"), "mla"),
    ],
    ids=["avx2", "avx512", "neon"],
)
def test_one_colour_formula_gives_each_processors_vectors(processor, instruction):
    conversion = cvt_color.Param("YUV2RGB_NV12")._conversion(UINT8)
    text = compiler.assembly(cvt_color.cpu.launcher.FACTORY, (conversion, processor.isa), processor)
    assert text.count(instruction) >= 6


def test_pairs_of_int16_stay_one_instruction():
    """Weights that do not fit int8 take this path. LLVM would split the instruction in two."""
    xeon = Target(X86, "cascadelake", "+avx512f,+avx512bw,+avx512dq,+avx512vl,+avx512vnni")
    constants = *gemm.TILES["avx512"][-1], "avx512", UINT8, activations.BASIC, INT16
    text = compiler.assembly(gemm.FACTORY, constants, xeon)
    assert "vpdpwssd" in text
    assert "vpmaddwd" not in text


@pytest.mark.exhaustive
def test_every_kernel_compiles_for_aarch64(python):
    """All that `opkernels warm` would build there. Nothing is loaded or run."""
    program = """
import os, platform, sys
from unittest import mock
from opkernels._backends.cpu import compiler, target, threads
arm = target.Target("aarch64-unknown-linux-gnu", "generic", "+neon")
target.host, built, threads._Pool = lambda: arm, [], lambda: mock.Mock(size=1, _x86=0)
threads._replay = lambda launches: lambda: None
compiler._install = lambda key, code: (built.append(code), compiler._loaded.update({key: 1}))
from opkernels.cli import main
assert main(["warm", "--dtype", "float32", "--dtype", "float16", "--dtype", "uint8"]) == 0
compiler.function(f"{threads._POOL}:launcher", 0)
print(len(built) > 80, {code[18] for code in built})
"""
    printed = python(program, timeout=1200, OPKERNELS_NUM_THREADS="1")
    assert printed.endswith("True {183}")  # ELF's number for AArch64


@pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="describes an x86")
@pytest.mark.long
@pytest.mark.parametrize("whole", [False, pytest.param(True, marks=pytest.mark.exhaustive)])
def test_a_processor_without_avx(python, whole):
    """The integer code that stands in for float16 and pair instructions, and each algorithm."""
    program = (
        f"whole = {whole}"
        + """
import numpy as np
from opkernels import conv2d, conv_direct, conv_fft, conv_gemm, conv_winograd, cvt_color, testing
rng = np.random.default_rng(0)
x, weight = rng.integers(0, 256, (2, 13, 11, 19)), rng.integers(-99, 99, (19, 19, 3, 3), np.int8)
quant = conv2d.Quant((1, 128), (1e-3, 3), (1, 100))
runs = [
    (conv_gemm, "uint8", 1), (conv_winograd, "float16", 1),
    (conv_fft, "float32", 1), (conv_direct, "float32", 19),
]
for operator, dtype, groups in runs if whole else runs[:1]:
    own = weight[:, : 19 // groups]
    settings = {"quant": quant, "weight": own} if dtype == "uint8" else {"weight": own / 99}
    param, src = conv2d.Param(**settings, groups=groups, padding=1, layout="NHWC"), x.astype(dtype)
    plan = operator.plan(x.shape, dtype, param)
    testing.assert_conv_close(plan(src), src, param, kernel=plan.kernel)
    print(plan.kernel)
halves = np.arange(1 << 16).astype(np.uint16).view(np.float16).reshape(1, 64, 64, 16)
same = conv_direct.op(halves, conv2d.Param(np.ones((16, 1, 1, 1)), groups=16, layout="NHWC"))
assert np.array_equal(same, halves, equal_nan=True)
for dtype in "uint8", "float32":  # channels move in steps that are wider than these registers
    for width in range(1, 70):
        bgr = rng.integers(1, 256, (2, width, 3)).astype(dtype)
        assert np.array_equal(cvt_color.op(bgr, cvt_color.Param("BGR2RGB")), bgr[..., ::-1])
# Three 16-bit channels make vectors whose length is no power of two.
deep = cvt_color.Param(source="p010le", target="rgb48le")
frame = rng.integers(0, 1 << 16, (3, 32), "H")
assert np.array_equal(cvt_color.op(frame, deep), cvt_color.op(frame, deep, "reference"))
checker = testing.Checker()
for family, examples in [("cvt_color", 12), ("resample", 3)] if whole else [("cvt_color", 2)]:
    for kernel in testing.kernels("cpu", family):
        checker.explore(kernel, "cpu", examples)
"""
    )
    assert python(program, NUMBA_CPU_NAME="generic", OPKERNELS_AMX="off").startswith("gemm_generic")
