"""Reductions, norms and softmax are right at networks' shapes, which give each kind of team."""

import pytest

from opkernels import cumsum, group_norm, layer_norm, pool, reduce, softmax, testing
from opkernels._core.kernel import choose
from opkernels._runtime.registry import operator_of
from tests.operators import test_norm_ranges as ranges

CASES = {
    "pool": (
        pool.Param("average", layout="NHWC"),
        [(1, 112, 112, 32), (4, 7, 7, 1152), (2, 56, 9, 144)],
    ),
    "rows": (reduce.Param("l2", -1), [(3, 40_000), (70, 48), (5, 2, 1001)]),
    "scan": (cumsum.Param(1, reverse=True), [(2, 1100), (2, 70, 16)]),
    "layer": (layer_norm.Param(2, 1), [(49, 96), (9, 192), (5, 768), (2, 6000), (2, 9000)]),
    "group": (group_norm.Param(8, activation="silu"), [(2, 33, 31, 64), (1, 3, 3, 8)]),
    "softmax": (
        softmax.Param(1),
        [(4, 16, 300), (50, 400), (2, 21, 700), (2, 5000), (1, 300, 1100)],
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_float16(card, name):
    param, shapes = CASES[name]
    for seed, shape in enumerate(shapes):
        case = testing.Case(param, shape, "float16", seed)
        kernel = choose(operator_of(param).kernels(), case.problem, "cuda", card.traits)
        testing.Checker().check(kernel, "cuda", case)


@pytest.mark.parametrize("kind", ["layer", "group"])
def test_norms_of_values_of_any_size(card, rng, kind):
    ranges.test_squares_may_leave_the_range_of_float32("cuda", rng, kind, "float32")


@pytest.mark.parametrize(("shape", "axes"), [((1, 40_000), 2), ((300, 37), 1), ((70, 48), 1)])
def test_l2_reductions_of_values_of_any_size(card, rng, shape, axes):
    ranges.test_the_l2_reduction_of_values_of_any_size("cuda", rng, shape, axes, "float32")
