"""Fit the cost coefficients of CUDA or of an OpenCL schedule to kernel timings on a device.

    python -m bench.fit_device_costs measure DEVICE FILE --seconds 300   # adds to the file
    python -m bench.fit_device_costs fit DEVICE FILE                     # rewrites coefficients.py

The layers are random, and for CUDA also drawn from conv_layers.csv, in each dtype and precision and
at several batch sizes. Run the fit twice: on a GPU, Winograd's cost features include the predicted
cost of a GEMM, which the first fit changes. `--only PATTERN` fits just the coefficients whose
"kernel.feature" matches, so that a new feature leaves the choices for other layers alone.
"""

import argparse
import functools
import importlib
import itertools
import pickle
import random
import re
import time
from pathlib import Path

import numpy as np

import opkernels
from bench import fit_costs, layers, timing
from opkernels import conv2d
from opkernels._core.dtypes import FLOAT16, FLOAT32
from opkernels._core.integers import round_up
from opkernels._core.kernel import supporting
from opkernels._kernels.conv import costs
from opkernels._kernels.conv.prologue import Prologue
from opkernels._runtime import discovery
from opkernels._runtime.plan import Plan
from opkernels._runtime.registry import problem_of
from opkernels.conv2d.choice import kernels as conv_kernels

FORMATS = [("float16", "exact"), ("float32", "exact"), ("float32", "fast"), ("uint8", "exact")]
WIDTHS = [16, 24, 32, 40, 48, 64, 80, 96, 128, 160, 192, 256, 320, 384, 512, 640, 768, 1024]
WORTH_TIMING = 3  # A kernel is timed if its predicted cost is within this factor of the lowest.


def random_layer(rng):
    """Return a random layer and its layout."""
    kind = rng.choice(
        ["plain"] * 6 + ["first", "depthwise", "depthwise", "groups", "few", "filter"]
    )
    c_in, c_out, groups, layout = rng.choice(WIDTHS), rng.choice(WIDTHS), 1, "NHWC"
    taps = rng.choice([(1, 1), (1, 1), (3, 3), (3, 3), (3, 3), (5, 5), (1, 7), (7, 1), (2, 2)])
    stride, side = rng.choice([1, 1, 1, 2]), rng.uniform(150, 700) / (c_in * c_out) ** 0.25
    if kind != "plain":
        taps, layout = (rng.choice([3, 3, 3, 5, 7, 9]),) * 2, rng.choice(["NHWC", "NHWC", "NCHW"])
    if kind == "first":
        c_in, c_out, side = (
            rng.choice([1, 3, 3, 4, 8, 12]),
            rng.choice(WIDTHS[:9]),
            rng.randint(28, 400),
        )
    elif kind == "depthwise":
        c_out = groups = c_in
    elif kind == "groups":
        groups = rng.choice([2, 4, 8, 32])
        c_in = c_out = groups * rng.choice([2, 4, 8, 16, 32])
    elif kind == "few":
        c_in, c_out, side = rng.choice(WIDTHS[:6]), rng.randint(1, 4), rng.randint(40, 250)
    elif kind == "filter":
        c_in = c_out = rng.choice([1, 1, 3])
        taps, stride, side = (rng.choice([3, 5, 7, 15, 31]),) * 2, 1, rng.randint(100, 1000)
    (kh, kw), side = taps, max(int(side), 4)
    return layers.Layer(
        c_in=c_in, c_out=c_out, groups=groups, h=side, w=side, kh=kh, kw=kw, dilation=1,
        stride_h=stride, stride_w=stride,
        pad_top=kh // 2, pad_bottom=kh // 2, pad_left=kw // 2, pad_right=kw // 2,
    ), layout  # fmt: skip


def random_case(rng, device):
    """Return the input and the Param of a random convolution that suits the device."""
    dtype, precision = rng.choice(FORMATS)
    if device.kind == "cuda":
        table = [layer for layer in layers.load() if not layer.in_suite("held_out")]
        layer, layout = rng.choice([(rng.choice(table), "NHWC"), random_layer(rng)])
        layout = rng.choice([layout] * 3 + ["NCHW"])
        x, param = layer.make(rng.choice([1, 8, 64]), dtype, layout, precision=precision)
        return (
            with_fusions(rng, x, param) if dtype == "float16" and layout == "NHWC" else (x, param)
        )
    if device.traits.is_cpu:
        sizes, dtype, layout = fit_costs.random_layer(np.random.default_rng(rng.getrandbits(32)))
        return layers.Layer(**sizes).make(1, dtype, layout)
    layer, layout = random_layer(rng)
    return layer.make(rng.choice([1, 1, 4, 8, 16]), dtype, rng.choice([layout] * 4 + ["NCHW"]))


def with_fusions(rng, x, param):
    """Return the layer with some of what a network may fuse into it."""
    activation, (outs, ins, *taps) = rng.choice(["relu", "silu", "gelu"]), param.weight.shape
    fields = {"activation": activation, "residual_last": rng.random() < 0.2}
    if ins == 1 and outs % 8 == 0 and taps[0] in (3, 5) and param.groups == outs:
        fields["means"] = rng.choice([None, FLOAT16])
        if channels := rng.choice([0, round_up(outs // 6, 8)]):
            weight, x = np.ones((outs, channels, 1, 1)), x[..., :channels].copy()
            fields["expansion"] = conv2d.Param(weight, activation=activation, layout="NHWC")
    elif taps == [1, 1] and ins % 8 == 0 and param.groups == 1:
        gate, norm = Prologue(FLOAT16, True, False, None), Prologue(FLOAT32, False, True, "relu")
        fields["prologue"] = rng.choice([None, None, gate, norm])
    return x, param._replace(**fields)


def worth_timing(p, device):
    """Return the kernel variants that are worth timing, with their predicted costs."""
    kernels = supporting(conv_kernels(), p, device.kind, device.traits)
    variants = {
        variant: variant.cost(p, device.traits)
        for k in kernels
        for variant in k.variants(p, device.traits)
    }
    return {
        variant: cost
        for variant, cost in variants.items()
        if cost < WORTH_TIMING * min(variants.values())
    }


def microseconds(p, plans, x, device, repeats):
    """Time each plan, in microseconds. On a GPU the time excludes the host's overhead."""
    if device.kind == "opencl" and timing.is_gpu(device.name):
        src = timing.profiled(x, device)
    else:
        src = opkernels.to_device(x, device.name)
    if p.prologue:
        scales = (
            opkernels.to_device(np.ones(s.shape, s.dtype), device.name) for s in p.sources[1:]
        )
        src = src, *scales
    out = next(iter(plans.values()))(src)
    given = {"out": out}
    if p.residual_last:
        given["residual"] = opkernels.to_device(np.ones(p.dst.shape, p.dtype), device.name)
    calls = {variant: functools.partial(plan, src, **given) for variant, plan in plans.items()}
    if device.kind == "cuda":
        times = {variant: device.seconds(call, repeats) for variant, call in calls.items()}
    elif device.traits.is_cpu:
        waited = {variant: timing.finished(call, device.name) for variant, call in calls.items()}
        for call in waited.values():  # PoCL finishes compiling at the first launch.
            call()
        times = timing.race(waited, rounds=3, block=0.008, pause=0)
    else:
        times = {
            variant: timing.backlogged(call, src.queue, repeats) for variant, call in calls.items()
        }
    return {variant: 1e6 * seconds for variant, seconds in times.items()}


def measure(name, file, seconds):
    device, rng, end = discovery.find(name), random.Random(), time.time() + seconds
    while time.time() < end:
        x, param = random_case(rng, device)
        p = problem_of(param, x.shape, x.dtype)
        variants = worth_timing(p, device)
        plans = {variant: Plan(p, variant, param, device) for variant in variants}
        times = microseconds(p, plans, x, device, int(np.clip(150 / min(variants.values()), 2, 12)))
        with file.open("ab") as stream:
            stream.write(pickle.dumps((p, device.traits, times)))


def load(file):
    with file.open("rb") as stream:
        while stream.peek(1):
            yield pickle.load(stream)


def fit(cases, only="", steps=1500):
    """Fit coefficients that predict the times and, above all, pick each case's fastest kernel."""
    import torch

    rows = [
        (i, k, k.cost_features(p, traits), t)
        for i, (p, traits, times) in enumerate(cases)
        for k, t in times.items()
    ]
    rows.sort(key=lambda row: row[1].cost_key)
    case, measured = (
        torch.tensor([row[0] for row in rows]),
        torch.tensor([row[3] for row in rows]).log(),
    )
    least = torch.full((len(cases),), torch.inf).scatter_reduce(0, case, measured, "amin")
    loss_of_choice = measured - least[case]

    models = {}
    for key, members in itertools.groupby(rows, key=lambda row: row[1].cost_key):
        _, kernels, all_features, times = zip(*members, strict=True)
        columns = sorted(
            {
                (resource, name)
                for features in all_features
                for resource in features
                for name in features[resource]
            }
        )
        counts = torch.tensor(
            [[float(features[r].get(name, 0)) for r, name in columns] for features in all_features]
        )
        resources = ["serial", *sorted({r for r, _ in columns} - {"serial"})]
        owner = torch.tensor([[float(r == resource) for resource in resources] for r, _ in columns])
        shares = counts / torch.tensor(times)[:, None]
        usual = shares.sum(0) / (shares > 0).sum(0).clamp(min=1)
        logs = (0.12 / usual.clamp(min=1e-9)).clamp(max=1).log()
        if only:
            logs = torch.tensor([kernels[0].coefficients[key][name] for _, name in columns]).log()
        free = torch.tensor([bool(re.search(only, f"{key}.{name}")) for _, name in columns])
        logs.requires_grad_().register_hook(free.mul)
        models[key] = columns, counts, owner, logs

    def predict():
        parts = [(counts * logs.exp()) @ owner for _, counts, owner, logs in models.values()]
        return torch.cat(
            [part[:, 0] + costs.soft_maximum([1e-6, *part[:, 1:].T]) for part in parts]
        ).log()

    optimiser = torch.optim.Adam([model[-1] for model in models.values()], 0.08)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, steps)
    for step in range(steps):
        predicted = predict()
        lowest = torch.full_like(least, torch.inf).scatter_reduce(
            0, case, predicted.detach(), "amin"
        )
        odds = ((lowest[case] - predicted) * 30).exp()
        chance = odds / torch.zeros_like(least).index_add(0, case, odds)[case]
        error = torch.nn.functional.smooth_l1_loss(predicted, measured, reduction="none", beta=0.1)
        regret = (chance * loss_of_choice).sum() / len(cases)
        loss = (error / (1 + 3 * loss_of_choice)).mean() + regret * (step > steps // 2)
        optimiser.zero_grad(), loss.backward(), optimiser.step(), schedule.step()

    chosen = torch.zeros_like(least).scatter_reduce(
        0, case, loss_of_choice * (predicted == lowest[case]), "amax"
    )
    mean, worst = chosen.mean().exp(), chosen.max().exp()
    print(f"{len(cases)} cases: the choice takes {mean:.3f} times the best, at worst {worst:.2f}")
    return {
        key: {
            name: float(f"{coefficient:.3g}")
            for (_, name), coefficient in zip(columns, logs.exp().tolist(), strict=True)
        }
        for key, (columns, _, _, logs) in models.items()
    }


def save(module, found):
    """Rewrite the coefficients module with the values in `found`, as many on a line as fit."""
    lines = [f'"""{module.__doc__}"""', "", "COEFFICIENTS = {"]
    for key, table in sorted((module.COEFFICIENTS | found).items()):
        lines += [f'    "{key}": {{', "       "]
        for item in (f' "{name}": {coefficient},' for name, coefficient in table.items()):
            lines += ["       "] * (len(lines[-1] + item) > 100)
            lines[-1] += item
        lines.append("    },")
    Path(module.__file__).write_text("\n".join([*lines, "}  # fmt: skip", ""]))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("action", choices=["measure", "fit"])
    parser.add_argument("device")
    parser.add_argument("file", type=Path)
    parser.add_argument("--seconds", type=float, default=300)
    parser.add_argument("--only", default="", metavar="PATTERN")
    options = parser.parse_args()
    if options.action == "measure":
        measure(options.device, options.file, options.seconds)
    else:
        module = importlib.import_module(
            f"opkernels._kernels.conv.{options.device.partition(':')[0]}.coefficients"
        )
        save(module, fit(list(load(options.file)), options.only))
