"""The fusions that only CUDA has give the reference's results on an emulated card."""

import pytest

from tests.net.test_fusion import assert_fused, dense_block, inverted_residual, sigmoid_block

pytestmark = pytest.mark.parametrize("card", [80], indirect=True)


@pytest.mark.parametrize("block", [dense_block, sigmoid_block])
def test_prologues(card, block):
    assert_fused("cuda", block, "float16")


def test_an_inverted_residual(card):
    body = assert_fused("cuda", inverted_residual, "float16", ["conv2d"] * 4)
    assert body[0].problem.expansion == (16, "silu")
    assert body[0].problem.means == "float16"
