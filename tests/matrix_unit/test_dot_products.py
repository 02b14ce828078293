"""Without a matrix unit, GEMM takes the narrowest dot product that the processor has."""

import numpy as np
import pytest

from opkernels import conv2d, conv_direct, testing
from opkernels._backends.cpu import compiler, target
from opkernels._core import activations
from opkernels._core.dtypes import BFLOAT16, FLOAT32, INT8, INT16, UINT8
from opkernels._runtime.registry import problem_of
from opkernels.conv_gemm.cpu import gemm
from opkernels.conv_gemm.cpu.blocking import Steps

X86, ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"
AVX512, SLOW = "+avx512f,+avx512bw,+avx512dq,+avx512vl", pytest.mark.exhaustive
QUANT = conv2d.Quant((1, 131), (2e-3, 0), (1, 120))


@pytest.mark.parametrize(
    ("processor", "dtype", "staged", "instruction"),
    [
        ((X86, "cascadelake", f"{AVX512},+avx512vnni"), UINT8, UINT8, "vpdpbusd"),
        ((ARM, "neoverse-n1", "+neon,+dotprod"), UINT8, INT8, "sdot"),
        ((X86, "znver4", f"{AVX512},+avx512bf16,+sse4a"), BFLOAT16, BFLOAT16, "vdpbf16ps"),
        *(
            pytest.param(*case, marks=SLOW)
            for case in [
                ((X86, "alderlake", "+avx2,+fma,+f16c,+avxvnni"), UINT8, UINT8, "vpdpbusd"),
                ((X86, "haswell", "+avx2,+fma,+f16c"), UINT8, INT16, "vpmaddwd"),
                ((X86, "cooperlake", f"{AVX512},+avx512bf16"), BFLOAT16, FLOAT32, "vfmadd231ps"),
                ((ARM, "neoverse-v1", "+neon,+dotprod,+i8mm"), UINT8, UINT8, "sudot"),
                ((ARM, "generic", "+neon"), UINT8, INT16, "smlal"),
            ]
        ),
    ],
)
def test_each_processor_gets_its_instruction(processor, dtype, staged, instruction):
    to, quant = target.Target(*processor), QUANT if dtype == UINT8 else None
    param = conv2d.Param(np.ones((8, 8, 1, 1), np.int8 if quant else float), quant=quant)
    assert Steps.of(problem_of(param, (1, 8, 8, 8), dtype), to.traits()).staged == staged
    constants = *gemm.TILES[to.isa][-1], to.isa, dtype, activations.BASIC, staged
    assert f"\t{instruction}\t" in compiler.assembly(gemm.FACTORY, constants, to).replace(
        "{vex}", ""
    )


@pytest.mark.parametrize("feature", ["i8mm", "dotprod"])
def test_four_bytes_at_a_time_are_exact(with_features, fenced, rng, feature):
    """Both of Arm's forms run here, on whatever instructions the host has."""
    with_features(
        add=[feature], remove=["avx512vnni", "avxvnni", "i8mm"][: 3 - (feature == "i8mm")]
    )
    kernel = next(k.name for k in testing.kernels("cpu", "conv") if k.name.startswith("gemm"))
    for channels, taps, padding in (64, 1, 0), (3, 7, 3), (5, 1, 0), (150, 3, 4):
        x = fenced(rng.integers(0, 256, (2, 7, 9, channels), np.uint8))
        weight = rng.integers(-128, 128, (19, channels, taps, taps), np.int8)
        param = conv2d.Param(weight, padding=padding, layout="NHWC", quant=QUANT)
        y = conv2d.plan(x.shape, x.dtype, param, kernel=kernel)(x)
        np.testing.assert_array_equal(y, conv2d.op(x, param, "reference"))


@pytest.mark.parametrize("layout", ["NHWC", "NCHW"])
def test_an_odd_bfloat16_channel_is_paired_with_a_zero(fenced, rng, layout):
    """Paired with its neighbour in memory, it would turn that neighbour's Inf into NaN."""
    kernel = next(k.name for k in testing.kernels("cpu", "conv") if k.name.startswith("gemm"))
    for channels, groups, taps, stride in (3, 1, 7, 2), (3, 2, 3, 1), (5, 1, 1, 1), (97, 1, 3, 1):
        x = rng.integers(0, 2, (2, groups * channels, 9, 37)).astype(BFLOAT16.numpy)
        x[0, 0, 4, 20] = x[1, -1, 2, 3] = np.inf
        x = fenced(np.ascontiguousarray(np.moveaxis(x, 1, -1) if layout == "NHWC" else x))
        weight = rng.integers(1, 3, (6, channels, taps, taps)).astype(np.float32)
        param = conv2d.Param(weight, stride=stride, padding=1, groups=groups, layout=layout)
        y = conv2d.plan(x.shape, x.dtype, param, kernel=kernel)(x).astype(np.float32)
        np.testing.assert_array_equal(y, conv2d.op(x, param, "reference").astype(np.float32))


def test_rounding_to_bfloat16_keeps_subnormal_numbers():
    """The processor's own rounding would flush them."""
    every = np.arange(1 << 16).astype(np.uint16).view(BFLOAT16.numpy).reshape(1, 32, 32, 64)
    y = conv_direct.op(every, conv2d.Param(np.full((64, 1, 1, 1), 0.75), groups=64, layout="NHWC"))
    with np.errstate(invalid="ignore"):
        wanted = (every.astype(np.float32) * np.float32(0.75)).astype(every.dtype)
    np.testing.assert_array_equal(y.astype(np.float32), wanted.astype(np.float32))
