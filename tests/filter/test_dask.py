"""The example deconvolves a volume block by block, on a local cluster."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import scipy.signal
from skimage.restoration import richardson_lucy

EXAMPLE = Path(__file__).parents[2] / "examples/deconvolve_with_dask.py"


def test_blocks_give_the_result_of_the_whole_volume(tmp_path, rng, peer):
    peer("dask.distributed")
    psf = rng.random((3, 5, 4))
    volume = scipy.signal.convolve(rng.random((40, 50, 37)) ** 20, psf, "same") * 999 + 10
    files = [tmp_path / f"{name}.npy" for name in ("volume", "psf", "result")]
    np.save(files[0], volume := volume.astype(np.uint16))
    np.save(files[1], psf)
    command = [sys.executable, EXAMPLE, *files, "--iterations", "2", "--block", "16"]
    subprocess.run(command, timeout=300, check=True)
    psf = np.pad(psf, [(0, 0), (0, 0), (1, 0)])
    exact = richardson_lucy(volume.astype(float), psf / psf.sum(), 2, clip=False)
    np.testing.assert_allclose(np.load(files[2]), exact, rtol=1e-5)
