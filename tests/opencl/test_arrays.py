"""Users' own contexts, queues, events and memory."""

import concurrent.futures
import gc
import linecache
import os
import tracemalloc

import numpy as np
import pytest

import opkernels
from opkernels import conv2d, cvt_color, elementwise, testing
from opkernels._core import sources
from opkernels._runtime import discovery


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
        device.launcher(sources.Source.of("bad.cl"), 1)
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


STAGED = ["winograd_gpu_4x4_3x3", "fft_cpu_512"]  # these take several launches and a workspace


@pytest.mark.parametrize("kernel", STAGED)
def test_every_launch_of_a_call_keeps_its_turn_on_an_unordered_queue(cl, queue, layer, kernel):
    x, param = layer
    unordered = cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE
    if not queue.device.queue_properties & unordered:
        pytest.skip("the device has no such queues")
    queue = cl.CommandQueue(queue.context, properties=unordered)
    plan, gate = (
        conv2d.plan(x.shape, x.dtype, param, "opencl", kernel=kernel),
        cl.UserEvent(queue.context),
    )
    sources = [cl.array.to_device(queue, n * x) for n in range(8)]
    late, zeros = (cl.array.to_device(queue, 0 * x) for _ in range(2))
    late.add_event(cl.enqueue_copy(queue, late.data, sources[1].data, wait_for=[gate]))
    results = [plan(sources[0], residual=late), *(plan(src, residual=zeros) for src in sources[1:])]
    gate.set_status(cl.command_execution_status.COMPLETE)
    for n, y in enumerate(results):
        testing.assert_conv_close(y, n * x, param, x * (n == 0), kernel=kernel)


@pytest.mark.parametrize("kernel", STAGED)
def test_threads_on_one_queue_do_not_share_a_workspace(cl, queue, layer, kernel):
    x, param = layer
    plan = conv2d.plan(x.shape, x.dtype, param, "opencl", kernel=kernel)
    sources = [cl.array.to_device(queue, n * x) for n in range(4)]
    expected = [plan(src).get() for src in sources]
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda src: [plan(src) for _ in range(200)], sources))
    assert all(
        (y.get() == right).all() for ys, right in zip(results, expected, strict=True) for y in ys
    )


@pytest.mark.parametrize("offset", [1, 4, 260])
def test_offsets_of_every_operand(cl, queue, layer, plans, offset):
    x, param = layer
    for plan in plans(x, param, "opencl")[:: 1 if os.environ.get("OPKERNELS_TEST_ALL") else 3]:
        whole = cl.array.to_device(
            queue, np.concatenate([[7] * offset, *[x.ravel()] * 3, [7]]).astype("f")
        )
        src, out, residual = (
            whole[offset + i * x.size :][: x.size].reshape(x.shape) for i in range(3)
        )
        plan(src, out=out, residual=residual)
        testing.assert_conv_close(out, x, param, x, kernel=plan.kernel)
        rest = np.delete(whole.get(), np.arange(x.size) + offset + x.size)
        assert np.array_equal(rest, np.concatenate([[7] * offset, *[x.ravel()] * 2, [7]]))


def test_results_come_from_the_sources_allocator(cl, queue, layer):
    import pyopencl.tools

    x, param = layer
    pool = pyopencl.tools.MemoryPool(pyopencl.tools.ImmediateAllocator(queue))
    src = cl.array.to_device(queue, x, allocator=pool)
    results = conv2d.op(src, param), conv2d.op(src, param, residual=src)
    assert pool.active_blocks == 3
    kept = conv2d.op(src[:, :, ::-1], param, residual=x)
    assert (pool.active_blocks, pool.held_blocks, kept.allocator) == (4, 0, pool)  # no temporary
    testing.assert_conv_close(results[0], x, param)


def test_a_call_does_not_block_on_an_unfinished_copy_to_out(cl, queue, layer):
    x, param = layer
    src, out, gate = (
        cl.array.to_device(queue, x),
        cl.array.to_device(queue, x),
        cl.UserEvent(queue.context),
    )
    conv2d.op(src, param, out=out).finish()
    out.add_event(cl.enqueue_copy(queue, out.data, x, is_blocking=False, wait_for=[gate]))
    with concurrent.futures.ThreadPoolExecutor() as pool:
        try:
            pool.submit(conv2d.op, src, param, out=out).result(timeout=20)
        finally:
            gate.set_status(cl.command_execution_status.COMPLETE)
    testing.assert_conv_close(out, x, param)


def test_a_part_of_the_sources_buffer_is_refused_as_out(cl, queue, layer):
    x, param = layer
    src = cl.array.to_device(queue, x)
    out = cl.array.Array(queue, x.shape, x.dtype, data=src.data.get_sub_region(0, x.nbytes))
    with pytest.raises(ValueError, match="must not share memory"):
        conv2d.op(src, param, out=out)


def test_host_arrays_are_not_copied_where_memory_is_shared(cl, monkeypatch, rng):
    device = discovery.find("opencl")
    monkeypatch.setattr(device, "shares_host_memory", True)  # then a GPU's driver does the copying
    x, residual = rng.standard_normal((2, 1, 4, 256, 256), np.float32)
    x.flags.writeable, out = False, np.empty_like(x)
    param, frame = conv2d.Param(rng.standard_normal((4, 4, 1, 1))), np.full((6, 4), 128, np.uint8)
    conv2d.op(x, param, "opencl")
    for name in ("upload", "download", "copy", "empty"):
        monkeypatch.setattr(device, name, None)
    tracemalloc.start()
    try:
        conv2d.op(x, param, "opencl", out=out, residual=residual)
        assert tracemalloc.get_traced_memory()[1] < x.nbytes / 4
    finally:
        tracemalloc.stop()
    testing.assert_conv_close(out, x, param, residual)
    testing.assert_conv_close(conv2d.op(x, param, "opencl"), x, param)
    assert (cvt_color.op(frame, cvt_color.Param("YUV2RGB_NV12"), "opencl") == 130).all()


def test_shared_host_arrays_may_be_strided_or_one_and_the_same(cl, monkeypatch, layer):
    monkeypatch.setattr(discovery.find("opencl"), "shares_host_memory", True)
    x, param = layer
    for out in (2 * x, np.repeat(2 * x, 2, 3)[..., ::2]):
        conv2d.op(np.asfortranarray(x), param, "opencl", out=out, residual=out)
        testing.assert_conv_close(out, x, param, 2 * x)
    testing.assert_conv_close(conv2d.op(x, param, "opencl", residual=x), x, param, x)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_is_told_to_spawn_and_does_not_hang(opencl, python):
    program = """
import os, signal, numpy as np, opkernels
from opkernels import conv2d
x, param = np.ones((1, 1, 3, 3), "f"), conv2d.Param(np.ones((1, 1, 1, 1)))
there = opkernels.to_device(x, "opencl")
out = conv2d.op(there, param)
opkernels.synchronize("opencl")
if not os.fork():
    signal.alarm(30)
    for call in (
        lambda: conv2d.op(x, param, "opencl"), lambda: conv2d.op(there, param, out=out),
        lambda: opkernels.to_host(out), lambda: opkernels.synchronize("opencl"),
    ):
        try:
            call()
        except opkernels.DeviceError as error:
            print("spawn" in str(error), flush=True)
    os._exit(0)
os.wait()
print(conv2d.op(x, param, "opencl").sum())
"""
    assert python(program).split() == ["True"] * 4 + ["9.0"]


def test_plans_that_come_and_go_leave_nothing_in_pyopencl(opencl):
    """It keeps the text of a launcher for each kernel object that it has made."""

    def convert():
        cvt_color.op(np.ones((2, 2, 3), np.uint8), cvt_color.Param("RGB2GRAY"), opencl)
        gc.collect(1)

    convert()
    before = len(linecache.cache)
    for _ in range(50):
        convert()
    assert len(linecache.cache) < before + 5


@pytest.mark.parametrize("shift", [0, 4])
def test_host_memory_is_lent_to_only_one_buffer(opencl, monkeypatch, shift):
    device, memory, lent = discovery.find(opencl), np.arange(12, dtype="f"), []
    if not device.shares_host_memory:
        pytest.skip("needs a device that shares the host's memory")
    share = device.share
    monkeypatch.setattr(device, "share", lambda a, written: lent.append(a) or share(a, written))
    y = elementwise.op((memory[:8], memory[shift : shift + 8]), elementwise.Param("add"), opencl)
    assert y.tolist() == list(range(shift, shift + 16, 2))
    assert sum(np.shares_memory(array, memory) for array in lent) == 1
