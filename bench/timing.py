"""Clocks. Each takes calls by name, and gives the seconds of one call of each."""

import math
import statistics
import time

import opkernels
from opkernels.runtime import discovery


def race(calls, rounds=4, block=0.04, pause=0.025):
    """Best times over alternating blocks, with a pause for the last library's threads to park."""
    best = dict.fromkeys(calls, math.inf)
    for _ in range(rounds):
        for name, call in calls.items():
            if best[name] < 10 * block or best[name] == math.inf:  # once will do for a slow one
                time.sleep(pause)
                end, runs = time.perf_counter() + block, 0
                while (start := time.perf_counter()) < end or (
                    runs < 2 and best[name] < 10 * block
                ):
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


def finished(call, device, repeats=1):
    """`call`, made to wait for its device."""
    if device == "cpu":
        return call

    def run():
        for _ in range(repeats):
            call()
        opkernels.synchronize(device)

    return run


def devices(config):
    found = dict.fromkeys(name.partition(":")[0] for name in opkernels.devices())
    return config.getoption("device") or [kind for kind in found if kind != "reference"]
