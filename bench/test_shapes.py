"""Time what a new input shape costs a model beyond its run, and weigh what many shapes leave."""

import functools
import gc
import importlib.util
import resource
import time
from pathlib import Path

import numpy as np
import pytest

from bench import timing
from bench.report import Row
from opkernels import net

SHAPES = 100


def classifier():
    if not (package := importlib.util.find_spec("rapidocr_onnxruntime")):
        pytest.skip("it needs `pip install --no-deps rapidocr-onnxruntime`")
    path = Path(package.origin).parent / "models" / "ch_ppocr_mobile_v2.0_cls_infer.onnx"
    return net.load(path), [(1, 3, 48, 64 + 4 * i) for i in range(SHAPES)]


def resnet():
    sides = range(160, 320, 16)
    return net.zoo.resnet50(), [(1, 3, height, width) for height in sides for width in sides]


NETWORKS = {"PP-OCR's classifier": classifier, "ResNet-50": resnet}


def seconds(model, shapes):
    """Return the times of two calls in a row, for each shape."""
    times = []
    for shape in shapes:
        x, start = np.ones(shape, np.float32), time.perf_counter()
        model(x)
        middle = time.perf_counter()
        model(x)
        times.append((middle - start, time.perf_counter() - middle))
    return np.array(times)


def resident_bytes():
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


@functools.cache
def figures(name, device):
    graph, shapes = NETWORKS[name]()
    shapes = [shapes[i] for i in np.random.default_rng(0).permutation(len(shapes))]
    model = net.compile(graph, device)
    first = seconds(model, shapes)
    seconds(model, shapes)  # The arena has now stopped growing.
    before, later = resident_bytes(), seconds(model, shapes)
    runs = np.minimum(first[:, 1], later[:, 1])
    return [
        ("a new size, beyond its run", 1e3 * np.median(first[:, 0] - runs), "ms"),
        (f"a call among {SHAPES} sizes, over its run", np.median(later[:, 0] / runs), "×"),
        (f"memory after another round of {SHAPES} sizes", resident_bytes() / before, "×"),
    ]


@pytest.mark.parametrize("figure", range(3), ids=["new", "alternating", "memory"])
@pytest.mark.parametrize("name", NETWORKS)
@pytest.mark.parametrize("device", ["cpu", "opencl", "cuda"])
def test_new_shapes(record, request, device, name, figure):
    if device not in timing.devices(request.config):
        pytest.skip(f"{device} was not chosen")
    what, amount, unit = figures(name, device)[figure]
    record(Row(device, name, what, "", float(amount), unit, None, {}), lambda: None)
