"""Sorts of several stages, and a whole detector with its NMS, run on an emulated card."""

import numpy as np
import pytest

from opkernels import net, testing
from opkernels._kernels.indexing import top_k
from tests.net.test_data_dependent_sizes import assert_same, frame, path  # noqa: F401


@pytest.mark.parametrize(("variant", "k"), [("heap", 5), ("bitonic", 300), ("tree", 1)])
def test_runs_are_merged(card, variant, k):
    (kernel,) = (each for each in testing.kernels("cuda", "top_k") if each.variant == variant)
    case = testing.Case(top_k.Param(k), (1, 9 * top_k.TILE + 5), "float16", nonfinite=True)
    testing.Checker().check(kernel, "cuda", case)


def test_a_detector_with_and_without_detections(card, path):  # noqa: F811
    model, reference = (net.compile(net.load(path), device) for device in ("cuda", "reference"))
    for x in frame(0), frame(0, -9):
        assert_same(model(x), reference(x))
    assert np.shape(model(card.upload(x))["detections"]) == (0, 6)
