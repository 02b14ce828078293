"""Clocks. Each takes calls by name, and gives the seconds of one call of each."""

import functools
import math
import statistics
import time

import opkernels
from opkernels._runtime import discovery


def race(calls, rounds=6, block=0.025, pause=0.025):
    """Best times over alternating blocks, with a pause for the last library's threads to park."""
    best = dict.fromkeys(calls, math.inf)
    for _ in range(rounds):
        for name, call in calls.items():
            if 10 * block <= best[name] < math.inf:  # one round will do for a slow one
                continue
            time.sleep(pause)
            end, runs = time.perf_counter() + block, 0
            while (start := time.perf_counter()) < end or runs < 2:
                call()
                best[name], runs = min(best[name], time.perf_counter() - start), runs + 1
    return best


def replay(calls, repeats=20):
    """Median times from replays of CUDA graphs, which leaves the host's cost out on every side."""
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
    """Best times of calls in a row with one wait at the end: the slower of host and device."""
    best = dict.fromkeys(calls, math.inf)
    for _ in range(rounds + 1):
        for name, call in calls.items():
            repeats = max(int(block / best[name]), 2)
            best[name] = min(best[name], discovery.find(device).seconds(call, repeats))
    return best


def profiled(host, device):
    """A copy of `host` on an OpenCL device, with a queue that `backlogged` can time."""
    import pyopencl.array

    return pyopencl.array.to_device(_profiling_queue(device), host)


def backlogged(call, queue, repeats):
    """The device's own time: the calls are queued while it is busy with something else."""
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
    """A kernel that takes a GPU about a millisecond, and its argument."""
    import pyopencl as cl

    loop = "float x = *cell; for (int i = 0; i < 400000; ++i) x = x * x + 0.1f; *cell = x;"
    program = cl.Program(context, f"kernel void stall(global float* cell) {{ {loop} }}").build()
    return program.stall, cl.Buffer(context, cl.mem_flags.READ_WRITE, 4)


def finished(call, device, repeats=1):
    """`call`, made to wait for its device."""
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
    """One device of each kind."""
    kinds = dict.fromkeys(name.partition(":")[0] for name in opkernels.devices())
    return [kind for kind in kinds if kind != "reference"]


def devices(config):
    return config.getoption("device") or found()
