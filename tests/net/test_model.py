"""Calls of a model: its arrays, its memory, its hints and its errors."""

import concurrent.futures
import gc
import re
import tracemalloc
import weakref

import numpy as np
import pytest

import opkernels
from opkernels import conv2d, net
from opkernels._kernels.conv.layout import Layout
from opkernels.net.model import MAX_SPECIALISATIONS
from tests.net.onnx_text import parsed


@pytest.fixture
def x(rng):
    return rng.standard_normal((2, 3, 20, 24), np.float32)


@pytest.fixture
def wanted(small, x):
    return net.compile(small, "reference")(x)


def test_results_live_where_the_input_does(small, x, wanted, device, error):
    model = net.compile(small, device)
    for home in dict.fromkeys(["cpu", device]):
        src = opkernels.to_device(x, home)
        y = model(src)
        assert (type(y), y.dtype) == (type(src), np.float32)
        assert error(y, wanted) < 1e-5
    assert error(net.compile(small)(opkernels.to_device(x, device)), wanted) < 1e-5


def test_pytorch_tensors(small, x, wanted, device, error):
    torch = pytest.importorskip("torch")
    for home in ["cpu"] + ["cuda"] * (device == "cuda"):
        y = net.compile(small, device)(
            torch.tensor(x, device=home).to(memory_format=torch.channels_last)
        )
        assert y.device.type == home
        assert error(y, wanted) < 1e-5


def test_the_result_has_the_inputs_dtype(small, x, wanted, error):
    for inside, given in ("float16", "float32"), ("float16", "float16"), ("float32", "float16"):
        y = net.compile(small, dtype=inside)(x.astype(given))
        assert y.dtype == given
        assert error(y, wanted) < 1e-2


def test_any_strides_give_the_same_bits(small, x, device):
    model, wide = net.compile(small, device), opkernels.to_device(np.repeat(x, 2, 3), device)
    shifted = opkernels.to_device(np.append(x.flat[0], x), device)[1:].reshape(x.shape)
    for src in wide[..., ::2], shifted, np.asfortranarray(x):
        assert np.array_equal(opkernels.to_host(model(src)), model(x))


def test_a_result_outlives_later_calls_and_shapes(small, x, device, error):
    model = net.compile(small, device)
    first = model(opkernels.to_device(x, device))
    copy, reference = opkernels.to_host(first).copy(), net.compile(small, "reference")
    for other in x[:1], np.tile(x, (3, 1, 2, 1)), x[..., :7, :5], -x:
        assert (
            error(model(opkernels.to_device(np.ascontiguousarray(other), device)), reference(other))
            < 1e-5
        )
    assert np.array_equal(opkernels.to_host(first), copy)
    assert np.array_equal(model(x), copy)
    assert model(x[:0]).shape == (0, 10)


def test_threads_may_share_a_model(small, x, device):
    model, inputs = net.compile(small, device), [x * i for i in range(8)] + [x[:1]]
    wanted = list(map(model, inputs))
    there = [opkernels.to_device(array, device) for array in inputs]
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        results = map(opkernels.to_host, pool.map(model, (inputs + there) * 10))
        assert all(map(np.array_equal, results, wanted * 20))


def test_bits_do_not_depend_on_the_threads(small, x, threads):
    results = [(threads(n), net.compile(small)(np.tile(x, (1, 1, 4, 4))))[1] for n in (1, 3)]
    assert np.array_equal(*results)


def test_a_nan_reaches_the_result(small, x, device):
    x[1, 0, 5, 5] = np.nan
    assert np.isnan(net.compile(small, device)(x)).tolist() == [[False] * 10, [True] * 10]


def test_a_pass_allocates_only_its_result(small, x):
    model, large = net.compile(small), np.tile(x, (1, 1, 8, 8))
    model(large)
    tracemalloc.start()
    model(large)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8192 < large.nbytes / 50


def test_a_new_shape_packs_nothing_again(small, x, monkeypatch):
    model, packed, pack = net.compile(small, method="gemm"), [], Layout.pack
    monkeypatch.setattr(Layout, "pack", lambda *given: packed.append(1) or pack(*given))
    model(x)
    assert (count := len(packed)) >= 4
    model(np.tile(x, (2, 1, 2, 3)))
    assert len(packed) == count


def kernels(model):
    return {row.layer: row.kernel for row in model.profile().rows if row.operator == "conv2d"}


def test_method_is_a_hint(small, x, wanted, error):
    model = net.compile(small, method="winograd")
    assert {layer: name[:4] for layer, name in kernels(model).items()} == {
        "stem": "wino", "inner": "wino", "left": "gemm", "logits": "gemm",
    }  # fmt: skip
    assert error(model(x), wanted) < 1e-5
    chosen = kernels(net.compile(small, method={"stem": "fft", "inner": "gemm"}))
    assert (chosen["stem"][:3], chosen["inner"][:4]) == ("fft", "gemm")


def test_memory_limit_steers_or_says_what_is_needed(small, x, wanted, error):
    free = net.compile(small, method="fft").memory()
    with pytest.raises(opkernels.UnsupportedError, match="memory_limit is 1000 bytes") as caught:
        net.compile(small, method="fft", memory_limit=1000)
    needed = int(re.search(r"needs (\d+)", str(caught.value))[1])
    assert needed < free.total
    model = net.compile(small, method="fft", memory_limit=needed)
    assert model.memory().total == needed
    assert error(model(x[:1]), wanted[:1]) < 1e-5
    with pytest.raises(opkernels.UnsupportedError, match=f"needs {needed}"):
        net.compile(small, memory_limit=needed - 1)
    with pytest.raises(opkernels.UnsupportedError, match=r"\(8, 3, 20, 24\) needs"):
        model(np.tile(x, (4, 1, 1, 1)))


def test_tuning_is_followed_and_saved(tmp_path):
    builder = net.Builder()
    model = net.compile(builder.graph(builder.input("x", (None, 16, 8, 8)).conv("only", 16).relu()))
    try:
        winners = model.tune(file=tmp_path / "tuning.json")
        assert winners == kernels(model)
        assert conv2d.use_tuning(tmp_path / "tuning.json") == 1
    finally:
        conv2d.use_tuning(None)


def test_the_profile(small, device):
    profile = net.compile(small, device).profile((4, 3, 20, 24))
    stem = next(row for row in profile.rows if row.operator == "conv2d")
    assert (stem.layer, stem.shape, stem.operations) == (
        "stem",
        (4, 20, 24, 16),
        2 * 4 * 480 * 16 * 27,
    )
    assert all(row.seconds > 0 for row in profile.rows)
    assert re.search(rf"stem +conv2d +{stem.kernel} +4x20x24x16 .* GFLOP/s", str(profile))


def test_the_profile_names_a_convolutions_rank():
    weight, signature = np.ones((2, 2, 3, 3, 3), np.float32), "(float[1,2,4,4,4] x) => (float[] y)"
    graph = net.load(parsed(19, signature, "y = Conv (x, w)", w=weight))
    assert "conv3d" in {row.operator for row in net.compile(graph).profile().rows}


def test_several_inputs_and_outputs(device, rng):
    builder = net.Builder()
    a, b = builder.input("a", (None, 3)), builder.input("b", (None, 3))
    model = net.compile(builder.graph(a.add(b, "sum"), a.multiply(b, "product"), a), device)
    u, v = rng.standard_normal((2, 5, 3), np.float32)
    for results in model(u, v), model({"b": opkernels.to_device(v, device), "a": u}):
        assert list(results) == ["sum", "product", "a"]
        assert all(map(np.array_equal, results.values(), (u + v, u * v, u)))
        assert not np.shares_memory(results["a"], u)


def test_a_cuda_pass_is_one_graph_between_its_edges(small, x, wanted, cuda, error, monkeypatch):
    import cupy

    from opkernels._backends.cuda import device
    from opkernels.net.execution import schedule

    model, src, counted = net.compile(small, cuda), cupy.asarray(x), []
    for owner, name in (device, "_captured"), (schedule.BoundSchedule, "call"):
        real = getattr(owner, name)
        monkeypatch.setattr(
            owner, name, lambda *a, real=real, name=name: counted.append(name) or real(*a)
        )
    model(src)
    assert counted.count("_captured") == 1
    counted.clear()
    assert error(model(src), wanted) < 1e-5
    assert counted == ["call"] * 2
    with cupy.cuda.Stream(non_blocking=True) as stream:  # and it can join the caller's own graph
        model(src)
        stream.begin_capture()
        y = model(src)
        stream.end_capture().launch()
        assert error(y, wanted) < 1e-5


def test_a_stream_chosen_with_use_stays_current(small, x, wanted, cuda, error):
    import cupy

    model, stream = net.compile(small, cuda), cupy.cuda.Stream(non_blocking=True)
    with cupy.cuda.get_current_stream():  # which comes back at the end
        stream.use()
        assert error(model(cupy.asarray(x)), wanted) < 1e-5
        model.profile(x)
        assert cupy.cuda.get_current_stream() is stream


@pytest.mark.parametrize(
    ("settings", "kind", "message"),
    [
        ({"outputs": "logit"}, ValueError, "no layer or tensor 'logit'; the nearest are logits"),
        ({"outputs": []}, TypeError, "outputs must be a name"),
        ({"method": "fast"}, ValueError, "method must be one of"),
        ({"method": {"a": "gemm"}}, ValueError, "'a', which is no convolution"),
        ({"dtype": "float64"}, ValueError, "dtype must be one of 'float32', 'float16'"),
        ({"memory_limit": "1GB"}, TypeError, "memory_limit must be an integer"),
        ({"device": "gpu"}, ValueError, "device must be"),
    ],
)
def test_bad_settings(small, settings, kind, message):
    with pytest.raises(kind, match=message):
        net.compile(small, **settings)


@pytest.mark.parametrize(
    ("inputs", "kind", "message"),
    [
        ([np.zeros((3, 8, 8), np.float32)], ValueError, r"x must have shape \(None, 3, 20, 24\)"),
        ([np.zeros((1, 4, 8, 8), np.float32)], ValueError, "Conv stem cannot take.*3 channels"),
        (
            [np.zeros((1, 3, 8, 8))],
            TypeError,
            "x must have dtype float32 or float16 or bfloat16, not float64",
        ),
        ([np.zeros((1, 3, 8, 8), np.uint8)], TypeError, "not uint8"),
        ([[1.0]], TypeError, "x must be a NumPy"),
        ([], TypeError, r"takes 1 inputs \(x\), not 0"),
        ([{"y": 0}], ValueError, "must include x"),
    ],
)
def test_bad_inputs(small, inputs, kind, message):
    with pytest.raises(kind, match=message):
        net.compile(small)(*inputs)


def test_the_builder_truncates_fractions_as_the_first_release_did():
    x, half = net.Builder().input("x", (1, 3, 8, 8)), 3 / 2
    assert x.pad([(0, 0), (0, 0), (half, half), (half, half)]).shape == (1, 3, 10, 10)
    assert (x.slice(0, half).shape[1], x.slice(half, 3).shape[1]) == (1, 2)


def test_the_builder_refuses_a_mistake_at_its_line():
    builder = net.Builder()
    x = builder.input("x", (None, 3, 8, 8))
    y = x.conv("c", 4, 3)
    with pytest.raises(ValueError, match="'c' is taken"):
        y.conv("c", 4)
    with pytest.raises(ValueError, match=r"cannot take \(1, 4, 6, 6\), \(1, 3, 8, 8\)"):
        y + x
    with pytest.raises(ValueError, match=r"6×6 with its padding.* 9×9"):
        y.conv("d", 4, 9)
    with pytest.raises(TypeError, match="of the same builder"):
        net.Builder().graph(y)
    with pytest.raises(TypeError, match="high must hold real numbers, not be None"):
        y.clip(0, None)
    with pytest.raises(TypeError, match="a constant must hold real numbers, not be None"):
        y + None
    with pytest.raises(ValueError, match="channels must be a multiple of groups=2, not 3"):
        y.conv_transpose("d", 3, 2, groups=2, bias=False)
    assert builder.graph(y.conv("d", 4, 3)).parameters == 4 * 28 + 4 * 37


def test_the_plans_for_earlier_weights_are_freed(any_device, rng):
    graph = net.load(parsed(19, "(float[1,2,3,3] x, float[2,2,3,3] w) => (y)", "y = Conv(x, w)"))
    model, x, plans = net.compile(graph, any_device), np.ones((1, 2, 3, 3), np.float32), []
    for w in rng.random((3 * MAX_SPECIALISATIONS, 2, 2, 3, 3), np.float32):
        np.testing.assert_allclose(model(x, w).ravel(), w.sum((1, 2, 3)), rtol=1e-5)
        plans.append(weakref.ref(model._schedule({"x": x, "w": w})))
    gc.collect()
    assert sum(plan() is not None for plan in plans) == MAX_SPECIALISATIONS


def test_with_floats_reaches_into_a_branch():
    body = """a = DequantizeLinear(x, scale) y = If<
        then_branch = yes () => (p) { b = DequantizeLinear(x, scale) p = Add(a, b) },
        else_branch = no () => (q) { q = Neg(a) }>(c)"""
    graph = net.load(parsed(19, "(uint8[2] x, bool c) => (y)", body, scale=np.float32(0.5)))
    model = net.compile(graph.with_floats(), "reference")
    assert model(np.float32([1, 2]), np.array(True)).tolist() == [2, 4]


def test_a_fast_path_outlives_the_plans_that_are_kept(rng):
    builder = net.Builder()
    gains = np.float32(rng.random((3, 1, 1)))
    model = net.compile(builder.graph(builder.input("x", (None, 3, 4, 4)) * gains))
    x = rng.random((1, 3, 4, 4), np.float32)
    model(np.zeros((1, 3, 200, 200), np.float32))
    model(x)
    for width in range(150, 170):
        model(np.zeros((1, 3, 200, width), np.float32))
    gc.collect()
    litter = [np.zeros(size, np.int64) for size in range(1, 40) for _ in range(20)]
    assert np.array_equal(model(x), x * gains)
    assert not any(map(np.any, litter))


def test_repeated_small_calls_are_as_the_first(small, threads, rng):
    """They take a fast path, through the arena."""
    model = net.compile(small, outputs=["logits", "a"])
    xs = rng.standard_normal((3, 1, 3, 20, 24), np.float32)
    wanted = [net.compile(model.graph)(x) for x in xs]
    results = [model(xs[0]), model(xs[1]), model(np.asfortranarray(xs[2]))]
    model(np.zeros((8, 3, 40, 48), np.float32))  # which needs a new arena
    threads(1)
    results += map(model, xs)
    np.testing.assert_equal(results, wanted * 2)
    with pytest.raises(TypeError, match="dtype"):
        model(xs[0].astype(np.int32))
