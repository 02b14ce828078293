"""A long CPU launch is cut into native calls, between which Python sees Ctrl-C."""

import numpy as np
import pytest

from opkernels import lrn, pool, resize, softmax
from opkernels._backends.cpu import threads as pool_of_threads


def native_calls(operator, shape, param):
    """Counts them in a recording, as a model would run them. No memory is touched."""
    launch, blank = operator.plan(shape, "float32", param)._launch, np.zeros((1, 1), "f")
    run = pool_of_threads.joined(launch.bind(blank, blank, np.empty(launch.workspace + 1, "u1")))
    return len(list(pool_of_threads._leaf_steps(run)))


@pytest.mark.parametrize(
    ("operator", "shape", "param", "least"),
    [
        (pool, (1, 1, 1024, 1024), pool.Param("max", 101, stride=1), 100),
        (pool, (1, 101, 1024, 1024), pool.Param("max", 101, stride=1, layout="NHWC"), 8),
        (pool, (1, 32, 8192, 8192), pool.Param("average"), 16),
        (softmax, (64, 1 << 25), softmax.Param(), 32),
        (lrn, (1, 8192, 16, 16), lrn.Param(8191), 8),
        (resize, (8, 8192, 8192, 1), resize.Param((16, 16), method="area"), 4),
    ],
)
def test_a_long_launch_is_sliced_and_a_short_one_is_not(threads, operator, shape, param, least):
    threads(2)
    assert native_calls(operator, shape, param) >= least
    assert native_calls(pool, (1, 64, 112, 112), pool.Param("max", 3, stride=2)) <= 2


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
def test_a_row_that_is_split_among_tasks(rng, layout):
    x = rng.standard_normal((1, 19, 102, 160), np.float32)
    rows = np.lib.stride_tricks.sliding_window_view(x, 101, 2).max(-1)
    expected = np.lib.stride_tricks.sliding_window_view(rows, 101, 3).max(-1)
    axes = ["NCHW".index(axis) for axis in layout]
    y = pool.op(x.transpose(axes), pool.Param("max", 101, stride=1, layout=layout))
    assert np.array_equal(y, expected.transpose(axes))
