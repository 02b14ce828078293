"""A layout means the same to the host's packer and to a device's."""

import numpy as np

from opkernels._core import dtypes
from opkernels._core.tensor import TensorSpec
from opkernels._kernels.conv import layout, live
from opkernels._kernels.conv.layout import Layout
from opkernels._runtime import discovery


def shuffled(rng, count, shape):
    """Return a table of `shape` that has each of `count` entries once, and padding elsewhere."""
    return rng.permutation(layout.padded(np.arange(count), int(np.prod(shape)))).reshape(shape)


def test_the_host_follows_the_definition(rng, monkeypatch):
    monkeypatch.setattr(layout, "CACHED", 1)
    matrix, rows, depth = rng.random((21, 19), "f"), *(
        shuffled(rng, *table) for table in [(21, (4, 2, 4)), (19, (3, 2, 4))]
    )  # fmt: skip
    rows[2] = layout.PADDING
    bordered = np.pad(matrix, (0, 1))
    wanted = bordered[rows[:, None, None, :, None, :, None], depth[:, None, None, :, None]]
    for order in "CF":
        assert np.array_equal(Layout(rows, depth).pack(np.array(matrix, order=order)), wanted)


def assert_packs_as_the_host(device, rng, rows, depth, dtype, parts, rounding):
    packing = Layout(shuffled(rng, 27, rows), shuffled(rng, 19, depth), dtype, parts)
    stored = rng.standard_normal((19, 27), "f")
    stored[0, :5] = np.inf, np.nan, 3.4028e38, 1e-40, -0.0
    there, at = device.upload(stored), packing._replace(depth=27 * packing.depth)
    launch = live.packer(at, TensorSpec.of(stored), dtypes.of(rounding), device)
    packed = device.empty(packing.shape, np.dtype(dtype), there)
    launch.bind(there, packed, device.workspace(launch.workspace + 1, there))()
    with np.errstate(over="ignore"):
        wanted = packing.pack(stored.T.astype(rounding))
    assert np.array_equal(device.download(packed), wanted, equal_nan=True)


def test_a_device_packs_panels(device, rng):
    with (found := discovery.find(device)).selected():
        assert_packs_as_the_host(found, rng, (3, 1, 10), (20, 1, 1), "float32", 0, "float16")


def test_the_cpu_packs_pairs_in_chunks(rng, monkeypatch):
    monkeypatch.setattr(live.pack, "MAX_COLUMNS", 8)
    cpu = discovery.find("cpu")
    assert_packs_as_the_host(cpu, rng, (1, 2, 20), (5, 2, 2), "bfloat16", 0, "bfloat16")
