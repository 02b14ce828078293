"""Time convolution with a bias on each layer of conv_layers.csv, in direct-algorithm GFLOP/s.

`test_conv2d` runs the untuned choice on every row. `test_algorithm` runs GEMM, Winograd and FFT on
the rows of their own suites.
"""

import functools
import itertools

import numpy as np
import pytest

import opkernels
from bench import clblast, layers, timing
from bench.report import Row
from opkernels import conv2d, conv_fft, conv_gemm, conv_winograd, testing
from opkernels._kernels.conv.accuracy import bound_for
from opkernels._runtime import discovery
from opkernels._runtime.registry import problem_of
from opkernels.conv2d import tuner
from opkernels.conv2d.choice import kernels as conv_kernels

torch = pytest.importorskip("torch", reason='the peers need the "bench" extra')
from bench import conv_peers, roofs  # noqa: E402

ALGORITHMS = {"gemm": conv_gemm, "winograd": conv_winograd, "fft": conv_fft}
# These error bounds are loose, since they only need to show that the peers did the same work.
PEER_BOUNDS = {"float32": 1e-3, "float16": 1e-2, "bfloat16": 2e-2, "uint8": 1e-2}
ARGUMENTS = ("suite", "device", "dtype", "layout", "batch", "activation", "layer")


def pytest_generate_tests(metafunc):
    option, whole = metafunc.config.getoption, metafunc.function is test_conv2d
    rows = [
        layer
        for layer in layers.load()
        if layer.net in (option("net") or [layer.net])
        and (not option("suite") or any(map(layer.in_suite, option("suite"))))
    ]
    cases = itertools.product(
        ["all"] if whole else [s for s in ALGORITHMS if s in (option("suite") or s)],
        timing.devices(metafunc.config),
        option("dtype") or ["float32", "float16", "uint8"],
        option("layout") or ["NHWC"],
        map(int, option("batch") or ([1] if whole else [1, 4, 8])),
        option("activation") or (["relu"] if whole else ["relu", "none"]),
        rows,
    )
    metafunc.parametrize(
        ARGUMENTS,
        [
            pytest.param(*case, id="{}-{}-{}-{}-n{}-{}-{.name}".format(*case))
            for case in cases
            if (whole or case[-1].in_suite(case[0])) and takes(*case[:3])
        ],
    )


@functools.cache
def takes(suite, device, dtype):
    kernels = testing.kernels(device, "conv")
    return any(dtype in k.dtypes and (suite == "all" or k.name.startswith(suite)) for k in kernels)


def test_conv2d(record, request, suite, device, dtype, layout, batch, activation, layer):
    record(*measure(conv2d, request.config, device, dtype, layout, batch, activation, layer))


def test_algorithm(record, request, suite, device, dtype, layout, batch, activation, layer):
    record(
        *measure(ALGORITHMS[suite], request.config, device, dtype, layout, batch, activation, layer)
    )


def measure(operator, config, device, dtype, layout, batch, activation, layer):
    option = config.getoption
    make = functools.partial(
        layer.make,
        batch,
        activation=None if activation == "none" else "relu",
        precision=option("precision"),
    )
    (x, param), on_cuda = make(dtype, layout), device.startswith("cuda")
    on_gpu = timing.is_gpu(device)
    oracle = "cuda" if on_gpu and torch.cuda.is_available() else "cpu"

    def as_nchw(array):
        tensor = conv_peers.tensor(array if on_cuda else opkernels.to_host(array), oracle)
        return tensor.permute(0, 3, 1, 2) if layout == "NHWC" else tensor

    def error(result):
        return float((torch.as_tensor(result, device=oracle) - expected).norm() / expected.norm())

    def chosen(x, param, device=device):
        """Return a call of the kernel that the operator chooses.

        On the CPU the call looks up its plan and allocates its result, as the peers' calls do.
        """
        src = opkernels.to_device(x, device)
        out = operator.op(src, param)  # This untimed call also compiles and packs the weights.
        return functools.partial(operator.op, src, param, out=None if device == "cpu" else out)

    def pinned(names):
        plans = (operator.plan(x.shape, dtype, param, device, kernel=name) for name in names)
        return {
            plan.kernel: functools.partial(plan, call.args[0], **call.keywords) for plan in plans
        }

    def contenders(kernels, prefix):
        named = [kernel for kernel in kernels if kernel.name.startswith(prefix or "")]
        if not any(kernel.name.startswith(prefix or "") for kernel in conv_kernels()):
            pytest.exit(f"no kernel's name starts with {prefix!r}", pytest.ExitCode.USAGE_ERROR)
        try:
            return tuner.contenders(named, p, discovery.find(device))
        except opkernels.UnsupportedError as error:
            if not prefix:
                raise
            pytest.skip(f"{prefix} refuses this row: {error}")

    p = problem_of(param, x.shape, x.dtype)
    choice, *others = contenders(getattr(operator, "_KERNELS", conv_kernels()), option("kernel"))
    versus = contenders(conv_kernels(), option("versus")) if option("versus") else ()
    images, call = as_nchw(x), chosen(x, param)
    expected = conv_peers.exact(images, param)
    ours = pinned([choice]) if option("kernel") else {choice: call}
    ours |= pinned(others if option("best_kernel") else ())
    rivals = pinned(versus)
    for name, run in (ours | rivals).items():
        if (out := call.keywords["out"]) is not None:
            out.set(np.full(out.shape, 1 if p.quantised else np.nan, dtype))
        bound, _ = bound_for(p, name)
        assert error(as_nchw(run())) <= (0 if dtype == "uint8" else bound), name

    # Where the peers lack a dtype, the baseline is opkernels in the next wider dtype.
    baselines, peers = {}, {}
    if device.startswith("opencl") and not on_gpu:
        baselines["our Numba"] = chosen(x, param, "cpu")
    if on_cuda and dtype == "uint8":
        baselines["our float16"] = chosen(*make("float16", layout))
    elif not on_cuda and dtype != "float32" and (on_gpu or dtype == "float16"):
        baselines["our float32"] = chosen(*make("float32", layout))
    elif not option("no_peers") and on_gpu and not on_cuda:
        peers = clblast.peers(images.cpu().numpy(), param, expected.shape, device)
    elif not option("no_peers"):
        peers = (conv_peers.on_cuda if on_cuda else conv_peers.on_cpu)(images, param)
    if layout == "NCHW":
        baselines["our NHWC"] = chosen(*make(dtype, "NHWC"))
    variants = {
        (peer, i): variant for peer, each in peers.items() for i, variant in enumerate(each)
    }
    for name, (_, result) in variants.items():
        assert error(result()) < PEER_BOUNDS["float16" if p.precision == "fast" else dtype], name

    theirs = {name: run for name, (run, _) in variants.items()}
    if on_cuda:
        times = timing.replay(ours | rivals | baselines | theirs)
    elif on_gpu:
        times = timing.queued(ours | rivals | baselines | theirs, device)
    else:
        waited = {
            name: run if name == "our Numba" else timing.finished(run, device)
            for name, run in (ours | rivals | baselines).items()
        }
        times = timing.race(waited | theirs)
    against = {peer: min(times[name] for name in variants if name[0] == peer) for peer in peers}
    against |= {name: times[name] for name in baselines}
    if rivals:
        against[f"our {option('versus')}"] = min(times[name] for name in rivals)
    if option("best_kernel"):
        against = {"our untuned choice": times[choice]} | against

    best = min(ours, key=times.get)
    remarks = {
        operator.__name__.removeprefix("opkernels."): operator is not conv2d,
        "TF32": p.precision == "fast",
        "NCHW": layout == "NCHW",
        "no ReLU": activation == "none",
        "held out": layer.in_suite("held_out"),
    }
    chosen_nets = [" and ".join(option("net"))] if option("net") else []
    row = Row(
        device=device,
        group=", ".join([dtype, f"batch {batch}", *chosen_nets, *filter(remarks.get, remarks)]),
        name=layer.name,
        kernel=best,
        amount=layer.flops(batch) / 1e9,
        unit="GFLOP/s",
        seconds=times[best],
        peers=against,
        roof=roofs.peak(on_gpu, dtype, p.precision),
    )
    return row, timing.finished(ours[best], device)
