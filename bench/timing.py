"""This module times calls.

`race`, `replay` and `queued` each take a dict of calls, and return the seconds per call by name.
"""

import functools
import math
import statistics
import time

import opkernels
from opkernels._runtime import discovery


def race(calls, rounds=6, block=0.025, pause=0.025):
    """Return each call's best time, running the calls in turn for `block` seconds each.

    The pause before each block lets the previous library's threads go to sleep.
    """
    best = dict.fromkeys(calls, math.inf)
    for _ in range(rounds):
        for name, call in calls.items():
            if 10 * block <= best[name] < math.inf:  # One round is enough for a slow call.
                continue
            time.sleep(pause)
            end, runs = time.perf_counter() + block, 0
            while (start := time.perf_counter()) < end or runs < 2:
                call()
                best[name], runs = min(best[name], time.perf_counter() - start), runs + 1
    return best


def replay(calls, repeats=20):
    """Return median times from CUDA graph replays, which exclude every library's host overhead."""
    import torch

    stream, times = torch.cuda.Stream(), {}
    for name, call in calls.items():
        graph, samples = torch.cuda.CUDAGraph(), []
        torch.cuda.synchronize()
        with torch.cuda.stream(stream), discovery.find("cuda").on_stream(stream.cuda_stream):
            call(), call()
            graph.capture_begin()
            for _ in range(repeats):
                call()
            graph.capture_end()
            for _ in range(7):
                start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
                start.record(), graph.replay(), end.record(), end.synchronize()
                samples.append(start.elapsed_time(end) / 1e3 / repeats)
        times[name] = statistics.median(samples)
    return times


def queued(calls, device, rounds=3, block=0.002):
    """Return best times of back-to-back calls with one wait at the end.

    This measures the host or the device, whichever is slower.
    """
    best = dict.fromkeys(calls, math.inf)
    for _ in range(rounds + 1):
        for name, call in calls.items():
            repeats = max(int(block / best[name]), 2)
            best[name] = min(best[name], discovery.find(device).seconds(call, repeats))
    return best


def profiled(host, device):
    """Copy `host` to an OpenCL device, with a queue that `backlogged` can time."""
    import pyopencl.array

    return pyopencl.array.to_device(_profiling_queue(device), host)


def backlogged(call, queue, repeats):
    """Return the device's own time per call, by queueing the calls behind a slow kernel."""
    import pyopencl as cl

    stall, cell = _stall(queue.context)
    call(), queue.finish()
    start = stall(queue, (1,), None, cell)
    for _ in range(repeats):
        result = call()
    cl.wait_for_events(result.events)
    return (result.events[-1].profile.end - start.profile.end) / 1e9 / repeats


@functools.cache
def _profiling_queue(device):
    import pyopencl as cl

    properties = cl.command_queue_properties.PROFILING_ENABLE
    return cl.CommandQueue(device.queue().context, properties=properties)


@functools.cache
def _stall(context):
    """Return a kernel that takes a GPU about a millisecond, and its argument."""
    import pyopencl as cl

    loop = "float x = *cell; for (int i = 0; i < 400000; ++i) x = x * x + 0.1f; *cell = x;"
    program = cl.Program(context, f"kernel void stall(global float* cell) {{ {loop} }}").build()
    return program.stall, cl.Buffer(context, cl.mem_flags.READ_WRITE, 4)


def finished(call, device, repeats=1):
    """Wrap `call` so that it runs `repeats` times and waits. A CPU call is returned as it is."""
    if device == "cpu":
        return call

    def run():
        for _ in range(repeats):
            call()
        opkernels.synchronize(device)

    return run


def is_gpu(name):
    return not discovery.find(name).is_cpu


def found():
    """Return the name of one device of each kind that is present, except the reference."""
    kinds = dict.fromkeys(name.partition(":")[0] for name in opkernels.devices())
    return [kind for kind in kinds if kind != "reference"]


def devices(config):
    return config.getoption("device") or found()
