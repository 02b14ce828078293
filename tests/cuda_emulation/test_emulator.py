"""The emulator faults where a card would, and its instructions agree with NumPy."""

import struct
from typing import NamedTuple

import ml_dtypes
import numpy as np
import pytest

from tests.cuda_emulation.launcher import KernelFault

PROGRAM = """#line 1 "probe.cu"
struct Arguments { float* data; };
extern "C" __global__ void probe(const __grid_constant__ Arguments args) {
  extern __shared__ __align__(16) float dynamic[];
  __shared__ float fixed[32];
  const unsigned t = threadIdx.x, base = __cvta_generic_to_shared(dynamic);
  float *data = args.data, &x = data[blockIdx.x * 32 + t];
  BODY;
}
"""
COPY = 'asm("cp.async.cg.shared.global [%0], [%1], 16, 0;" ::"r"(base + 16 * t), "l"({}))'
WAIT = 'asm("cp.async.commit_group; cp.async.wait_group %0;" ::"n"({}))'


class Probe(NamedTuple):
    """It stands in for a `Source`."""

    body: str
    function: str = "probe"

    def text(self):
        return PROGRAM.replace("BODY", self.body)


def run(card, body, data=(1.0,) * 32):
    """Runs `body` with a thread for each float, which it knows as `x`."""
    array = card.upload(np.array(data, np.float32))
    card.launcher(Probe(body), array.size // 32, 32, 512)(struct.pack("Q", array.data.ptr))
    return card.download(array)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("x = data[t + 1]", "thread 31 of block 0: a load of 4 bytes .* out of bounds"),
        ("dynamic[97 + t] = x", "thread 31 .* a store of 4 bytes .* out of bounds"),
        ("x = fixed[t + 1]", "thread 31 .* out of bounds"),
        ("*(float4*)data = *(float4*)(data + 2)", "misaligned"),
        (COPY.format("data + 1"), "misaligned"),
        (COPY.format("data + 32"), "global memory .* out of bounds"),
        ("x = 7 / t", "divided by zero"),
        ("if (t) __syncwarp(); else __syncthreads()", "deadlock"),
    ],
)
def test_a_fault_names_its_line(card, body, message):
    with pytest.raises(KernelFault, match=rf"{message}.* probe\.cu:7"):
        run(card, body)
    assert (run(card, "x += 1") == 2).all()


def test_an_unknown_instruction_is_refused(card):
    with pytest.raises(NotImplementedError, match=r"sin\.approx\.f32 is not emulated"):
        run(card, 'asm("sin.approx.f32 %0, %0;" : "+f"(x))')


def test_a_struct_of_the_wrong_size_is_refused(card):
    with pytest.raises(KernelFault, match="takes 8 bytes, but was given 16"):
        card.launcher(Probe("x += 1"), 1, 32)(bytes(16))


@pytest.mark.parametrize("name", ["fixed", "dynamic"])
def test_each_block_finds_its_shared_memory_poisoned(card, name):
    assert np.isnan(run(card, f"x = {name}[t], {name}[t] = 0", np.ones(64))).all()


def test_a_copy_lands_only_when_it_is_waited_for(card):
    early, late = (f"{COPY.format('data')}; {WAIT.format(n)}; x = dynamic[4 * t]" for n in (1, 0))
    assert np.isnan(run(card, early)).all()
    assert (run(card, late) == 1).all()


@pytest.mark.parametrize(("name", "dtype"), [("f16", np.float16), ("bf16", ml_dtypes.bfloat16)])
def test_conversions_round_to_even(card, name, dtype):
    ties = (np.arange(1 << 20, dtype=np.uint32)[::7] << 12)[: 1 << 17 | 1 << 14]
    values = np.concatenate([ties - 1, ties, ties + 1]).view(np.float32)
    values = np.where(np.isnan(values), np.inf, values)
    body = f"""unsigned short one; unsigned two;
        asm("cvt.rn.{name}.f32 %0, %1;" : "=h"(one) : "f"(x));
        asm("cvt.rn.{name}x2.f32 %0, %2, %1;" : "=r"(two) : "f"(0), "f"(x));
        x = __uint_as_float(two | one)"""
    with np.errstate(over="ignore"):
        expected = np.repeat(values.astype(dtype).view(np.uint16), 2)
    np.testing.assert_array_equal(run(card, body, values).view(np.uint16), expected)


@pytest.mark.parametrize(
    ("body", "formula"),
    [
        ('asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(x))', np.exp2),
        ('asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(x))', np.reciprocal),
        ('asm("tanh.approx.f32 %0, %1;" : "=f"(x) : "f"(x))', np.tanh),
        ('asm("min.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(1))', lambda x: np.minimum(x, 1)),
        ("x = __fdividef(copysignf(1, x), __expf(x))", lambda x: np.sign(x) / np.exp(x)),
    ],
)
def test_functions(card, body, formula):
    values = np.float32([np.nan, *np.linspace(-5, 6, 31)])
    np.testing.assert_allclose(run(card, body, values), formula(values), 1e-6)


def test_a_product_of_bfloat16(card):
    """A is 1.5 throughout, and each column of B holds its own number."""
    body = """float d[4] = {x, x, x, x};
        const unsigned a = 0x3FC03FC0, b = (__float_as_uint(t / 4) >> 16) * 0x10001;
        asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32"
            " {%0,%1,%2,%3}, {%4,%4,%4,%4}, {%5,%5}, {%0,%1,%2,%3};"
            : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) : "r"(a), "r"(b));
        x = d[3]"""
    np.testing.assert_array_equal(run(card, body), 1 + 16 * 1.5 * (np.arange(32) % 4 * 2 + 1))
