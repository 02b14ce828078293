"""The first layer of timm/resnet18.a1_in1k on a photograph, against SciPy."""

import os

import numpy as np
import pytest
import scipy.signal

from opkernels import conv2d


@pytest.fixture(scope="module")
def layer(photo):
    """The weights, the normalised photograph, and the exact result for each dtype."""
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file

    try:
        weight = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))[
            "conv1.weight"
        ]
    except OSError as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(f"cannot download the model: {error}")
    image = ((photo[::2, ::2] / 255 - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)).transpose(
        2, 0, 1
    )

    def exact(dtype):
        padded = np.pad(image.astype(dtype).astype(float), ((0, 0), (3, 3), (3, 3)))
        filters = weight.astype(dtype).astype(float)
        return np.array(
            [scipy.signal.correlate(padded, f, "valid", "fft")[0, ::2, ::2] for f in filters]
        )

    return weight, image, {dtype: exact(dtype) for dtype in ("float32", "float16")}


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
def test_within_the_promised_bound(any_device, layer, layout):
    weight, image, exact = layer
    order = ["NCHW".index(axis) for axis in layout]
    bounds = {"float32": 3e-6, "float16": 1e-3}
    for dtype, bound in bounds.items():
        param = conv2d.Param(weight, stride=2, padding=3, layout=layout)
        y = conv2d.op(image.astype(dtype)[None].transpose(order), param, any_device)
        expected = exact[dtype][None].transpose(order)
        assert np.linalg.norm(y - expected) < bound * np.linalg.norm(expected)
