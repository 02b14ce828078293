"""PyTorch's tensors and other DLPack arrays go in and come out with no copy."""

import ctypes
import importlib.util
import tracemalloc
import warnings

import numpy as np
import pytest

import opkernels
from opkernels import conv2d, functional, net, pool, testing
from opkernels._runtime import discovery, dlpack


class Bare:
    """All that it has is DLPack, and its library has no `from_dlpack`."""

    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **settings):
        return self.array.__dlpack__(**settings)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


@pytest.fixture
def param(rng):
    return conv2d.Param(rng.standard_normal((16, 16, 3, 3)), padding=1, activation="relu")


@pytest.fixture
def x(rng):
    return rng.standard_normal((2, 16, 40, 50), np.float32)


@pytest.fixture
def model():
    builder = net.Builder("pooling")
    return builder.graph(builder.input("x", (None, 16, 40, 50)).max_pool(2, 2))


@pytest.fixture
def no_copies(monkeypatch):
    """Forbids them on a device."""

    def forbid(device):
        for method in "copy", "dense_copy", "write":
            monkeypatch.setattr(type(discovery.find(device)), method, None)

    return forbid


@pytest.mark.parametrize("device", ["cpu", "cuda"], indirect=True)
@pytest.mark.parametrize("memory", ["contiguous_format", "channels_last"])
def test_tensors_are_not_copied(device, memory, x, param, model, no_copies):
    torch = pytest.importorskip("torch")
    memory, pooled = getattr(torch, memory), pool.op(x, pool.Param("max", 2, stride=2))
    tensor = torch.tensor(x, device=device).contiguous(memory_format=memory)
    compiled, out = net.compile(model, device), torch.empty_like(tensor)
    no_copies(device)
    y = conv2d.op(tensor, param, residual=tensor)
    assert y.is_contiguous(memory_format=memory)
    testing.assert_conv_close(y, x, param, x)
    assert conv2d.op(tensor, param, out=out, residual=tensor) is out
    assert torch.equal(out, y)
    assert np.array_equal(pool.op(tensor, pool.Param("max", 2, stride=2)).cpu(), pooled)
    assert np.array_equal(compiled(tensor).cpu(), pooled)


def test_a_channels_last_tensor_is_refused_in_its_own_terms(x, param):
    torch = pytest.importorskip("torch")
    tensor = torch.tensor(x).contiguous(memory_format=torch.channels_last)
    with pytest.raises(ValueError, match=r"shape \(2, 8, 40, 50\) in layout NCHW"):
        conv2d.op(tensor[:, :8].contiguous(memory_format=torch.channels_last), param)
    with pytest.raises(ValueError, match=r"out must have shape \(2, 16, 40, 50\), not \(1, 16"):
        conv2d.op(tensor, param, out=tensor[:1].clone())
    with pytest.raises(ValueError, match="share memory"):
        conv2d.op(tensor, param, out=tensor)
    with pytest.raises(ValueError, match="residual requires gradients"):
        conv2d.op(tensor, param, residual=tensor.clone().requires_grad_())
    testing.assert_conv_close(conv2d.op(tensor, param, out=np.empty_like(x)), x, param)


def test_pytorch_learns_of_a_write_and_is_refused_what_would_go_wrong(x, param):
    torch = pytest.importorskip("torch")
    tensor = torch.tensor(x).contiguous(memory_format=torch.channels_last)
    for src in x, tensor:
        out = torch.ones(x.shape)
        loss = (torch.ones(1, requires_grad=True) * out).sum()
        conv2d.op(src, param, out=(out,))
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()
    with pytest.raises(TypeError, match="resolve_neg"):
        conv2d.op(torch.complex(tensor, tensor).conj().imag, param)
    with pytest.raises(TypeError, match="memory of its own"):
        torch.vmap(lambda a: conv2d.op(a, param))(tensor[None])
    with warnings.catch_warnings(action="ignore"), pytest.raises(ValueError, match="cannot record"):
        torch.jit.trace(lambda a: conv2d.op(a, param), tensor)


def test_an_array_api_library_gets_its_own_kind_back(x, param, model):
    xp = pytest.importorskip("array_api_strict")
    given = xp.asarray(x)
    for call in (
        lambda a: conv2d.op(a, param, residual=a),
        lambda a: functional.conv2d(a, param.weight),
        lambda a: functional.convolve2d(a[0, 0, ...], a[0, 1, :3, :3]),
        net.compile(model),
    ):
        y = call(given)
        assert type(y) is type(given)
        assert np.array_equal(np.from_dlpack(y), call(x))
    tracemalloc.start()
    conv2d.op(given, param)
    _, most = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert x.nbytes <= most < 1.2 * x.nbytes


@pytest.mark.parametrize("device", ["cpu", "cuda"], indirect=True)
def test_an_array_with_nothing_but_dlpack(device, x, param, no_copies):
    there, out = opkernels.to_device((x, np.empty_like(x)), device)
    weight = opkernels.to_device(param.weight, device)
    layer = conv2d.Param(Bare(weight), padding=1, activation="relu")
    no_copies(device)
    y = conv2d.op(Bare(there), layer)
    assert type(y) is type(there)
    testing.assert_conv_close(y, x, param)
    conv2d.op(there, layer, out=Bare(out))
    assert np.array_equal(opkernels.to_host(Bare(out)), opkernels.to_host(y))


class ReadOnly(Bare):
    def __dlpack__(self, **settings):
        capsule = super().__dlpack__(**settings)
        if "versioned" in repr(capsule):
            ctypes.c_uint64.from_address(dlpack._pointer(capsule, dlpack._VERSIONED) + 24).value = 1
        return capsule


@pytest.mark.parametrize("device", ["cpu", "cuda"], indirect=True)
def test_a_read_only_dlpack_out_is_refused(device, x, param):
    there, out = opkernels.to_device((x, np.zeros_like(x)), device)
    with pytest.raises(ValueError, match="out must be writable"):
        conv2d.op(there, param, out=ReadOnly(out))
    assert not opkernels.to_host(out).any()


def test_the_read_only_flag_is_read_as_numpy_writes_it(x):
    class OnAnyStream(Bare):
        def __dlpack__(self, stream, **settings):
            return super().__dlpack__(**settings)

    class Unversioned(Bare):
        def __dlpack__(self, **settings):
            return super().__dlpack__()

    assert dlpack.is_writable(OnAnyStream(x))
    assert not dlpack.is_writable(Unversioned(x))
    assert not dlpack.is_writable(OnAnyStream(np.broadcast_to(x, x.shape)))


def test_an_array_that_means_more_than_its_values_is_refused(any_device, x, param, model):
    class Metres(np.ndarray):
        def __array_ufunc__(self, *args, **kwargs):
            return NotImplemented

    for wrap, cause in (np.ma.masked_array, "masked array"), (lambda a: a.view(Metres), "Metres"):
        for call, array in (
            (lambda a: conv2d.op(a, param, any_device), x),
            (lambda a: conv2d.op(x, param, any_device, residual=a), x),
            (lambda a: conv2d.op(x, param, any_device, out=a), x.copy()),
            (conv2d.plan(x.shape, x.dtype, param, any_device), x),
            (conv2d.Param, param.weight),
            (lambda a: functional.conv2d(x, a, device=any_device), param.weight),
            (lambda a: functional.convolve2d(a, [[1]], device=any_device), x[0, 0]),
            (lambda a: functional.convolve2d([[1]], a, device=any_device), x[0, 0]),
            (lambda a: opkernels.to_device(a, any_device), x),
            (net.compile(model, any_device), x),
        ):
            with pytest.raises(TypeError, match=cause):
                call(wrap(array))


def test_a_memory_map_is_an_ordinary_array(tmp_path, x, param):
    np.save(tmp_path / "x.npy", x)
    assert np.array_equal(conv2d.op(np.load(tmp_path / "x.npy", "r"), param), conv2d.op(x, param))


def test_a_device_that_dlpack_cannot_reach_is_named(x, param):
    array = Bare(x)
    array.__dlpack_device__ = lambda: (10, 0)
    with pytest.raises(TypeError, match="must be on the CPU or a CUDA device, not on 10"):
        conv2d.op(array, param)


@pytest.mark.parametrize("device", ["cpu", "cuda"], indirect=True)
def test_jax(device, python):
    """In a process of its own, since JAX starts threads and takes the card's memory."""
    if not importlib.util.find_spec("jax"):
        pytest.skip("needs JAX")
    program = f"""
import jax, numpy as np
from opkernels import conv2d, functional, testing
where = jax.devices({device!r})[0]
rng = np.random.default_rng(0)
x, weight = (rng.standard_normal(s, np.float32) for s in ((8, 64, 96, 96), (64, 64, 3, 3)))
param, there = conv2d.Param(weight), jax.device_put(x, where)
first = np.asarray(conv2d.op(there, param))
testing.assert_conv_close(first[:1], x[:1], param)
# Each input is a temporary, and each result is used at once.
results = [conv2d.op(there * 2.0**i, param) / 2.0**i for i in range(20)]
assert all(y.device == where and np.array_equal(y, first) for y in results)
y = functional.conv2d(there, jax.device_put(weight, where))
testing.assert_conv_close(np.asarray(y)[:1], x[:1], param)
print(isinstance(y, jax.Array))
"""
    assert python(program) == "True"


def test_weights_are_packed_on_the_callers_stream(cuda):
    torch = pytest.importorskip("torch")
    x, weight = torch.ones(4, 64, 32, 32, device="cuda"), torch.zeros(64, 64, 3, 3, device="cuda")
    bias, results = torch.zeros(64, device="cuda"), []
    torch.cuda.synchronize()
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        functional.conv2d(x, weight, bias).min(), weight.add_(0), bias.add_(0)
        torch.cuda._sleep(2 * 10**9)
        for _ in range(50):
            results.append(functional.conv2d(x, weight.add_(1), bias.add_(1)))
        assert not stream.query()  # nothing has waited
    stream.synchronize()
    assert all(bool((y == 577 * i).all()) for i, y in enumerate(results, 1))
