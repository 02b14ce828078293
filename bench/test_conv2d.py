"""conv2d with a bias and ReLU on each layer of the table, in GFLOP/s of the direct algorithm."""

import contextlib
import functools
import itertools

import pytest

import opkernels
from bench import layers, timing
from bench.report import Row
from opkernels import conv2d, testing

torch = pytest.importorskip("torch", reason='the peers need the "bench" extra')
from bench import conv_peers  # noqa: E402

BOUNDS = {"float32": 3e-6, "float16": 1e-3}
PEER_BOUNDS = {"float32": 1e-3, "float16": 1e-2}  # enough to show that they did the same work


def pytest_generate_tests(metafunc):
    option = metafunc.config.getoption
    rows = [
        layer
        for layer in layers.load()
        if layer.net in (option("net") or [layer.net])
        and (not option("suite") or any(map(layer.in_suite, option("suite"))))
    ]
    targets = [
        (device, dtype)
        for device in timing.devices(metafunc.config)
        for dtype in option("dtype") or BOUNDS
        if any(dtype in kernel.dtypes for kernel in testing.kernels(device, "conv"))
    ]
    combinations = itertools.product(
        targets, option("layout") or ["NHWC"], option("batch") or [1], rows
    )
    metafunc.parametrize(
        ("device", "dtype", "layout", "batch", "layer"),
        [
            pytest.param(
                *target,
                layout,
                int(batch),
                layer,
                id=f"{'-'.join(target)}-{layout}-n{batch}-{layer.name}",
            )
            for target, layout, batch, layer in combinations
        ],
    )


def test_conv2d(record, request, device, dtype, layout, batch, layer):
    x, param = layer.make(batch, dtype, layout)
    on_cuda = device.startswith("cuda")

    def as_nchw(array):
        if on_cuda:
            tensor = torch.as_tensor(array, device="cuda")
        else:
            tensor = torch.from_numpy(opkernels.to_host(array))
        return tensor.permute(0, 3, 1, 2) if layout == "NHWC" else tensor

    def error(result):
        return float((result - expected).norm() / expected.norm())

    images, src = as_nchw(x), opkernels.to_device(x, device)
    expected = conv_peers.exact(images, param)
    chosen = conv2d.plan(x.shape, dtype, param, device)
    # On the CPU we pay for what the peers pay for: finding the plan, and a new result.
    out = None if device == "cpu" else chosen(src)
    ours = {chosen.kernel: functools.partial(conv2d.op, src, param, out=out)}
    if request.config.getoption("best_kernel"):
        for kernel in testing.kernels(device, "conv"):
            with contextlib.suppress(opkernels.UnsupportedError):
                plan = conv2d.plan(x.shape, dtype, param, device, kernel=kernel.name)
                ours.setdefault(kernel.name, functools.partial(plan, src, out=out))
    for name, call in ours.items():
        if out is not None:
            out.fill(float("nan"))
        assert error(as_nchw(call())) < BOUNDS[dtype], name

    peers = (conv_peers.on_cuda if on_cuda else conv_peers.on_cpu)(images, param)
    ways = {(peer, i): way for peer, each in peers.items() for i, way in enumerate(each)}
    for name, (_, result) in ways.items():
        assert error(result()) < PEER_BOUNDS[dtype], name
    theirs = {name: call for name, (call, _) in ways.items()}
    if on_cuda:
        times = timing.replay(ours | theirs)
    else:
        times = timing.race(
            {name: timing.finished(call, device) for name, call in ours.items()} | theirs
        )

    best = min(ours, key=times.get)
    row = Row(
        group=f"conv2d, {device}, {dtype}, {layout}, batch {batch}",
        name=layer.name,
        kernel=best,
        amount=layer.flops(batch) / 1e9,
        unit="GFLOP/s",
        seconds=times[best],
        peers={peer: min(t for name, t in times.items() if name[0] == peer) for peer in peers},
        others={name: times[name] for name in ours if name != best},
    )
    if len(ours) > 1:
        row.peers["our cost model's choice"] = times[chosen.kernel]
    record(row, timing.finished(ours[best], device))
