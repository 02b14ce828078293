"""Fit the cost coefficients of CUDA or of an OpenCL schedule to kernel timings on a device.

    python -m bench.fit_device_costs measure DEVICE FILE --seconds 300   # adds to the file
    python -m bench.fit_device_costs fit DEVICE FILE                     # rewrites coefficients.py

The layers are random, and for CUDA also drawn from conv_layers.csv, in each dtype and precision and
at several batch sizes. Run the fit twice: on a GPU, Winograd's cost features include the predicted
cost of a GEMM, which the first fit changes.
"""

import argparse
import functools
import importlib
import itertools
import pickle
import random
import time
from pathlib import Path

import numpy as np

import opkernels
from bench import fit_costs, layers, timing
from opkernels._core.kernel import supporting
from opkernels._kernels.conv import costs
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
        return layer.make(rng.choice([1, 8, 64]), dtype, layout, precision=precision)
    if device.traits.is_cpu:
        sizes, dtype, layout = fit_costs.random_layer(np.random.default_rng(rng.getrandbits(32)))
        return layers.Layer(**sizes).make(1, dtype, layout)
    layer, layout = random_layer(rng)
    return layer.make(rng.choice([1, 1, 4, 8, 16]), dtype, rng.choice([layout] * 4 + ["NCHW"]))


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


def microseconds(plans, x, device, repeats):
    """Time each plan, in microseconds. On a GPU the time excludes the host's overhead."""
    if device.kind == "opencl" and timing.is_gpu(device.name):
        src = timing.profiled(x, device)
    else:
        src = opkernels.to_device(x, device.name)
    out = next(iter(plans.values()))(src)
    calls = {variant: functools.partial(plan, src, out=out) for variant, plan in plans.items()}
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
        times = microseconds(plans, x, device, int(np.clip(150 / min(variants.values()), 2, 12)))
        with file.open("ab") as stream:
            stream.write(pickle.dumps((p, device.traits, times)))


def load(file):
    with file.open("rb") as stream:
        while stream.peek(1):
            yield pickle.load(stream)


def fit(cases, steps=1500):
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
        all_features, times = zip(*((features, t) for _, _, features, t in members), strict=True)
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
        models[key] = (
            columns,
            counts,
            owner,
            (0.12 / usual.clamp(min=1e-9)).clamp(max=1).log().requires_grad_(),
        )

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
    if "patch" in found:  # "planes" is not fitted: see the docstring of cuda/coefficients.py.
        found["patch"]["planes"] = module.COEFFICIENTS["patch"]["planes"]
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
    options = parser.parse_args()
    if options.action == "measure":
        measure(options.device, options.file, options.seconds)
    else:
        module = importlib.import_module(
            f"opkernels._kernels.conv.{options.device.partition(':')[0]}.coefficients"
        )
        save(module, fit(list(load(options.file))))
