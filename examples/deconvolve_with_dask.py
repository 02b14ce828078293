"""Deconvolve a volume that is larger than memory, by Richardson and Lucy's method.

    pip install "dask[array,distributed]"
    python examples/deconvolve_with_dask.py VOLUME.npy PSF.npy RESULT.npy [--device cuda]

Each worker reads and writes its own blocks, so a cluster's workers must all see the files. The
blocks overlap far enough that the result is that of the whole volume at once.
"""

import argparse
import sys
from pathlib import Path

import dask.array as da
import numpy as np
from dask.distributed import Client

import opkernels
from opkernels import signal


def deconvolve(block: np.ndarray, psf: np.ndarray, iterations: int, device: str) -> np.ndarray:
    seen = opkernels.to_device(block, device)
    estimate = seen * 0 + np.float32(0.5)
    for _ in range(iterations):
        blurred = signal.convolve(estimate, psf, "same") + np.float32(1e-12)
        estimate *= signal.correlate(seen / blurred, psf, "same")
    return opkernels.to_host(estimate)


def place(block_info: dict, key: int | None) -> tuple[slice, ...]:
    return tuple(slice(*ends) for ends in block_info[key]["array-location"])


def read(path: Path, block_info: dict) -> np.ndarray:
    return np.array(np.load(path, mmap_mode="r")[place(block_info, None)], np.float32)


def write(block: np.ndarray, path: Path, block_info: dict) -> np.ndarray:
    result = np.load(path, mmap_mode="r+")
    result[place(block_info, 0)] = block
    result.flush()
    return np.zeros((1, 1, 1), bool)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for name in "volume", "psf", "result":
        parser.add_argument(name, type=lambda text: Path(text).resolve())
    parser.add_argument("--iterations", type=int, default=5)
    parser.add_argument("--block", type=int, default=256, help="a block's side, without overlap")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--scheduler", help="the address of a running cluster")
    options = parser.parse_args()

    shape, psf = np.load(options.volume, mmap_mode="r").shape, np.load(options.psf)
    if not len(shape) == psf.ndim == 3:
        sys.exit(f"the volume and the PSF need three axes, not shapes {shape} and {psf.shape}")
    if options.result.exists():
        sys.exit(f"{options.result} exists already")
    draft = options.result.with_name(f"{options.result.name}.unfinished")
    np.lib.format.open_memmap(draft, "w+", np.float32, shape)
    # Correlation is the adjoint of convolution only if the PSF has a middle.
    psf = np.pad(psf, [(1 - taps % 2, 0) for taps in psf.shape])

    # Each iteration filters twice, and so reaches twice the PSF's radius further.
    reach = [2 * options.iterations * (taps // 2) for taps in psf.shape]
    meta, chunks = np.empty((0, 0, 0), np.float32), da.core.normalize_chunks(options.block, shape)
    sharp = da.map_blocks(read, options.volume, chunks=chunks, meta=meta).map_overlap(
        deconvolve, depth=tuple(map(min, reach, shape)), boundary="none", meta=meta,
        psf=np.float32(psf / psf.sum()), iterations=options.iterations, device=options.device,
    )  # fmt: skip
    # One worker is enough on one machine, since each filter uses all the cores.
    local = {"n_workers": 1, "threads_per_worker": 1, "dashboard_address": None}
    with Client(options.scheduler) if options.scheduler else Client(**local):
        sharp.map_blocks(write, draft, chunks=(1, 1, 1), meta=meta.astype(bool)).compute()
    draft.replace(options.result)


if __name__ == "__main__":
    main()
