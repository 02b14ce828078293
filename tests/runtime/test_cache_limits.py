"""The caches in memory count bytes."""

import numpy as np

from opkernels import conv2d, conv_fft, functional, pool
from opkernels._backends import host
from opkernels._core import footprint
from opkernels._core import param as params
from opkernels.functional import _layers


def held(root):
    return sum(footprint.blocks(root).values())


def test_plans_with_large_tables(monkeypatch):
    monkeypatch.setattr(params, "BYTES_KEPT", 1 << 20)
    param = pool.Param("max", (1, 101), stride=1)
    for width in range(1000, 1040):
        plan = pool.plan((1, 1, 1, width), "float32", param)
        assert 1 << 20 < held(plan) <= held(param) < 6 * held(plan)
    assert pool.plan((1, 1, 1, width), "float32", param) is plan


def test_packed_weights_are_dropped_but_not_under_a_plan(monkeypatch):
    monkeypatch.setattr(params, "BYTES_KEPT", 0)
    monkeypatch.setattr(params, "LARGE_PLANS_KEPT", 0)
    param, x = conv_fft.Param(np.ones((4, 4, 5, 5))), np.ones((1, 4, 9, 9), "f")
    first = conv_fft.plan(x.shape, x.dtype, param)
    forms = len(param._packed)
    for size in 20, 50, 200:
        conv_fft.plan((1, 4, size, size), x.dtype, param)
        assert len(param._packed) == forms
    assert np.allclose(first(x), 100)


def test_functional_counts_packed_weights(monkeypatch, device):
    monkeypatch.setattr(_layers, "PACKED_BYTES_KEPT", 1 << 20)
    _layers._kept.clear()
    x = np.ones((1, 64, 3, 3), "f")
    for i in range(20):
        weight = np.full((64, 64, 3, 3), i, "f")
        assert (functional.conv2d(x, weight, device=device, method="gemm") == 576 * i).all()
    assert 1 <= len(_layers._kept) <= (1 << 20) // weight.nbytes


def test_a_huge_workspace_is_not_kept(monkeypatch):
    monkeypatch.setattr(host, "WORKSPACE_BYTES_KEPT", 0)
    monkeypatch.setattr(host.CPU, "_local", host._Workspace())
    x = np.ones((1, 8, 9, 9), "f")
    plan = conv2d.plan(x.shape, x.dtype, conv2d.Param(np.ones((8, 8, 3, 3))))
    assert plan.workspace
    assert np.allclose(plan(x), 72)
    assert host.CPU._local.array is None
