"""The checker passes on Arm, under QEMU. That shows results, and not speed."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import opkernels

ALL = bool(os.environ.get("OPKERNELS_TEST_ALL"))
SAMPLE = [
    "float32:gemm_neon_6x16|winograd_4x4_3x3|direct_depthwise_3s1",
    "any:cvt_color_vector|resample_narrow|strided_byte_vectors",
]


@pytest.mark.long
@pytest.mark.parametrize(
    ("processor", "features", "inputs", "kernels"),
    [
        ("cortex-a72", "+neon", "int16", ["any:.*"] if ALL else SAMPLE),
        ("neoverse-n1", "+neon,+dotprod", "int8", ["uint8:gemm.*"] * ALL),
        pytest.param(
            "max,sve=off",
            "+neon,+dotprod,+i8mm",
            "uint8",
            ["uint8:gemm.*"],
            marks=pytest.mark.exhaustive,
        ),
    ],
    ids=["plain", "dotprod", "i8mm"],
)
def test_the_checker_passes(processor, features, inputs, kernels):
    """`inputs` is the dtype that a quantised GEMM multiplies. QEMU refuses what a core lacks."""
    root = os.environ.get("OPKERNELS_TEST_ARM")
    if not (root and shutil.which("qemu-aarch64")):
        assert not os.environ.get("CI"), "CI must run the Arm tests"
        pytest.skip("needs qemu-aarch64 and OPKERNELS_TEST_ARM")
    package = str(Path(opkernels.__file__).parents[1])
    variables = {
        "NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": features, "OPENBLAS_NUM_THREADS": "1",
        "PYTHONPATH": f"{root}/wheels:{package}", "HOST_PATH": ":".join([package, *sys.path]),
    }  # fmt: skip
    command = ["qemu-aarch64", "-cpu", processor, "-L", root, f"{root}/usr/bin/python3"]
    command += [Path(__file__).with_name("guest.py"), sys.executable, "20" if ALL else "2"]
    done = subprocess.run(
        command + kernels, env=os.environ | variables, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stdout + done.stderr[-4000:]
    assert re.search(rf"sweeper .*'neon', 'uint8', .*'{inputs}'\)", done.stdout)
    assert done.stdout.count("passed") >= sum(each.count("|") + 1 for each in kernels)
