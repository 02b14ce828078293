"""The image benchmarks share these helpers for their cases, random frames and timing."""

import itertools

import numpy as np

import opkernels
from bench import timing
from opkernels._runtime import discovery

PAST_THE_CACHE = 256 << 20  # total bytes of the buffers to rotate through: several GPU L2 caches


def parametrize(metafunc, cases, batches):
    """Parametrise a test by device, batch and case. Each value of `cases` ends with its dtype."""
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


def measure(device, src, dst, variants, on_host):
    """Return the seconds per call, by name.

    Each of `variants` is a function of a source and a result on the device. The entry "copy" is a
    plain copy that moves as many bytes. The calls in `on_host` are timed too, except on a GPU.
    """
    found = discovery.find(device)
    on_gpu, moved = not found.is_cpu, src.nbytes + dst.nbytes
    sets = min(-(-PAST_THE_CACHE // moved), 20) if on_gpu else 1

    def rotating(function, *arrays):
        copies = [
            [opkernels.to_device(a.copy() if device == "cpu" else a, device) for a in arrays]
            for _ in range(sets)
        ]
        rotation = itertools.cycle(copies)
        return (lambda: function(*next(rotation))) if on_gpu else (lambda: function(*copies[0]))

    if found.kind == "cpu":
        import torch

        torch.set_num_threads(opkernels.get_num_threads())

    def copy(a, b):
        if found.kind == "opencl":  # PyOpenCL's own assignment is a slow kernel.
            import pyopencl

            pyopencl.enqueue_copy(b.queue, b.data, a.data)
        elif found.kind == "cuda":
            b[:] = a
        else:
            torch.from_numpy(b).copy_(torch.from_numpy(a))

    calls = {name: rotating(variant, src, dst) for name, variant in variants.items()}
    calls["copy"] = rotating(copy, *np.ones((2, moved // 2), np.uint8))
    if found.kind == "cuda":
        return timing.replay(calls)
    if on_gpu:  # Keeping the queue full hides the host's overhead.
        queued = timing.race(
            {name: timing.finished(call, device, 20) for name, call in calls.items()}
        )
        return {name: seconds / 20 for name, seconds in queued.items()}
    return timing.race(
        {name: timing.finished(call, device) for name, call in calls.items()} | on_host
    )
