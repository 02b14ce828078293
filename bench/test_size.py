"""Measure the disk space that an installation takes. This needs a package index."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from bench.report import Row


@pytest.mark.parametrize("extra", ["", "opencl", "pocl", "cuda13", "cuda12"])
def test_size(record, tmp_path, extra):
    source, target = tmp_path / "source", tmp_path / "installed"
    # Install from a copy, since pip builds inside the source tree.
    left_out = shutil.ignore_patterns(".*", "build", "__pycache__")
    shutil.copytree(Path(__file__).parents[1], source, ignore=left_out)
    wanted = f"{source}[{extra}]" if extra else source
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", "-t", target, wanted], check=True)
    size = sum(path.stat().st_size for path in target.rglob("*") if path.is_file())
    shutil.rmtree(target)
    name = f"with `{extra}`" if extra else "Alone"
    record(Row("cpu", "opkernels", name, "", size / 1e6, "MB", None, {}), lambda: None)
