"""Users' own contexts, queues and events."""

import numpy as np
import pytest

import opkernels
from opkernels import conv2d, testing
from opkernels.runtime import discovery, sources


@pytest.fixture
def cl(opencl):
    import pyopencl.array

    return pyopencl


@pytest.fixture
def queue(cl):
    return cl.CommandQueue(cl.Context([discovery.find("opencl").handle]))


@pytest.fixture
def layer(rng):
    param = conv2d.Param(rng.standard_normal((4, 4, 3, 3)), padding=1)
    return rng.standard_normal((1, 4, 8, 8), np.float32), param


def test_arrays_stay_in_their_context(cl, queue, layer):
    x, param = layer
    plan, elsewhere = (
        conv2d.plan(x.shape, x.dtype, param, "opencl"),
        opkernels.to_device(x, "opencl"),
    )
    src = cl.array.to_device(queue, x)
    y = plan(src, residual=elsewhere)
    assert y.queue == queue
    testing.assert_conv_close(y, x, param, x, kernel="gemm")
    testing.assert_conv_close(plan(src.with_queue(None)), x, param, kernel="gemm")
    with pytest.raises(ValueError, match="same OpenCL context"):
        plan(src, out=elsewhere)


def test_a_call_waits_for_its_sources_events(cl, queue, layer):
    x, param = layer
    src, other = cl.array.to_device(queue, 0 * x), cl.CommandQueue(queue.context)
    out, data, gate = (
        conv2d.op(src, param),
        cl.array.to_device(queue, x),
        cl.UserEvent(queue.context),
    )
    queue.finish()
    src.add_event(cl.enqueue_copy(other, src.data, data.data, wait_for=[gate]))
    other.flush()
    conv2d.op(src, param, out=out)
    assert out.events[-1].command_execution_status != cl.command_execution_status.COMPLETE
    gate.set_status(cl.command_execution_status.COMPLETE)
    testing.assert_conv_close(out.with_queue(other), x, param, kernel="gemm")


def test_a_failed_build_names_the_device_and_the_fault(opencl, tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "PACKAGE", tmp_path)
    (tmp_path / "kernels_cl").mkdir()
    (tmp_path / "kernels_cl/bad.cl").write_text("kernel void bad() { no_such_name; }")
    device = discovery.find("opencl")
    with pytest.raises(opkernels.DeviceError, match="no_such_name") as failure:
        device.program(sources.Source.of("bad.cl"))
    assert device.handle.name in str(failure.value)


def test_a_numpy_integer_as_an_index(cl, queue, layer):
    x, param = layer
    both = cl.array.to_device(queue, np.stack([x, x]))  # a new context, so this is a first call
    for index in (np.int64(1), 1):
        testing.assert_conv_close(conv2d.op(both[index], param), x, param, kernel="gemm")


def test_synchronize_covers_any_number_of_queues(cl, queue, layer):
    x, param = layer
    sources = [cl.array.to_device(cl.CommandQueue(queue.context), x) for _ in range(100)]
    events = [conv2d.op(src, param).events[-1] for src in sources]
    opkernels.synchronize("opencl")
    assert {event.command_execution_status for event in events} == {
        cl.command_execution_status.COMPLETE
    }
