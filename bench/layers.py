"""The layers of conv_layers.csv.

The `gemm`, `winograd` and `fft` rows have the shapes of the Arm Compute Library's convolution
benchmarks. In grouped rows, `c_in` and `c_out` are totals.
"""

import csv
import math
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from opkernels import conv2d


class Layer(SimpleNamespace):
    @property
    def name(self):
        return f"{self.net}/{self.layer}"

    @property
    def padding(self):
        return (self.pad_top, self.pad_bottom), (self.pad_left, self.pad_right)

    def in_suite(self, suite):
        if suite == "tensor":
            return self.groups == 1 and self.c_in % 64 == 0
        return suite in self.suites.split("+")

    def flops(self, batch):
        depth = self.c_in // self.groups * self.kh * self.kw
        return 2 * batch * self.out_h * self.out_w * self.c_out * depth

    def make(self, batch, dtype, layout):
        """Random images, and a Param with a bias and ReLU."""
        rng = np.random.default_rng(0)
        shape = (self.c_out, self.c_in // self.groups, self.kh, self.kw)
        weight = rng.standard_normal(shape, np.float32) / math.sqrt(math.prod(shape[1:]))
        param = conv2d.Param(
            weight.astype(dtype),
            rng.standard_normal(self.c_out, np.float32).astype(dtype),
            stride=(self.stride_h, self.stride_w),
            padding=self.padding,
            dilation=self.dilation,
            groups=self.groups,
            activation="relu",
            layout=layout,
        )
        sizes = {"N": batch, "C": self.c_in, "H": self.h, "W": self.w}
        return rng.standard_normal([sizes[axis] for axis in layout], np.float32).astype(
            dtype
        ), param


def load():
    with Path(__file__).with_name("conv_layers.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    text = ("net", "layer", "suites")
    return [Layer(**{k: v if k in text else int(v) for k, v in row.items()}) for row in rows]
