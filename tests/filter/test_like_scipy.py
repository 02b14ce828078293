"""`opkernels.signal` and `opkernels.ndimage` give SciPy's results, on every device."""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import scipy.ndimage
import scipy.signal

import opkernels
from opkernels import ndimage, signal

WEIGHTS = np.random.default_rng(0).standard_normal((3, 4, 5))
CALLS = [
    ("gaussian_filter", (1.3,), {"mode": ["mirror", "constant", "wrap"], "cval": 7}),
    ("gaussian_filter", ((0, 2, 1),), {"order": (0, 1, 2), "output": float}),
    ("uniform_filter", ((3, 18, 9),), {"origin": (0, -2, 1), "mode": "nearest"}),
    ("sobel", (1,), {}),
    ("correlate", (WEIGHTS,), {"origin": (1, 0, -2)}),
    ("convolve", (WEIGHTS[0],), {"axes": (0, 2), "mode": "constant", "cval": -1.5}),
    ("convolve1d", (WEIGHTS[0, :, 0], 1), {}),
]
# These tests of SciPy's fail, each for a cause that docs/filters.md gives.
EXPECTED_FAILURES = {
    "long doubles": r"longdtype|longdouble|float128|complex256",
    "integers beyond 2**53": r"test_convolve_method_large_input|test_sobel0\d\[.*uint64",
    "float16 is taken, which SciPy refuses": r"test_gaussian_filter_float16",
}


@pytest.mark.sample(opencl={"dtype": ["uint8"]})
@pytest.mark.parametrize("dtype", ["uint8", "int16", "float32", "float64"])
@pytest.mark.parametrize(("name", "args", "settings"), CALLS)
def test_ndimage(any_device, photo, dtype, name, args, settings):
    """Integers are SciPy's own, even in a flat area, where truncation hangs on a last bit."""
    x = photo[:60, :70, 0].reshape(6, 20, 35).astype(dtype)
    x[:, :9] = 200
    there = opkernels.to_device(x, any_device)
    result = getattr(ndimage, name)(there, *args, **settings, device=any_device)
    exact = getattr(scipy.ndimage, name)(x, *args, **settings)
    assert type(result) is type(there)
    assert result.dtype == exact.dtype
    # Only the CPU sums float32 images in float64, as SciPy does.
    single = np.abs(exact).max() * (1.2e-7 if any_device in ("cpu", "reference") else 1e-6)
    tolerance = {"float32": single, "float64": 1e-11}.get(exact.dtype.name, 0)
    np.testing.assert_allclose(opkernels.to_host(result), exact, rtol=0, atol=tolerance)


@pytest.mark.sample(opencl={"mode": ["same"]})
@pytest.mark.parametrize("mode", ["full", "same", "valid"])
@pytest.mark.parametrize("name", signal.__all__)
def test_signal_on_complex_arrays_of_each_device(any_device, rng, name, mode):
    a, b = (rng.standard_normal((*shape, 2)) @ [1, 1j] for shape in [(9, 12), (4, 3)])
    for pair in (a, b), (b, a), (a.real, b), (a, b.real):
        there = [opkernels.to_device(np.ascontiguousarray(x), any_device) for x in pair]
        result = getattr(signal, name)(*there, mode, device=any_device)
        exact = getattr(scipy.signal, name)(*pair, mode)
        assert type(result) is type(there[0])
        assert result.dtype == exact.dtype
        np.testing.assert_allclose(opkernels.to_host(result), exact, atol=1e-12)


@pytest.mark.sample(opencl={"mode": ["same"]})
@pytest.mark.parametrize("mode", ["full", "same", "valid"])
@pytest.mark.parametrize("bad", [np.nan, -np.inf])
def test_a_nan_or_inf_in_the_smaller_array_reaches_only_its_windows(any_device, rng, bad, mode):
    small, large = rng.standard_normal((4, 3)), rng.standard_normal((9, 12))
    small[0, 0], small[3, 0], large[4, 0] = bad, bad, np.inf
    rows = small[0], large[0]
    columns = small[:, 0].copy(), large[:, 0].copy()
    for name, pair in [
        ("convolve2d", (small, large[:4])), ("correlate", rows), ("convolve", rows[::-1]),
        ("convolve", columns), ("correlate", columns[::-1]),
    ]:  # fmt: skip
        there = [opkernels.to_device(x, any_device) for x in pair]
        result = getattr(signal, name)(*there, mode, device=any_device)
        exact = getattr(scipy.signal, name)(*pair, mode)
        assert type(result) is type(there[0])
        np.testing.assert_allclose(opkernels.to_host(result), exact, atol=1e-12)


def test_many_channels_after_the_filtered_axes(any_device, rng):
    x = rng.standard_normal((3, 16, 5, 20))
    result = ndimage.gaussian_filter(x, 0.5, axes=(0, 1, 2), device=any_device)
    np.testing.assert_allclose(result, scipy.ndimage.gaussian_filter(x, 0.5, axes=(0, 1, 2)), 1e-9)
    result = ndimage.gaussian_filter(x, 0.5, axes=(1, 2), device=any_device)
    np.testing.assert_allclose(result, scipy.ndimage.gaussian_filter(x, 0.5, axes=(1, 2)), 1e-9)


def test_float32_passes_keep_scipys_order(rng):
    x = np.float32(30000 + 10 * rng.standard_normal((8, 32, 32)))
    assert np.array_equal(ndimage.sobel(x, 2), scipy.ndimage.sobel(x, 2))


def test_a_mirror_on_a_length_of_one(any_device):
    result = ndimage.correlate1d([[2, 5]], [1, 1, 1], 0, mode="mirror", device=any_device)
    assert result.tolist() == [[6, 15]]


def test_the_output_may_be_the_input_or_a_view(any_device, rng):
    x = rng.standard_normal((20, 30))
    exact, there = scipy.ndimage.gaussian_filter(x, 2), opkernels.to_device(x.copy(), any_device)
    assert ndimage.gaussian_filter(there, 2, output=there) is there
    np.testing.assert_allclose(opkernels.to_host(there), exact, atol=1e-14)
    wide = np.zeros((30, 40))
    ndimage.gaussian_filter(x, 2, output=wide[:, ::2].T, device=any_device)
    np.testing.assert_allclose(wide[:, ::2].T, exact, atol=1e-14)
    assert not wide[:, 1::2].any()


def test_any_rank_is_separable_and_a_dense_filter_spans_three_axes(rng):
    x = rng.standard_normal((4, 5, 3, 6, 7))
    np.testing.assert_allclose(ndimage.sobel(x, 2), scipy.ndimage.sobel(x, 2), atol=1e-12)
    with pytest.raises(opkernels.UnsupportedError, match=r"three axes at most.* 6, 7\)$"):
        ndimage.correlate(x, np.ones((2, 2, 2, 2, 1)))
    with pytest.raises(opkernels.UnsupportedError, match=r"three axes at most.* move the axes"):
        ndimage.correlate(x, np.ones((2, 1, 2, 2, 1)))


def test_tensors_come_back_as_tensors(peer):
    torch = peer("torch")
    for dtype in torch.float32, torch.bfloat16, torch.int64:
        result = ndimage.correlate1d(torch.tensor([1, 2, 3], dtype=dtype), [1, 1, 1])
        assert (result.dtype, result.tolist()) == (dtype, [4, 6, 8])


def test_integers_are_exact_or_refused(any_device):
    x = np.array([2**50 + 1, 3, 2**50])
    assert signal.convolve(x, [1, 2], device=any_device).tolist() == np.convolve(x, [1, 2]).tolist()
    for call in signal.convolve, ndimage.convolve:
        with pytest.raises(opkernels.UnsupportedError, match=r"only up to 2\*\*53"):
            call(x, [9, 9, 9], device=any_device)


@pytest.mark.parametrize(
    ("x", "weights"),
    [
        ([True, False], [2**60 + 1]),
        ([1, 0], [2**53 + 1]),
        ([2**53 + 1, 0], [1]),
        ([1, 1], [2**53, 1]),
    ],
)
def test_sums_that_float64_would_round_are_refused(x, weights):
    with pytest.raises(opkernels.UnsupportedError, match=r"only up to 2\*\*53"):
        signal.convolve(x, weights)


def test_a_complex_fill_around_a_real_image(any_device, rng):
    a, b = rng.standard_normal((5, 6)), rng.standard_normal((2, 3, 2)) @ [1, 1j]
    there = opkernels.to_device(a, any_device)
    result = signal.convolve2d(there, b, fillvalue=2 + 3j, device=any_device)
    exact = scipy.signal.convolve2d(a, b, fillvalue=2 + 3j)
    np.testing.assert_allclose(opkernels.to_host(result), exact, atol=1e-12)


@pytest.mark.parametrize("fill", [-1, 256, np.inf, 1j])
def test_a_fill_must_fit_the_result(fill):
    x = np.ones((2, 2), np.uint8)
    with pytest.raises(ValueError, match="could not cast"):
        signal.convolve2d(x, x, fillvalue=fill)


def test_arrays_with_no_axes_or_no_elements():
    assert ndimage.correlate(np.array(3.0), np.array(2.0)) == 6
    result = ndimage.sobel(np.zeros((0, 6), complex))
    assert (result.shape, result.dtype) == ((0, 6), complex)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("weight", [1e308, np.inf])
def test_huge_weights_give_no_warning(weight):
    assert ndimage.correlate1d([1.0, 1.0], [weight, 1, 0]).tolist() == [weight, weight]


@pytest.mark.parametrize(
    ("x", "error", "message"),
    [
        (np.ma.ones(3), TypeError, "masked array"),
        (np.ones(3, object), TypeError, "must hold booleans, integers.* not object"),
        (np.array(["1"]), TypeError, "must hold booleans, integers"),
    ],
)
def test_bad_arrays(x, error, message):
    for call in ndimage.convolve, signal.convolve:
        with pytest.raises(error, match=message):
            call(x, [1])


@pytest.mark.long
def test_scipys_own_tests_pass():
    folder = Path(scipy.__file__).parent
    files = folder / "ndimage/tests/test_filters.py", folder / "signal/tests/test_signaltools.py"
    paths = os.pathsep.join(
        [str(Path(__file__).parent), str(Path(opkernels.__file__).parents[1]), *sys.path]
    )
    command = [sys.executable, "-m", "pytest", "-q", "-rf", "--tb=no", "-p", "in_scipys_place"]
    command += [
        "-p",
        "no:cacheprovider",
        "-c",
        os.devnull,
        "--rootdir",
        folder,
        "-m",
        "not slow",
        *files,
    ]
    # Two tests try every pair of dtypes, each of which is a build.
    some = "" if os.environ.get("OPKERNELS_TEST_ALL") else " and not (correlate13 or uniform06)"
    command += ["-k", f"(convolve or correlate or gauss or uniform or sobel){some}"]
    report = subprocess.run(
        command, env=os.environ | {"PYTHONPATH": paths}, capture_output=True, text=True, check=False
    ).stdout
    failures = re.findall(r"^FAILED (\S+)", report, re.MULTILINE)
    assert not [
        name for name in failures if not re.search("|".join(EXPECTED_FAILURES.values()), name)
    ]
    assert int(re.search(r"(\d+) passed", report)[1]) > (1800 if some else 2000), report[-3000:]
