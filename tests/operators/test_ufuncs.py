"""Ufuncs are exact on integers, and accurate over all of float32, on every device."""

import itertools
import operator

import numpy as np
import pytest

from opkernels import concat, pad, tile, ufunc
from opkernels._core.dtypes import INTEGERS
from tests.cuda_emulation.conftest import card  # noqa: F401

SPECIAL = [0, 1e-45, 1e-39, 0.25, 0.5, 1, 1.5, 2, 2.5, 3, 7, 2**23 + 1, 2**24 + 2, 3e38, np.inf]
SPECIAL = np.float32([*SPECIAL, *np.negative(SPECIAL), np.nan])
SIZES = np.float32(
    [*np.linspace(0, 1, 999), *np.geomspace(1e-30, 3e38, 3000), *np.arange(500) * np.pi / 2]
)
SWEEP = np.concatenate([SPECIAL, SIZES, -SIZES, np.float32([16367173 * 2.0**72, 8388607.5])])


@pytest.fixture(params=["cpu", "opencl", "cuda", "emulated", "reference"])
def run(request):
    if (device := request.param) == "emulated":
        request.getfixturevalue("card")
        device = "cuda"
    elif device in ("opencl", "cuda"):
        request.getfixturevalue(device)
    return lambda name, *src, dtype=None: ufunc.op(src, ufunc.Param(name, dtype=dtype), device)


def quotient(a, b):
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1) if b else 0


ON_PYTHON_INTEGERS = {
    "add": operator.add, "subtract": operator.sub, "multiply": operator.mul, "divide": quotient,
    "mod": lambda a, b: b and a % b, "fmod": lambda a, b: b and a - b * quotient(a, b),
    "maximum": max, "minimum": min, "and": operator.and_, "or": operator.or_, "xor": operator.xor,
    "equal": operator.eq, "less": operator.lt, "less_equal": operator.le,
}  # fmt: skip


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integers_are_exact_and_wrap_around(run, dtype):
    low, high = dtype.limits.min, dtype.limits.max
    wide = (2**24 + 1, 2**53 + 1, -(2**53) - 1, low + 1, high - 1)
    values = [n for n in (low, high, -7, -2, -1, 0, 1, 2, 7, *wide) if low <= n <= high]
    x = np.array(values, dtype)
    for name, exact in ON_PYTHON_INTEGERS.items():
        wanted = [[(exact(a, b) - low) % (high - low + 1) + low for b in values] for a in values]
        assert run(name, x[:, None], x).tolist() == wanted, name
    for name in "abs", "negative", "sign":
        np.testing.assert_array_equal(run(name, x), getattr(np, name)(x), strict=True)


def test_integer_powers(run):
    powers = run("power", np.int64([[3], [-1], [1], [0]]), np.int64([0, 1, 39, -3]))
    assert powers.tolist() == [[1, 3, 3**39, 0], [1, -1, -1, -1], [1] * 4, [1, 0, 0, 0]]
    assert run("power", np.int64([-1, -1]), np.int64([64, 65])).tolist() == [1, -1]


def test_casts_between_all_dtypes(run):
    x = np.int64([0, 1, -1, 127, 256, -129, 40_000, 2**24 + 1, 2**40 + 3, -(2**63)])
    for source, result in itertools.product([*INTEGERS, "bool"], [*INTEGERS, "bool", "float32"]):
        given = x.astype(source)
        np.testing.assert_array_equal(
            run("cast", given, dtype=result), given.astype(result), strict=True
        )


def test_a_cast_of_floats_truncates(run):
    x = np.float32([2.9, -2.9, -0.5, 300.5, 3e9, np.nan, -np.inf])
    assert run("cast", x, dtype="int32").tolist() == [2, -2, 0, 300, *[-(2**31)] * 3]
    assert run("cast", x, dtype="int64").tolist() == [2, -2, 0, 300, 3e9, *[-(2**63)] * 2]
    assert run("cast", x, dtype="uint8").tolist() == [2, 254, 0, 44, 0, 0, 0]
    assert run("cast", x, dtype="bool").all()
    assert run("cast", np.float32([1.5 * 2**63]), dtype="uint64").tolist() == [3 * 2**62]


@np.errstate(all="ignore")
def test_functions_of_one_float(run):
    for name in "floor", "ceil", "round", "sign", "isnan", "isinf":
        np.testing.assert_array_equal(run(name, SWEEP), getattr(np, name)(SWEEP), name, strict=True)
    for name in "sin", "cos", "tan", "asin", "acos", "atan":
        exact = getattr(np, name.replace("a", "arc", name[0] == "a"))(SWEEP.astype(float))
        np.testing.assert_allclose(run(name, SWEEP), exact, 1e-6, 1e-37, err_msg=name)


@np.errstate(all="ignore")
def test_functions_of_two_floats(run):
    x, y = SWEEP[:, None], np.concatenate([SPECIAL, np.float32([0.1, -1e-20, 41.3])])
    for name in "fmod", "mod", "less", "less_equal", "equal":
        np.testing.assert_array_equal(run(name, x, y), getattr(np, name)(x, y), name, strict=True)
    exact = np.power(x.astype(float), y.astype(float)).astype("f")
    np.testing.assert_allclose(run("power", x, y), exact, 1e-6, 1e-37)


def test_the_side_not_taken_does_not_leak(run):
    yes, no = np.float32([1, np.nan, -0.0, np.inf]), np.float16([np.nan, 2, -np.inf, 4])
    result = run("where", np.array([True, False, True, False]), yes, no)
    assert result.tobytes() == np.float32([1, 2, -0.0, 4]).tobytes()


def test_integers_are_rearranged_in_their_own_dtype(any_device):
    x = np.int64([[2**62 + 1, -3]])
    padded = pad.op(x, pad.Param([(0, 0), (1, 0)], value=2**63 - 1), any_device)
    assert padded.tolist() == [[2**63 - 1, 2**62 + 1, -3]]
    assert tile.op(x, tile.Param((2, 2)), any_device).tolist() == np.tile(x, (2, 2)).tolist()
    joined = concat.op((x < 0, x > 0), concat.Param(0), any_device)
    np.testing.assert_array_equal(joined, [[False, True], [True, False]], strict=True)


@pytest.mark.parametrize(
    ("name", "dtypes", "result", "message"),
    [
        ("add", ["int32", "int64"], None, "cannot mix int32 and int64"),
        ("add", ["int32"], None, "takes 2 arrays, not 1"),
        ("floor", ["int32"], None, "'floor' cannot take int32"),
        ("where", ["int8"] * 3, None, "must have dtype bool"),
        ("less", ["float32"] * 2, "int8", "gives bool, not int8"),
        ("abs", ["complex64"], None, "not complex64"),
    ],
)
def test_bad_operands_are_refused(name, dtypes, result, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ufunc.op([np.ones(2, dtype) for dtype in dtypes], ufunc.Param(name, dtype=result))


@pytest.mark.parametrize("value", [0.5, 256, -1, np.nan])
def test_a_border_that_the_dtype_cannot_hold_is_refused(value):
    with pytest.raises(ValueError, match="uint8 can hold"):
        pad.op(np.uint8([1]), pad.Param([(1, 1)], value=value))
