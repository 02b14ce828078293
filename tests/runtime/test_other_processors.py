"""One source serves every instruction set."""

import platform

import pytest

from opkernels.conv_gemm import cpu
from opkernels.runtime.cpu import compiler
from opkernels.runtime.cpu.target import LANES, Target

X86 = "x86_64-unknown-linux-gnu"


@pytest.mark.parametrize(
    ("processor", "instruction", "register"),
    [
        (Target(X86, "haswell", "+avx2,+fma"), "vfmadd231ps", "ymm"),
        (Target(X86, "skylake-avx512", "+avx512f,+avx512bw,+avx512vl"), "vfmadd231ps", "zmm"),
        (Target("aarch64-unknown-linux-gnu", "generic", "+neon"), "fmla", ".4s"),
    ],
    ids=["avx2", "avx512", "neon"],
)
def test_the_tile_stays_in_registers(processor, instruction, register):
    (height, width), lanes = cpu.TILES[processor.isa][0], LANES[processor.isa]
    text = compiler.assembly(cpu.FACTORY, (height, width, lanes, True), processor)
    loop = max(text.split("\n.LBB"), key=lambda block: block.count(instruction))
    lines = loop[: loop.rindex(instruction)].splitlines()
    assert loop.count(instruction) >= height * width // lanes
    assert not [
        line
        for line in lines
        if ("(%rsp)" in line and register in line) or ("q" in line and "[sp" in line)
    ]
    assert register in loop


@pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="describes an x86")
def test_a_processor_without_avx(python):
    program = """
from opkernels import testing
checker = testing.Checker()
for kernel in testing.kernels("cpu"):
    checker.explore(kernel, "cpu", examples=12)
    print(kernel)
"""
    assert python(program, NUMBA_CPU_NAME="generic").startswith("gemm_generic")
