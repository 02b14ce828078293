"""The tensor cores' matrix product takes each way that an operand can lie."""

import pytest

from opkernels import matmul, testing


@pytest.mark.parametrize(
    ("card", "dtype"), [(75, "float16"), (80, "float16"), (80, "float32")], indirect=["card"]
)
@pytest.mark.parametrize("flip", [False, True])
def test_aligned_and_unaligned_lines_over_several_stages(card, dtype, flip):
    (kernel,) = (k for k in testing.kernels("cuda", "gemm") if k.name == "matmul_mma_64x64")
    param = matmul.Param(transpose_a=flip, transpose_b=flip, dtype="float32")
    for rows, columns, depth in (72, 40, 264), (21, 67, 259):
        a, b = (matrix[:: -1 if flip else 1] for matrix in ((rows, depth), (depth, columns)))
        case = testing.Case(param, ((2, *a), (2, *b)), dtype, nonfinite=True)
        testing.Checker().check(kernel, "cuda", case)
