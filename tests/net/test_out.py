"""A model writes its results into the arrays of `out`."""

import tracemalloc

import numpy as np
import pytest

from opkernels import net, to_device, to_host


@pytest.fixture(scope="module")
def pair():
    builder = net.Builder()
    a, b = builder.input("a", (None, 4)), builder.input("b", (None, 4))
    return builder.graph(a.add(b, "sum"), a.multiply(b, "product"))


@pytest.fixture
def u(rng):
    return rng.standard_normal((5, 4), np.float32)


@pytest.fixture
def squares():
    builder = net.Builder()
    x = builder.input("x", (None, 4))
    return builder.graph(x.multiply(x, "y"))


def test_any_array_on_any_device(squares, u, any_device):
    model = net.compile(squares, any_device)
    for home in dict.fromkeys(["cpu", any_device]):
        x, wide = to_device(u, home), to_device(np.zeros((5, 8), np.float32), home)
        shifted = to_device(np.zeros(21, np.float32), home)[1:].reshape(5, 4)
        for out in [*(to_device(0 * u, home) for _ in range(3)), wide[:, ::2], shifted]:
            assert model(x, out=out) is out
            assert np.array_equal(to_host(out), u * u)
        assert not to_host(wide)[:, 1::2].any()
        assert model(x, out={"y": (out := to_device(0 * u, home))}) is out
    assert model(u[:0], out=(empty := np.zeros((0, 4), np.float32))) is empty


def test_a_model_on_the_cpu_writes_to_a_device(squares, u, device):
    out = to_device(0 * u, device)
    assert net.compile(squares)(to_device(u, device), out=out) is out
    assert np.array_equal(to_host(out), u * u)


def test_some_of_several_outputs(pair, u, device):
    x, y, out = (to_device(array, device) for array in (u, 2 * u, 0 * u))
    results = net.compile(pair, device)(x, y, out={"product": out, "sum": None})
    assert list(results) == ["sum", "product"]
    assert results["product"] is out
    np.testing.assert_equal(list(map(to_host, results.values())), [u + 2 * u, u * 2 * u])


def test_pytorch_tensors(pair, u, device):
    torch = pytest.importorskip("torch")
    model = net.compile(pair, device)
    for home in ["cpu"] + ["cuda"] * (device == "cuda"):
        x = torch.tensor(u, device=home)
        for out in torch.zeros_like(x), torch.zeros(4, 5, device=home).T:
            results = model(x, x, out={"sum": out})
            assert results["sum"] is out
            assert out._version == 1
            assert torch.equal(out, x + x)
            assert torch.equal(results["product"], x * x)
    with pytest.raises(ValueError, match="requires gradients"):
        model(x, x, out={"sum": torch.zeros_like(x, requires_grad=True)})


def test_an_array_of_another_queue_or_context(squares, u, opencl):
    import pyopencl as cl
    import pyopencl.array

    model, x = net.compile(squares, opencl), to_device(u, opencl)
    out = cl.array.to_device(cl.CommandQueue(x.context), 0 * u)
    assert np.array_equal(model(x, out=out).get(), u * u)
    foreign = cl.array.to_device(cl.CommandQueue(cl.Context([x.queue.device])), u)
    with pytest.raises(ValueError, match="same OpenCL context"):
        model(x, out=foreign)
    with pytest.raises(ValueError, match=r"must be on opencl:., where the first input is"):
        model(x, out=0 * u)


def test_a_pass_allocates_nothing(squares):
    model, (x, out) = net.compile(squares), np.ones((2, 1 << 16, 4), np.float32)
    model(x, out=out)
    tracemalloc.start()
    model(x, out=out)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < out.nbytes / 10


@pytest.mark.parametrize(
    ("make", "kind", "message"),
    [
        (lambda x: np.zeros((1, 4), np.float32), ValueError, r"out must have shape \(5, 4\)"),
        (lambda x: np.zeros((5, 4)), TypeError, "out must have dtype float32, not float64"),
        (lambda x: np.broadcast_to(x.copy(), x.shape), ValueError, "read-only"),
        (lambda x: np.ndarray((5, 4), "f", x.copy(), 0, (4, 4)), ValueError, "overlap itself"),
        (lambda x: x, ValueError, "out must not share memory with an input"),
        (lambda x: x[::-1], ValueError, "out must not share memory with an input"),
        (lambda x: x.tolist(), TypeError, "out must be a NumPy"),
        (lambda x: {"z": x}, ValueError, "out names 'z', which is no output"),
    ],
)
def test_bad_arrays(squares, u, make, kind, message):
    model = net.compile(squares)
    for _ in range(3):  # The last time, there is a fast path.
        with pytest.raises(kind, match=message):
            model(u, out=make(u))
        model(u)


def test_bad_dicts(pair, u):
    model, out = net.compile(pair), 0 * u
    with pytest.raises(TypeError, match="out must be a dict, since the outputs are sum, product"):
        model(u, u, out=out)
    with pytest.raises(ValueError, match=r"out\['product'\] must not share memory with out\['sum"):
        model(u, u, out={"sum": out, "product": out})
    with pytest.raises(ValueError, match=r"out\['sum'\] must not share memory with an input"):
        model(u, out, out={"sum": out})


def test_repeated_calls_on_large_arrays_use_each_call_s_own(rng):
    """From the third call on, the fast path binds to the addresses, and remembers them."""
    builder = net.Builder()
    x = builder.input("x", (1, 3, 160, 160))
    graph = builder.graph(x.transpose((0, 2, 3, 1)), x.conv("stem", 8, 3).relu())
    model, pictures = net.compile(graph), rng.random((3, 1, 3, 160, 160), np.float32)
    inputs = [*pictures, *pictures, pictures[0][..., ::-1]]
    for picture, results in zip(inputs, list(map(model, inputs)), strict=True):
        np.testing.assert_equal(results, net.compile(graph)(picture))
