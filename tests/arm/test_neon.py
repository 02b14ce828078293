"""The checker passes on Arm, under QEMU. That shows results, and not speed."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import opkernels

ALL = bool(os.environ.get("OPKERNELS_TEST_ALL"))
# Each has QEMU's name for it, LLVM's, and its features. QEMU refuses an instruction that it lacks.
PROCESSORS = {
    "plain": ("cortex-a72", "cortex-a72", "+neon"),
    "dotprod": ("neoverse-n1", "neoverse-n1", "+neon,+dotprod"),
    "i8mm": ("max,sve=off", "generic", "+neon,+dotprod,+i8mm"),
}


def under_qemu(processor, examples, dtype, pattern):
    """Returns the names of the kernels that passed."""
    root = os.environ.get("OPKERNELS_TEST_ARM")
    if not (root and shutil.which("qemu-aarch64")):
        assert not os.environ.get("CI"), "CI must run the Arm tests"
        pytest.skip("needs qemu-aarch64 and OPKERNELS_TEST_ARM")
    model, name, features = PROCESSORS[processor]
    package = Path(opkernels.__file__).parents[1]
    variables = {
        "NUMBA_CPU_NAME": name, "NUMBA_CPU_FEATURES": features, "OPENBLAS_NUM_THREADS": "1",
        "PYTHONPATH": f"{root}/wheels:{package}", "HOST_PATH": os.pathsep.join([str(package), *sys.path]),
    }  # fmt: skip
    command = ["qemu-aarch64", "-cpu", model, "-L", root, f"{root}/usr/bin/python3"]
    command += [Path(__file__).with_name("guest.py"), sys.executable, str(examples), dtype, pattern]
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr[-4000:]
    return done.stdout.split()
