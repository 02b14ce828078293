"""Compile kernels ahead of their first use, for example in a container image.

  opkernels warm                                  the usual kernels, in float32 on the CPU
  opkernels warm YUV2BGR_YUY2 conv --dtype uint8  a colour mode, and every convolution of bytes
  opkernels warm model.onnx --source NV12         what one model needs, from a camera's frame on

The compiled code goes to OPKERNELS_CACHE_DIR, or to the default cache folder. It is valid for this
kind of processor or GPU.
"""

import argparse
import concurrent.futures
import multiprocessing
import os
import time
from collections.abc import Iterator

import opkernels
from opkernels._backends.cpu import compiler
from opkernels._core import cache
from opkernels._core.dtypes import FLOATS, UINT8
from opkernels._kernels.pixels import formats
from opkernels._runtime import discovery
from opkernels.cli import models, warm_up_jobs
from opkernels.cli.warm_up_jobs import WarmUpJob
from opkernels.cvt_color import modes

GROUPS = ("conv", "operators", "images")
MAX_JOBS = 8  # Each process takes half a gigabyte of memory.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "what", nargs="*", metavar="WHAT",
        help=f"{', '.join(GROUPS)} (default: all three), a colour mode, or {models.MODEL_HELP}",
    )  # fmt: skip
    add("--device", action="append", help="cpu, opencl or cuda; may be repeated (default: cpu)")
    add(
        "--dtype", action="append", choices=(*FLOATS, UINT8),
        help="may be repeated (default: float32)",
    )  # fmt: skip
    add(
        "--source", action="append", metavar="FORMAT",
        help="the format of frames to preprocess; may be repeated (default: RGB and NV12)",
    )  # fmt: skip
    add(
        "--batch",
        action="append",
        type=int,
        help="a model's batch size; may be repeated (default: its own)",
    )
    add("--size", metavar="N|WIDTHxHEIGHT", help="a model's input size (default: its own)")
    models.add_graph_arguments(parser)


def run(options: argparse.Namespace) -> int:
    if not cache.is_writable(folder := cache.directory()):
        where = f"cannot write to {folder}" if folder else "there is no home folder"
        raise OSError(f"{where}: name another with OPKERNELS_CACHE_DIR")
    start, jobs = time.monotonic(), list(_jobs(options))
    for done, name in enumerate(_run_jobs(jobs), 1):
        print(f"[{done}/{len(jobs)}] {name}", flush=True)
    print(f"ready after {time.monotonic() - start:.0f} s; CPU and CUDA code is in {folder}")
    if any(name.startswith("opencl") for name in options.device or ()):
        print("OpenCL code is in the driver's cache: for PoCL, POCL_CACHE_DIR or ~/.cache/pocl")
    return 0


def _jobs(options: argparse.Namespace) -> Iterator[WarmUpJob]:
    dtypes, sources = options.dtype or ["float32"], options.source or ["RGB", "NV12"]
    floats = [dtype for dtype in dtypes if dtype != "uint8"] or ["float32"]
    for source in sources:
        formats.named("--source", source)
    for device in (discovery.find(name).name for name in options.device or ["cpu"]):
        if device == "reference":
            raise ValueError("--device must be cpu, opencl or cuda: the reference compiles nothing")
        if device == "cpu":
            yield warm_up_jobs.THREADS
        for what in options.what or GROUPS:
            if what == "conv":
                yield from warm_up_jobs.convolutions(device, dtypes)
            elif what == "operators":
                yield from warm_up_jobs.operators(device, floats)
            elif what == "images":
                yield from warm_up_jobs.images(device, sources)
            elif mode := _mode(what):
                yield warm_up_jobs.colour(device, mode, options.dtype or ())
            else:
                settings = argparse.Namespace(**vars(options) | {"model": what, "device": device})
                yield from warm_up_jobs.model(settings, floats, sources)


def _mode(what: str) -> str | None:
    """Return the colour mode that `what` names, or None if it may be a model.

    A word that is neither is reported as a misspelt group or mode.
    """
    if os.path.exists(what) or models.is_from_zoo(what) or not what.isidentifier():
        return None
    try:
        return modes.canonical(what)
    except ValueError as error:
        raise ValueError(
            f"{what} is no file, network of the zoo or group ({', '.join(GROUPS)}), and a {error}"
        ) from None


def _run_jobs(jobs: list[WarmUpJob]) -> Iterator[str]:
    """Run the jobs and yield their names. Compilers use one core, so each core gets a process."""
    count = min(opkernels.get_num_threads(), len(jobs), MAX_JOBS)
    if count == 1:
        yield from map(WarmUpJob.perform, jobs)
        return
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(count, context, _work_alone) as pool:
        try:
            yield from pool.map(WarmUpJob.perform, jobs)
        except concurrent.futures.BrokenExecutor:
            raise OSError("a compiler's process was killed: try OPKERNELS_NUM_THREADS=1") from None


def _work_alone() -> None:
    os.environ["OPKERNELS_PROGRESS"] = "0"
    compiler.MAX_HELPERS = 0  # The other jobs have the other cores.
