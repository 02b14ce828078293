"""This module supplies weights from seeded random numbers, a folder of .npy files, or a dict."""

import os
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from opkernels._core import dtypes
from opkernels._core.errors import ModelError
from opkernels._core.integers import whole
from opkernels._core.tensor import Shape

BIAS_SPREAD = 0.05  # standard deviation of random biases
# This scales a residual branch's random weights. Without it, each block would double the values.
BRANCH_GAIN = 0.25


class Weights:
    def __init__(
        self, source: str | os.PathLike[str] | Mapping[str, Any] | None, seed: int
    ) -> None:
        self._seed, self._source = whole("seed", seed, 0), source
        if isinstance(source, str | os.PathLike):
            self._source = Path(source).expanduser()
            if not self._source.is_dir():
                raise FileNotFoundError(
                    f"weights must be a folder of .npy files, but {source} is not a folder"
                )
        elif not (source is None or isinstance(source, Mapping)):
            raise TypeError(
                f"weights must be a folder, a dict of arrays or None, not {source!r:.60}"
            )

    def get(self, name: str, shape: Shape, mean: float, spread: float) -> np.ndarray:
        """Return the named weights as float32.

        Random weights have this `mean` and the standard deviation `spread`. They are seeded by
        name, so they do not depend on any other layer.
        """
        if self._source is None:
            values = np.random.default_rng([self._seed, zlib.crc32(name.encode())]).random(
                shape, np.float32
            )
            values *= np.float32(spread * 12**0.5)
            values += np.float32(mean - spread * 3**0.5)
            return values
        values, origin = self._read(name)
        if values.shape != shape or not dtypes.of(values.dtype).is_float:
            raise ModelError(
                f"{origin} must hold floats of shape {shape}, not {values.dtype} of {values.shape}"
            )
        return np.asarray(values, np.float32, order="C")

    def _read(self, name: str) -> tuple[np.ndarray, str]:
        if isinstance(self._source, Mapping):
            if name not in self._source:
                raise ModelError(f"the weights lack {name}")
            if isinstance(self._source[name], np.ma.MaskedArray):
                raise ModelError(f"{name} is a masked array, and its mask would be ignored")
            return np.array(self._source[name]), name
        path = Path(str(self._source), f"{name.replace('/', '_')}.npy")
        try:
            with path.open("rb") as file:
                return np.lib.format.read_array(file, allow_pickle=False), str(path)
        except FileNotFoundError:
            raise ModelError(f"the weights in {self._source} lack {path.name}") from None
        except (ValueError, EOFError, SyntaxError, MemoryError) as error:
            raise ModelError(f"{path} is no sound .npy file: {error}") from error
