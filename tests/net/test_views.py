"""A layer reads a slice in place, with a pixel stride that is not its channel count."""

import numpy as np
import pytest

from opkernels import net


@pytest.mark.parametrize(("size", "dilation"), [(3, 1), (2, 2)])
def test_a_depthwise_layer_reads_a_slice(device, rng, error, size, dilation):
    builder = net.Builder()
    half = builder.input("x", (1, 8, 9, 12)).conv("wide", 64).slice(32, 64)
    graph = builder.graph(half.conv("depthwise", 32, size, dilation=dilation, groups=32))
    x = rng.standard_normal((1, 8, 9, 12), np.float32)
    assert error(net.compile(graph, device)(x), net.compile(graph, "reference")(x)) < 1e-5
