"""What the image benchmarks share: their cases, random frames, and timing on any device."""

import itertools

import numpy as np

import opkernels
from bench import timing
from opkernels._runtime import discovery

PAST_THE_CACHE = 256 << 20  # bytes that a GPU's buffers add up to, several times its L2


def parametrize(metafunc, cases, batches):
    """`cases` maps names to tuples that end with a dtype."""
    option = metafunc.config.getoption
    metafunc.parametrize(
        ("device", "batch", "name", "case"),
        [
            (device, int(batch), name, case)
            for device in timing.devices(metafunc.config)
            for batch in option("batch") or batches
            for name, case in cases.items()
            if case[-1] in (option("dtype") or case[-1:]) and not (option("net") or option("suite"))
        ],
        ids=lambda value: str(value).replace(" ", "-") if not isinstance(value, tuple) else "",
    )


def random(shape, dtype):
    rng = np.random.default_rng(0)
    if dtype == "float32":
        return rng.random(shape, np.float32)
    return rng.integers(0, np.iinfo(dtype).max, shape, dtype, endpoint=True)


def measure(device, src, dst, ways, on_host):
    """Seconds for each of `ways`, functions of a source and a result on the device; for a plain
    copy that moves as many bytes; and, unless it is a GPU, for each of the calls `on_host`."""
    found = discovery.find(device)
    on_gpu, moved = not found.is_cpu, src.nbytes + dst.nbytes
    sets = min(-(-PAST_THE_CACHE // moved), 20) if on_gpu else 1

    def rotating(function, *arrays):
        copies = [
            [opkernels.to_device(a.copy() if device == "cpu" else a, device) for a in arrays]
            for _ in range(sets)
        ]
        turns = itertools.cycle(copies)
        return (lambda: function(*next(turns))) if on_gpu else (lambda: function(*copies[0]))

    if found.kind == "cpu":
        import torch

        torch.set_num_threads(opkernels.get_num_threads())

    def copy(a, b):
        if found.kind == "opencl":  # PyOpenCL's own assignment is a slow kernel
            import pyopencl

            pyopencl.enqueue_copy(b.queue, b.data, a.data)
        elif found.kind == "cuda":
            b[:] = a
        else:
            torch.from_numpy(b).copy_(torch.from_numpy(a))

    calls = {name: rotating(way, src, dst) for name, way in ways.items()}
    calls["copy"] = rotating(copy, *np.ones((2, moved // 2), np.uint8))
    if found.kind == "cuda":
        return timing.replay(calls)
    if on_gpu:  # a queue that is kept full hides the host's cost
        queued = timing.race(
            {name: timing.finished(call, device, 20) for name, call in calls.items()}
        )
        return {name: seconds / 20 for name, seconds in queued.items()}
    return timing.race(
        {name: timing.finished(call, device) for name, call in calls.items()} | on_host
    )
