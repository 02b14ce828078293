"""The saved results: a file for each device, in which a suite replaces its own last run."""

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
from opkernels.runtime import discovery

FOLDER = Path(__file__).with_name("results")
VERSION = 1
PACKAGES = [
    "numba", "pyopencl", "cupy", "torch", "onnxruntime", "openvino", "ncnn", "opencv", "scipy",
    "pillow",
]  # fmt: skip


class Board(NamedTuple):
    """One device's."""

    label: str
    hardware: str
    software: dict  # name -> version
    suites: dict  # name -> {"date", "commit", "rows"}

    @property
    def path(self):
        return FOLDER / f"{re.sub('[^a-z0-9]+', '-', self.label.lower())}.json"

    def rows(self, suite):
        return [Row(*fields) for fields in self.suites.get(suite, {}).get("rows", ())]

    def save(self, suite, rows):
        today = datetime.date.today().isoformat()
        self.suites[suite] = {"date": today, "commit": _commit(), "rows": rows}
        text = json.dumps({"version": VERSION, **self._asdict()})
        text = re.sub(r"\d+\.\d{6,}(e-\d+)?", lambda number: f"{float(number[0]):.4g}", text)
        FOLDER.mkdir(exist_ok=True)
        self.path.write_text(text.replace('["', '\n["') + "\n")  # a row on each line


def load(path):
    fields = json.loads(path.read_text())
    if (version := fields.pop("version")) != VERSION:
        raise SystemExit(f"{path} has format {version}, and this reads {VERSION}")
    return Board(**fields)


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
    """For a device of this machine, with the suites that it has run before."""
    import cpuinfo

    device, software = discovery.find(name), {"Python": platform.python_version()}
    for package in importlib.metadata.distributions():
        if (stem := package.name.lower().partition("-")[0]) in PACKAGES:
            software.setdefault(stem, package.version)
    cores = device.traits.processors if device.kind == "opencl" else opkernels.get_num_threads()
    brand = re.sub(r"\((R|TM)\)", "", cpuinfo.get_cpu_info()["brand_raw"])
    model = discovery.find("cpu").model
    host = f"{brand} ({model})"
    if device.kind == "opencl":
        software["OpenCL driver"] = device.handle.driver_version.split()[0]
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
    if device.kind == "cuda":
        import cupy
        import torch

        software["CUDA"] = "{}.{}".format(*divmod(cupy.cuda.runtime.driverGetVersion() // 10, 100))
        software["cuDNN"] = str(torch.backends.cudnn.version())
    board = Board(label, hardware, dict(sorted(software.items(), key=lambda i: i[0].lower())), {})
    before = load(board.path) if board.path.exists() else board
    if before.hardware != hardware:
        raise ValueError(f"{board.path} is of {before.hardware}: move it away first")
    return board._replace(suites=before.suites)


def _commit():
    """None outside a clone."""
    command = ["git", "-C", FOLDER.parent, "rev-parse", "--short", "HEAD"]
    try:
        return subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL).strip()
    except (OSError, subprocess.CalledProcessError):
        return None
