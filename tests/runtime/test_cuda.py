"""Streams and graphs."""

import numpy as np
import pytest

from opkernels import conv2d, testing

WAIT = r'extern "C" __global__ void wait() { for (long long t = clock64(); clock64() - t < 2e8;); }'


@pytest.fixture
def cupy(cuda):
    import cupy

    return cupy


@pytest.fixture(params=[("float32", "NHWC"), ("float16", "NHWC"), ("float16", "NCHW")], ids=str)
def layer(request, rng):
    dtype, layout = request.param
    param = conv2d.Param(rng.standard_normal((64, 64, 3, 3)) / 24, padding=1, layout=layout)
    return rng.standard_normal((2, 64, 64, 64)).astype(dtype), param


def test_a_call_joins_the_current_stream_and_does_not_wait(cupy, layer):
    x, param = layer
    data, wait = cupy.asarray(x), cupy.RawKernel(WAIT, "wait")
    with cupy.cuda.Stream(non_blocking=True) as stream:
        src = cupy.zeros_like(data)
        out = conv2d.op(src, param)
        cupy.cuda.Device().synchronize()
        wait((1,), (1,), ())
        src[...] = data
        conv2d.op(src, param, out=out)
        assert not stream.done
        testing.assert_conv_close(out, x, param, kernel="gemm")


def test_a_tensor_joins_pytorchs_stream(cuda, layer):
    torch = pytest.importorskip("torch")
    x, param = layer
    data = torch.tensor(x, device="cuda")
    src = torch.zeros_like(data)
    conv2d.op(src, param)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(2 * 10**8)
        y = conv2d.op(src.copy_(data), param).cpu()
    testing.assert_conv_close(y, x, param, kernel="gemm")


def test_a_chain_of_dependent_launches_equals_one_taken_in_steps(cupy, layer):
    x, param = layer

    def chain(after_each):
        a, b = cupy.asarray(x), cupy.empty(x.shape, x.dtype)
        cupy.RawKernel(WAIT, "wait")((1,), (1,), ())  # so that the launches queue up
        for _ in range(40):  # each overwrites what the one before reads
            a, b = conv2d.op(a, param, out=b), a
            after_each()
        return a

    expected = chain(cupy.cuda.Device().synchronize).get()
    assert np.isfinite(expected).all()
    assert np.array_equal(chain(lambda: None).get(), expected)


def test_capture_in_a_graph(cupy, layer):
    x, param = layer
    with cupy.cuda.Stream(non_blocking=True) as stream:
        src = cupy.zeros(x.shape, x.dtype)
        out = conv2d.op(src, param)
        stream.begin_capture()
        conv2d.op(src, param, out=out)
        graph = stream.end_capture()
        src.set(x)
        graph.launch()
        testing.assert_conv_close(out, x, param, kernel="gemm")
