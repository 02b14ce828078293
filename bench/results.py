"""This module saves results in one file per device, in which a suite replaces its last run."""

import datetime
import importlib.metadata
import json
import platform
import re
import subprocess
from pathlib import Path
from typing import NamedTuple

import opkernels
from bench.report import Row
from opkernels._runtime import discovery

FOLDER = Path(__file__).with_name("results")
VERSION = 1
PACKAGES = [
    "numba", "pyopencl", "cupy", "torch", "onnxruntime", "openvino", "ncnn", "opencv", "scipy",
    "pillow",
]  # fmt: skip


class Board(NamedTuple):
    """A board holds the saved results of one device."""

    label: str
    hardware: str
    suites: dict  # name -> {"date", "commit", "software", "rows"}

    @property
    def path(self):
        return FOLDER / f"{re.sub('[^a-z0-9]+', '-', self.label.lower())}.json"

    def rows(self, suite):
        return [Row(*fields) for fields in self.suites.get(suite, {}).get("rows", ())]

    def save(self, suite, rows, software):
        today, rows = datetime.date.today().isoformat(), list(map(_rounded, rows))
        self.suites[suite] = {
            "date": today,
            "commit": _commit(),
            "software": software,
            "rows": rows,
        }
        text = json.dumps({"version": VERSION, **self._asdict()})
        FOLDER.mkdir(exist_ok=True)
        draft = self.path.with_suffix(".new")
        draft.write_text(text.replace('["', '\n["') + "\n")  # Put each row on its own line.
        draft.replace(self.path)


def _rounded(value):
    if isinstance(value, dict):
        return {name: _rounded(item) for name, item in value.items()}
    if isinstance(value, tuple):
        return list(map(_rounded, value))
    return float(f"{value:.4g}") if isinstance(value, float) else value


def load(path):
    try:
        fields = json.loads(path.read_text())
        if (version := fields["version"]) != VERSION:
            raise SystemExit(f"{path} has format {version}, and this reads {VERSION}")
        board = Board(*map(fields.__getitem__, Board._fields))
        for suite in board.suites:
            board.rows(suite)
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise SystemExit(f"{path} is damaged: {error!r}") from None
    return board


def saved():
    return sorted(
        map(load, FOLDER.glob("*.json")),
        key=lambda board: ("cores" not in board.label, board.label),
    )


def sort_of(name):
    device = discovery.find(name)
    if device.kind == "opencl":
        return "opencl cpu" if device.traits.is_cpu else "opencl gpu"
    return device.kind


def board_for(name):
    """Return the board of a local device, with any results that are already saved for it."""
    import cpuinfo

    device = discovery.find(name)
    cores = device.traits.processors if device.kind == "opencl" else opkernels.get_num_threads()
    brand = re.sub(r"\((R|TM)\)", "", cpuinfo.get_cpu_info()["brand_raw"])
    model = discovery.find("cpu").model
    host = f"{brand} ({model})"
    if device.is_cpu:
        label, hardware = (
            f"{cores} {model.partition(',')[0].removesuffix('-server')} cores",
            f"{cores} cores of {host}",
        )
        label += ", OpenCL" * (device.kind == "opencl")
        hardware += f", through {device.handle.platform.name}" if device.kind == "opencl" else ""
    else:
        card = device.description.partition(",")[0]
        short = re.sub(r"^NVIDIA | \d+GB.*", "", card)
        label = f"{short}, {'CUDA' if device.kind == 'cuda' else 'OpenCL'}"
        hardware = f"{card}, beside {host}"
    board = Board(label, hardware, {})
    before = load(board.path) if board.path.exists() else board
    if before.hardware != hardware:
        raise ValueError(f"{board.path} holds results for {before.hardware}: move it away first")
    return before


def software(name):
    device, versions = discovery.find(name), {"Python": platform.python_version()}
    # cupy-cuda13x is CuPy, but numba-cuda is not Numba: the shortest name comes first.
    for package in sorted(importlib.metadata.distributions(), key=lambda found: len(found.name)):
        if (stem := package.name.lower().partition("-")[0]) in PACKAGES:
            versions.setdefault(stem, package.version)
    if device.kind == "opencl":
        versions["OpenCL driver"] = device.handle.driver_version.split()[0]
    if device.kind == "cuda":
        import cupy
        import torch

        versions["CUDA"] = "{}.{}".format(*divmod(cupy.cuda.runtime.driverGetVersion() // 10, 100))
        versions["cuDNN"] = str(torch.backends.cudnn.version())
    return versions


def _commit():
    """Return the checkout's commit, with a mark if its code is edited, or None outside a clone."""

    def git(*arguments):
        command = ["git", "-C", Path(__file__).parents[1], *arguments]
        return subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL).strip()

    try:
        # A run itself rewrites the results and the pages.
        edits = git("status", "--porcelain", ":!bench/results", ":!docs", ":!*.md")
        return git("rev-parse", "--short=7", "HEAD") + "-dirty" * bool(edits)
    except (OSError, subprocess.CalledProcessError):
        return None
