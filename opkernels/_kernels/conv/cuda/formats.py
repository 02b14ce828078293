"""This module is the host's side of kernels_cuda/gemm/formats.cuh: the tensor cores' formats."""

from opkernels._backends.cuda.traits import Traits
from opkernels._core.dtypes import BFLOAT16, FLOAT16, FLOAT32, UINT8, DType

SLICE = 32  # bytes of the depth in one MMA instruction (its K extent)
PIECE = 16  # bytes that a copy moves, and that a thread stores at once
# After this many additions, an accumulator has about half the allowed error. 3xTF32 accumulates in
# float32 on the CUDA cores, and the other formats in the tensor cores, which truncate.
MAX_TF32X3_TERMS, MAX_TERMS = 8192, 16384

# These are the number formats of the tensor cores. TF32X3 (3xTF32) splits float32 into high and low
# TF32 parts, and takes three products. OFFSET_INT8 is for weights that fit in int8 only after an
# offset is subtracted; the kernel then adds the offset times the sum of the inputs.
FORMATS = ("FP16", "BF16", "TF32", "TF32X3", "INT8", "OFFSET_INT8")
_FORMATS = {FLOAT32: ("TF32X3",), FLOAT16: ("FP16",), BFLOAT16: ("BF16",), UINT8: FORMATS[-2:]}
_MIN_CAPABILITY = {FLOAT32: 80, FLOAT16: 75, BFLOAT16: 80, UINT8: 75}


def formats_of(dtype: DType, precision: str) -> tuple[str, ...]:
    """Return the possible number formats: one for floats, or two that uint8's weights decide."""
    return ("TF32",) if dtype == FLOAT32 and precision == "fast" else _FORMATS[dtype]


def why_not(dtype: DType, precision: str, traits: Traits, slices: int, together: int) -> str | None:
    """Return why the tensor cores cannot reduce over `slices` slices, or None if they can.

    In 3xTF32, the kernel adds `together` of them to its float32 accumulators at a time.
    """
    if traits.capability < _MIN_CAPABILITY[dtype]:
        return "tensor cores take float32 and bfloat16 from Ampere on, and the rest from Turing on"
    split = formats_of(dtype, precision) == ("TF32X3",)
    if dtype.is_float and slices > (MAX_TF32X3_TERMS * together if split else MAX_TERMS):
        return "the reduction is too long for its accumulators to stay accurate"
    return None
