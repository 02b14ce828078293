"""Fit the CPU cost model's coefficients to the host: python -m bench.fit_costs FILE [BATCH]

The script times the kernels on random layers, not those of conv_layers.csv, and saves the timings
in FILE. If FILE exists, it reuses those timings. Copy the last line that it prints into
opkernels/_kernels/conv/cpu/costs.py.
"""

import functools
import json
import sys
import timeit
from pathlib import Path

import numpy as np
import scipy.optimize

import opkernels
from bench.layers import Layer
from opkernels import conv2d, testing
from opkernels._backends.host import CPU
from opkernels._kernels.conv.cpu import costs
from opkernels._runtime.registry import problem_of

LAYERS, ROUNDS = 600, 24
REGULARISATION = 1  # the strength of the pull towards the existing coefficients
HERTZ = 2.5e9  # A nominal clock rate will do, since only the coefficients' ratios matter.


def random_layer(rng):
    """Return a random layer's sizes, its dtype and its layout."""

    def pick(*values):
        return values[rng.integers(len(values))]

    def channels():
        return pick(16, 24, 32, 48, 64, 96, 128, 160, 256, 384, 512, 960)

    groups, stride, c_in, c_out = 1, pick(1, 1, 1, 1, 1, 2), channels(), channels()
    taps = pick(*[(1, 1), (3, 3)] * 4, (5, 5), (7, 7), (1, 7), (5, 1), (3, 1))
    match pick(*["wide"] * 7, "first", "last", "depthwise", "groups", "filter"):
        case "first":
            c_in, taps = pick(1, 3, 4, 8), (pick(3, 5, 7, 11),) * 2
        case "last":
            c_out, taps = pick(1, 2, 3, 4, 8, 12), (pick(1, 3, 5, 9),) * 2
        case "depthwise":
            groups, c_out, taps = c_in, c_in, (pick(3, 3, 5, 7, 13),) * 2
        case "groups":
            groups = pick(4, 8, 32)
            c_in = c_out = groups * pick(2, 4, 8, 16)
        case "filter":
            groups, stride, taps = pick(1, 1, 3), 1, (pick(3, 5, 7, 9, 15, 31),) * 2
            c_in = c_out = groups
    largest = min(np.sqrt(8e8 * groups / (c_in * c_out * np.prod(taps))), np.sqrt(2e6 / c_out))
    side = int(np.exp(rng.uniform(np.log(max(largest / 8, 6)), np.log(max(largest, 8)))))
    dtype = pick(*["float32"] * 5, "float16", "bfloat16", "uint8")
    return {
        "c_in": c_in, "c_out": c_out, "h": side, "w": side, "kh": taps[0], "kw": taps[1],
        "stride_h": stride, "stride_w": stride, "dilation": 1, "groups": groups,
        "pad_top": taps[0] // 2, "pad_bottom": taps[0] // 2,
        "pad_left": taps[1] // 2, "pad_right": taps[1] // 2,
    }, dtype, pick(*["NHWC"] * 3, "NCHW")  # fmt: skip


def time_kernels(layer, dtype, layout, batch):
    """Return the core cycles of each kernel whose predicted cost is within 3 times the lowest.

    The kernels take turns, which cools their weights as a network would. A busy sibling hyperthread
    slows the matrix unit much more than the vector units, so the best time and the median both
    count.
    """
    x, param = Layer(**layer).make(batch, dtype, layout)
    x = opkernels.to_device(x, "cpu")
    p, traits = problem_of(param, x.shape, x.dtype), CPU.traits
    able = {
        k: k.cost(p, traits)
        for k in testing.kernels("cpu", "conv")
        if not k.why_unsupported(p, traits)
    }
    names = [k.name for k, cost in able.items() if cost < 3 * min(able.values())]
    plans = [conv2d.plan(x.shape, dtype, param, kernel=name) for name in names]
    calls = [functools.partial(plan, x, out=plan(x)) for plan in plans]
    rounds = [[timeit.timeit(call, number=1) for call in calls] for _ in range(ROUNDS)]
    seconds = np.sqrt(np.min(rounds, axis=0) * np.median(rounds, axis=0))
    return dict(zip(names, seconds * HERTZ * opkernels.get_num_threads(), strict=True))


def fit(records):
    """Fit the coefficients by non-negative least squares on the relative error.

    Each layer has an offset of its own, which absorbs the call's overhead and the memory traffic
    that every kernel shares.
    """
    kernels, tables = {k.name: k for k in testing.kernels("cpu", "conv")}, []
    for layer, dtype, layout, batch, cycles in records:
        x, param = Layer(**layer).make(0, dtype, layout)
        p = problem_of(param, (batch, *x.shape[1:]), x.dtype)
        features = np.array([kernels[name].cost_features(p, CPU.traits) for name in cycles])
        tables.append((features, np.array(list(cycles.values()))))
    left = np.concatenate(
        [(w - 0.8 * w.mean(0)) / t[:, None] * (t.min() / t[:, None]) for w, t in tables]
    )
    right = np.concatenate([(t - 0.8 * t.mean()) / t * (t.min() / t) for _, t in tables])
    # Weak regularisation keeps the existing coefficient of a feature that these layers barely use.
    old = np.array(costs.coefficients(CPU.traits))
    pull = REGULARISATION / np.where(old, old, 1)
    coefficients = scipy.optimize.nnls(np.r_[left, np.diag(pull)], np.r_[right, pull * old])[0]
    losses = [t[np.argmin(w @ coefficients)] / t.min() for w, t in tables]
    mean = np.exp(np.log(losses).mean())
    print(f"the choice takes {mean:.3f} times the best, and at most {max(losses):.2f}")
    return costs.Features(*(float(f"{coefficient:.2g}") for coefficient in coefficients))


def main(file, batch="1"):
    if not Path(file).exists():
        rng = np.random.default_rng(0)
        cases = [(*random_layer(rng), int(batch)) for _ in range(LAYERS)]
        Path(file).write_text(json.dumps([(*case, time_kernels(*case)) for case in cases]))
    print(fit(json.loads(Path(file).read_text())))


if __name__ == "__main__":
    main(*sys.argv[1:])
