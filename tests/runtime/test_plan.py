"""Arrays on their way in and out, on every device."""

import gc

import numpy as np
import pytest

import opkernels
from opkernels import conv2d, cvt_color, testing


@pytest.fixture
def param(rng):
    return conv2d.Param(rng.standard_normal((6, 6, 3, 3)), padding=1, activation="relu")


@pytest.fixture
def x(rng):
    return rng.standard_normal((2, 6, 9, 10), np.float32)


def test_the_result_lives_where_the_source_does(device, x, param):
    there = opkernels.to_device(x, device)
    assert opkernels.to_device(there, device) is there
    for src in (x, there):
        for target in (None, *opkernels.devices()):
            y = conv2d.op(src, param, target)
            assert type(y) is type(src)
            testing.assert_conv_close(y, x, param, kernel="gemm")
            out = opkernels.to_device(np.zeros_like(x), device if src is there else "cpu")
            assert conv2d.op(src, param, target, out=out, residual=there) is out
            testing.assert_conv_close(out, x, param, x, kernel="gemm")


def test_strides_and_offsets_change_no_bit(device, x, param):
    expected = conv2d.op(x, param, device, residual=x)

    def forms(a):
        yield opkernels.to_device(np.repeat(a, 2, 3), device)[:, :, :, ::2]
        yield opkernels.to_device(a[:, :, ::-1].copy(), device)[:, :, ::-1]
        yield opkernels.to_device(a.transpose(0, 2, 3, 1).copy(), device).transpose((0, 3, 1, 2))
        yield opkernels.to_device(np.append(a[0, 0, 0, 0], a), device)[1:].reshape(a.shape)
        yield np.ndarray(a.shape, a.dtype, bytearray(b"\0" + a.tobytes()), 1)

    for src, out in zip(forms(x), forms(0 * x), strict=True):
        conv2d.op(src, param, device, out=out, residual=src)
        assert np.array_equal(opkernels.to_host(src), x)
        assert np.array_equal(opkernels.to_host(out), expected)
    frozen = np.frombuffer(x.tobytes(), x.dtype).reshape(x.shape)
    assert np.array_equal(conv2d.op(frozen, param, device, residual=frozen), expected)


def test_the_residual_may_be_the_output(device, x, param):
    src, out = opkernels.to_device(x, device), opkernels.to_device(2 * x, device)
    testing.assert_conv_close(
        conv2d.op(src, param, out=out, residual=out), x, param, 2 * x, kernel="gemm"
    )


def test_empty_batches(any_device, x, param):
    for src in (x[:0], opkernels.to_device(x[:0], any_device)):
        assert conv2d.op(src, param, any_device).shape == (0, 6, 9, 10)
    frames = np.zeros((0, 6, 4, 1), np.uint8)
    assert cvt_color.op(frames, cvt_color.Param("YUV2RGB_NV12"), any_device).shape == (0, 4, 4, 3)


def test_a_wrong_out_is_refused_before_anything_is_written(device, x, param):
    both = opkernels.to_device(np.concatenate([x, x]), device)
    for out, error, message in [
        (
            opkernels.to_device(x[:1].copy(), device),
            ValueError,
            r"out must have shape \(2, 6, 9, 10\)",
        ),
        (opkernels.to_device(x.astype(float), device), TypeError, "out must have dtype float32"),
        (both[1:3], ValueError, "share memory"),
        (both[::2], ValueError, "share memory"),
    ]:
        before = opkernels.to_host(out).copy()
        with pytest.raises(error, match=message):
            conv2d.op(both[:2], param, out=out)
        assert np.array_equal(opkernels.to_host(out), before)
    if device != "cpu":
        with pytest.raises(ValueError, match=f"out must be on {device}"):
            conv2d.op(both[:2], param, out=x.copy())
    with pytest.raises(ValueError, match="overlap itself"):
        conv2d.op(
            x, param, device, out=np.lib.stride_tricks.as_strided(x.copy(), strides=(0, 360, 40, 4))
        )
    with pytest.raises(ValueError, match="read-only"):
        conv2d.op(x, param, device, out=np.frombuffer(x.tobytes(), x.dtype).reshape(x.shape))


def test_a_plan_checks_its_operands(x, param):
    plan = conv2d.plan(x.shape, x.dtype, param, "cpu")
    with pytest.raises(ValueError, match=r"src must have shape \(2, 6, 9, 10\), not \(1, 6"):
        plan(x[:1])
    with pytest.raises(TypeError, match="residual must have dtype float32, not float64"):
        plan(x, residual=x.astype(float))
    with pytest.raises(TypeError, match="no argument named boxes"):
        plan(x, boxes=x)
    with pytest.raises(TypeError, match=r"must be made by opkernels\.conv2d\.Param"):
        conv2d.op(x, cvt_color.Param("RGB2GRAY"))


def test_buffers_that_come_back_hold_new_data(x, param):
    out = np.empty_like(x)
    for _ in range(3):
        x += 1
        testing.assert_conv_close(conv2d.op(x, param, out=out), x, param, kernel="gemm")


def test_tensors(device, x, param):
    torch = pytest.importorskip("torch")
    tensor = torch.tensor(x, device="cuda" if device == "cuda" else "cpu")
    y = conv2d.op(
        tensor.contiguous(memory_format=torch.channels_last), param, device, residual=tensor
    )
    assert y.device == tensor.device
    testing.assert_conv_close(y, x, param, x, kernel="gemm")
    assert type(opkernels.to_device(tensor, device)) is type(opkernels.to_device(x, device))
    with pytest.raises(TypeError, match=r"src has torch\.float8_e5m2"):
        conv2d.op(tensor.to(torch.float8_e5m2), param, device)
    with pytest.raises(ValueError, match="requires gradients"):
        conv2d.op(tensor.requires_grad_(), param, device)


def test_a_plan_outlives_its_param(plans, device, rng):
    x, weight = (rng.standard_normal(s, np.float32) for s in ((1, 8, 12, 12), (8, 8, 3, 3)))
    orphans = plans(x, conv2d.Param(weight), device)
    gc.collect()
    others = plans(x, conv2d.Param(weight * np.nan), device)  # would take the freed memory
    for plan, _ in zip(orphans, others, strict=True):
        testing.assert_conv_close(plan(x), x, conv2d.Param(weight), kernel=plan.kernel)
