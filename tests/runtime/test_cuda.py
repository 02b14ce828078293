"""Streams and graphs."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import opkernels
from opkernels import (
    conv2d,
    conv_direct,
    conv_fft,
    conv_gemm,
    conv_winograd,
    functional,
    net,
    testing,
)

WAIT = """extern "C" __global__ void wait(long long cycles) {
  for (long long start = clock64(); clock64() - start < cycles;);
}"""


@pytest.fixture
def cupy(cuda):
    import cupy

    return cupy


LAYERS = [
    (conv_gemm, "float32", "NHWC"), (conv_gemm, "float16", "NHWC"), (conv_gemm, "float16", "NCHW"),
    (conv_winograd, "float32", "NHWC"), (conv_fft, "float32", "NCHW"),
    (conv_direct, "float16", "NHWC"),
]  # fmt: skip


@pytest.fixture(params=LAYERS, ids=lambda layer: "-".join([layer[0].__name__, *layer[1:]]))
def layer(request, rng):
    """An algorithm's `op`, a source, a Param, and the check of a result."""
    package, dtype, layout = request.param
    param = conv2d.Param(rng.standard_normal((32, 32, 3, 3)) / 17, padding=1, layout=layout)
    x, algorithm = (
        rng.standard_normal((2, 32, 32, 32)).astype(dtype),
        package.__name__.split("_")[1],
    )
    return package.op, x, param, lambda y: testing.assert_conv_close(y, x, param, kernel=algorithm)


def test_a_call_joins_the_current_stream_and_does_not_wait(cupy, layer):
    op, x, param, check = layer
    data, wait = cupy.asarray(x), cupy.RawKernel(WAIT, "wait")
    with cupy.cuda.Stream(non_blocking=True) as stream:
        src = cupy.zeros_like(data)
        out = op(src, param)
        cupy.cuda.Device().synchronize()
        wait((1,), (1,), (np.int64(2e8),))
        src[...] = data
        op(src, param, out=out)
        assert not stream.done
        check(out)


def test_a_tensor_joins_pytorchs_stream(cuda, layer):
    torch = pytest.importorskip("torch")
    op, x, param, check = layer
    data = torch.tensor(x, device="cuda")
    src = torch.zeros_like(data)
    op(src, param)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(2 * 10**8)
        y = op(src.copy_(data), param).cpu()
    check(y)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("groups", [1, 16])
def test_a_chain_of_dependent_launches_equals_one_taken_in_steps(cupy, plans, rng, dtype, groups):
    weight = rng.standard_normal((16, 16 // groups, 3, 3)) / np.sqrt(144 / groups) * 0.7
    param = conv2d.Param(weight, padding=1, groups=groups, layout="NHWC")
    x, wait = rng.standard_normal((2, 40, 40, 16)).astype(dtype), cupy.RawKernel(WAIT, "wait")

    def chain(plan, after_each):
        a, b = cupy.asarray(x), cupy.empty(x.shape, x.dtype)
        wait((1,), (1,), (np.int64(4e6),))  # so that the launches queue up
        for _ in range(12):  # each overwrites what the one before reads
            a, b = plan(a, out=b), a
            after_each()
        return a.get()

    for plan in plans(x, param, "cuda"):
        expected = chain(plan, cupy.cuda.Device().synchronize)
        assert 0.001 < np.abs(expected).max() < np.inf
        assert np.array_equal(chain(plan, lambda: None), expected), plan


@pytest.mark.parametrize(("ins", "groups"), [(256, 1), (3, 1), (1, 256)])
def test_a_kernel_waits_for_the_weights_that_were_just_packed(cupy, rng, ins, groups):
    """In a graph the launches follow at once, so an early read gets the wrong weights."""
    x = cupy.asarray(rng.random((2, 9, 9, ins * groups)).astype(np.float16)).transpose(0, 3, 1, 2)
    weights = list(cupy.asarray(rng.random((6, 256, ins, 3, 3)).astype(np.float16)))
    with cupy.cuda.Stream() as stream:
        expected = [functional.conv2d(x, w, groups=groups).get() for w in weights]
        stream.begin_capture()
        results = [functional.conv2d(x, w, groups=groups) for w in weights]
        stream.end_capture().launch()
        assert all(map(np.array_equal, (y.get() for y in results), expected))


def test_a_new_thread_has_the_device_too(cupy, layer):
    op, x, param, check = layer
    src = cupy.asarray(x)
    out = op(src, param)
    out.fill(0)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(op, src, param, "cuda:0", out=out).result()
    check(out)


def test_the_last_card_serves_while_the_first_is_current(cupy, layer):
    op, x, param, check = layer
    last = cupy.cuda.runtime.getDeviceCount() - 1
    src = opkernels.to_device(x, f"cuda:{last}")
    with cupy.cuda.Device(0):
        y = op(src, param)
        check(op(x, param, f"cuda:{last}"))
        assert (y.device.id, cupy.cuda.runtime.getDevice()) == (last, 0)
    check(y)


def test_out_must_not_overlap_src(cupy):
    memory, param = cupy.zeros(96, "f"), conv2d.Param(np.ones((1, 1, 1, 1)))
    first, second = memory[:64].reshape(1, 1, 8, 8), memory[32:].reshape(1, 1, 8, 8)
    for src, out in (first, second), (second, first):
        with pytest.raises(ValueError, match="must not share memory"):
            conv2d.op(src, param, out=out)


def replayed(call, tensor):
    """Captures `call` as PyTorch's manual does, and replays it on new data after other work."""
    torch = pytest.importorskip("torch")
    import cupy

    src, graph = torch.zeros_like(tensor), torch.cuda.CUDAGraph()
    call(src)
    with torch.cuda.graph(graph):
        y = call(src)
    torch.cuda.empty_cache()
    cupy.get_default_memory_pool().free_all_blocks()
    others = [torch.full((1 << 18,), 7.0, device="cuda") for _ in range(8)]
    src.copy_(tensor)
    graph.replay()
    assert all(bool((other == 7).all()) for other in others)
    return y.cpu().numpy()


@pytest.mark.parametrize("step", [1, 2])
def test_capture_by_pytorch_with_a_workspace_or_a_copy(cuda, layer, step):
    torch = pytest.importorskip("torch")
    op, x, param, check = layer
    wide = torch.tensor(x.repeat(step, -1), device="cuda")
    check(replayed(lambda src: op(src[..., ::step], param), wide))


@pytest.mark.parametrize("home", ["cpu", "cuda"])
def test_capture_by_pytorch_of_a_functional_call(cuda, home):
    torch = pytest.importorskip("torch")
    x, weight = torch.ones(2, 8, 9, 9, device="cuda"), torch.ones(4, 8, 3, 3, device=home)
    assert (replayed(lambda src: functional.conv2d(src, weight), x) == 72).all()


def test_capture_by_pytorch_of_a_model(cuda, rng):
    torch = pytest.importorskip("torch")
    builder, data = net.Builder("scaled"), rng.standard_normal((1, 3, 8, 8), np.float32)
    scale = rng.standard_normal((1, 3, 4, 4), np.float32)
    graph = builder.graph((builder.input("x", data.shape).max_pool(2, 2) * scale).max_pool(2, 2))
    y = replayed(net.compile(graph, cuda), torch.tensor(data, device="cuda"))
    assert np.array_equal(y, net.compile(graph, "reference")(data))


def test_capture_in_a_graph(cupy, layer):
    op, x, param, check = layer
    with cupy.cuda.Stream(non_blocking=True) as stream:
        src = cupy.zeros(x.shape, x.dtype)
        out = op(src, param)
        stream.begin_capture()
        op(src, param, out=out)
        graph = stream.end_capture()
        src.set(x)
        graph.launch()
        check(out)


def test_large_host_arrays_go_through_pinned_memory(cupy, rng):
    def round_trip(size):
        host = rng.integers(0, 2**16, size, np.uint16)
        with cupy.cuda.Stream(non_blocking=True):
            there = opkernels.to_device(host, "cuda")
            assert np.array_equal(there.get(), host)
            assert np.array_equal(opkernels.to_host(there + 1), host + 1)

    list(ThreadPoolExecutor(3).map(round_trip, [2 << 20, 3 << 20, (3 << 20) + 1, 20_000_003]))


def test_a_model_reads_a_large_host_array(cupy, rng):
    """It runs in two pieces, and then in three of two sizes."""
    model = net.compile(net.zoo.squeezenet_v1_1(), "cuda", outputs=["conv1", "pool5"])
    for batch in 40, 40, 59:
        x = rng.random((batch, 3, 227, 227), np.float32)
        wanted = {name: y.get() for name, y in model(cupy.asarray(x)).items()}
        out = np.empty_like(wanted["conv1"], order="F")
        for results in model(x), model(x[::-1].copy()[::-1], out={"conv1": out}):
            for name, y in wanted.items():
                np.testing.assert_allclose(results[name], y, 0, 1e-5 * y.max(), strict=True)
        assert results["conv1"] is out


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_the_later_layers_run_on_the_whole_batch(cupy, rng, dtype):
    model = net.compile(net.zoo.resnet50(), "cuda", dtype=dtype, outputs="res5a")
    images = rng.random((67, 3, 224, 224), np.float32) * rng.uniform(1, 9, (67, 1, 1, 1)).astype(
        "f"
    )
    for x in images, images[::-1], np.roll(images, 5, 0):  # Later calls take the fast path.
        wanted = model(cupy.asarray(x)).get().reshape(67, -1)
        errors = np.linalg.norm(model(x).reshape(67, -1) - wanted, axis=1)
        assert (
            errors < (5e-3 if dtype == "float16" else 4e-2) * np.linalg.norm(wanted, axis=1)
        ).all()
    assert all(each.rest for each in model._executor._overlaps.values())


def test_a_model_gives_a_tensor_for_a_large_host_tensor(cupy, peer):
    torch = peer("torch")
    model = net.compile(net.zoo.squeezenet_v1_1(), "cuda", outputs="pool1")
    x = torch.rand(40, 3, 227, 227)
    for given in x, x.pin_memory(), x.contiguous(memory_format=torch.channels_last):
        torch.testing.assert_close(model(given), model(x.cuda()).cpu())
