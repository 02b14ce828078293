"""Params, graphs and models travel to other processes."""

import copy
import importlib
import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import skimage.data

from opkernels import conv2d, functional, net
from opkernels.net.formats import hub

W = np.ones((2, 2, 1, 1))
MAPS, IMAGE = np.arange(32, dtype=np.float32).reshape(1, 2, 4, 4), np.ones((4, 4, 3), np.uint8)
CALLS = {
    "conv2d": (MAPS, W), "conv_transpose": (MAPS, W), "dense": (MAPS, np.ones((3, 4))),
    "cvt_color": (IMAGE, "RGB2YUV_NV12"), "resize": (IMAGE, (2, 2)), "preprocess": (IMAGE, (2, 2)),
    "pool": (MAPS, "max", 2), "unpool": ((MAPS, MAPS.astype(int)), 2),
    "interpolate": (MAPS, (8, 8)),
    "softmax": (MAPS,), "lrn": (MAPS,), "elementwise": (MAPS, ("clip", 1, 5)),
    "concat": ((MAPS, MAPS), 1), "slice": (MAPS, np.s_[:, 1:]), "pad": (MAPS, [(1, 0)] * 4),
    "transpose": (MAPS, (3, 2, 1, 0)), "depth_to_space": (MAPS.reshape(1, 8, 2, 2), 2),
}  # fmt: skip


@pytest.mark.parametrize("name", CALLS)
def test_every_param_pickles_after_use(name):
    package, (src, *arguments) = importlib.import_module(f"opkernels.{name}"), CALLS[name]
    wanted = package.op(src, param := package.Param(*arguments), "reference")
    op, arrived = pickle.loads(pickle.dumps((package.op, param)))
    assert np.array_equal(op(src, arrived, "reference"), wanted)


def test_functions_pickle_and_a_plan_says_what_does():
    assert pickle.loads(pickle.dumps(functional.conv2d)) is functional.conv2d
    with pytest.raises(TypeError, match="send its Param"):
        pickle.dumps(conv2d.plan(MAPS.shape, "float32", conv2d.Param(W), "reference"))


def test_a_model_arrives_with_its_settings(small, rng, device, python, tmp_path):
    x = rng.standard_normal((2, 3, 20, 24), np.float32)
    model = net.compile(small, device, outputs="logits", method="gemm", memory_limit=1 << 24)
    y = model(x)
    assert np.array_equal(copy.deepcopy(model)(x), y)
    (tmp_path / "sent").write_bytes(pickle.dumps((model, x, y)))
    program = f"""
import pickle, numpy as np
model, x, y = pickle.load(open({str(tmp_path / "sent")!r}, "rb"))
print(np.array_equal(model(x), y), any(a.flags.writeable for a in model.graph.constants.values()))
"""
    assert python(program) == "True False"


@pytest.mark.long
def test_the_example_classifies_a_folder_on_a_dask_cluster(tmp_path):
    try:
        importlib.import_module("dask.distributed"), hub.folder_of("microsoft/resnet-50")
    except (ImportError, OSError):
        if os.environ.get("CI"):
            raise
        pytest.skip("needs Dask and microsoft/resnet-50")
    for name in "chelsea.png", "coffee.png":
        shutil.copy(Path(skimage.data.data_dir, name), tmp_path)
    (tmp_path / "torn.jpg").write_bytes(b"\xff\xd8")
    root = Path(__file__).parents[2]
    done = subprocess.run(
        [sys.executable, root / "examples/classify_with_dask.py", tmp_path],
        capture_output=True, text=True, timeout=300, check=False,
        env=os.environ | {"OPKERNELS_NUM_THREADS": "2"},
    )  # fmt: skip
    assert done.returncode == 0, done.stderr
    cat, coffee, torn = done.stdout.splitlines()
    assert " cat" in cat
    assert coffee.startswith("coffee.png: espresso")
    assert torn.startswith("torn.jpg: cannot be read")
