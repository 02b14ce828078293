"""This module loads the convolution layers of conv_layers.csv.

The `gemm`, `winograd` and `fft` rows have the shapes of the Arm Compute Library's convolution
benchmarks. In grouped rows, `c_in` and `c_out` are totals. The `held_out` rows are those of
networks.py, and no cost model may be fitted to them.
"""

import csv
import math
from pathlib import Path
from types import SimpleNamespace

import ml_dtypes  # noqa: F401  # This teaches NumPy the name "bfloat16".
import numpy as np

from opkernels import conv2d

# Random inputs repeat after this many values. It is prime, so that no two rows or images are alike.
MAX_DRAWN = 1_000_003


class Layer(SimpleNamespace):
    @property
    def name(self):
        return f"{self.net}/{self.layer}"

    @property
    def padding(self):
        return (self.pad_top, self.pad_bottom), (self.pad_left, self.pad_right)

    def in_suite(self, suite):
        if suite == "first":
            return self.groups == 1 and self.c_in <= 4
        return suite in self.suites.split("+")

    def flops(self, batch):
        depth = self.c_in // self.groups * self.kh * self.kw
        return 2 * batch * self.out_h * self.out_w * self.c_out * depth

    def make(self, batch, dtype, layout, activation="relu", precision="exact"):
        """Return random images, and a Param with random weights and a bias."""
        rng = np.random.default_rng(0)
        sizes = {"N": batch, "C": self.c_in, "H": self.h, "W": self.w}
        shape = [sizes[axis] for axis in layout]
        filters = (self.c_out, self.c_in // self.groups, self.kh, self.kw)
        spread, quant = math.sqrt(math.prod(filters[1:])), None
        if dtype == "uint8":
            x, weight = (rng.integers(0, 256, size, np.uint8) for size in (shape, filters))
            bias = rng.integers(-5000, 5000, self.c_out, np.int32)
            zero = 0 if activation else 128
            quant = conv2d.Quant((1 / 74, 128), (1 / 74 / spread, 128), (1 / 40, zero))
        else:
            weight = (rng.standard_normal(filters, np.float32) / spread).astype(dtype)
            bias = rng.standard_normal(self.c_out, np.float32).astype(dtype)
            drawn = rng.standard_normal(min(math.prod(shape), MAX_DRAWN), np.float32)
            x = np.resize(drawn.astype(dtype), shape)
        return x, conv2d.Param(
            weight,
            bias,
            stride=(self.stride_h, self.stride_w),
            padding=self.padding,
            dilation=self.dilation,
            groups=self.groups,
            activation=activation,
            layout=layout,
            precision=precision,
            quant=quant,
        )


def load():
    with Path(__file__).with_name("conv_layers.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    text = ("net", "layer", "suites")
    return [Layer(**{k: v if k in text else int(v) for k, v in row.items()}) for row in rows]
