"""This module builds a graph one layer at a time."""

import math
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from opkernels._core import dtypes
from opkernels._core.dtypes import FLOAT32
from opkernels._core.geometry import checked_padding
from opkernels._core.integers import pair, whole, wholes
from opkernels._core.param import one_of
from opkernels._core.tensor import Shape, TensorSpec
from opkernels.net.graph import Graph, Input, Node, checked_shape
from opkernels.net.lowering import Lowering
from opkernels.net.lowering.layers import unpool_attributes
from opkernels.net.weights import BIAS_SPREAD, Weights

Sides = int | Sequence[int]


class Builder:
    """A builder makes a `Graph`: call `input`, chain the methods of `Layer`, and call `graph`.

    weights: a folder with NAME_w.npy and NAME_b.npy for each layer, or a dict with such keys. Batch
        norm uses the suffixes _scale, _shift, _mean and _variance, and PReLU uses _slope. In file
        names, "/" becomes "_". None gives random weights from `seed`, scaled so that activations
        keep their magnitude.

    >>> builder = Builder("tiny")
    >>> x = builder.input("image", (None, 3, 32, 32)).conv("conv1", 8, 3, padding=1).relu()
    >>> builder.graph(x.global_average_pool().dense("logits", 10).softmax("prob"))
    <Graph tiny: image (None, 3, 32, 32) -> prob; 6 nodes, 314 parameters>
    """

    def __init__(
        self,
        name: str = "network",
        *,
        weights: str | os.PathLike[str] | Mapping[str, Any] | None = None,
        seed: int = 0,
    ) -> None:
        self._name, self._weights, self._lowering = name, Weights(weights, seed), Lowering()
        self._inputs: dict[str, Input] = {}
        self._nodes: list[Node] = []
        self._suffixes: dict[str, int] = {}  # the last number that made each stem unique
        self._constants: dict[str, np.ndarray] = {}

    def input(self, name: str, shape: Sequence[int | None]) -> "Layer":
        """Declare an input. Images are NCHW, and the batch size may be None.

        The compiled model also accepts any other sizes that its layers can take.
        """
        declared = Input(checked_shape(shape), flexible=True)
        if (usual := declared.usual()) is None:
            raise ValueError(f"shape must give every size but the batch, not be {tuple(shape)}")
        self._inputs[self._checked_name(name)] = declared
        self._lowering.add_input(name, TensorSpec(usual, FLOAT32))
        return Layer(self, name)

    def graph(
        self,
        *outputs: "Layer",
        preprocessing: Mapping[str, Any] | None = None,
        labels: Sequence[str] = (),
    ) -> Graph:
        """Return the graph that computes `outputs`.

        `preprocessing` holds the arguments of the `preprocess.Param` that produces the input.
        """
        names = tuple(map(self._name_of, outputs))
        parts = dict(self._inputs), names, tuple(self._nodes), dict(self._constants)
        return Graph(self._name, *parts, dict(preprocessing or {}), tuple(labels)).select(names)

    def _name_of(self, layer: Any) -> str:
        if not isinstance(layer, Layer) or layer._builder is not self:
            raise TypeError(f"this takes a layer of the same builder, not {layer!r:.60}")
        return layer.name

    def _checked_name(self, name: str) -> str:
        if not isinstance(name, str) or not name:
            raise TypeError(f"a layer's name must be a string, not {name!r:.60}")
        if name in self._lowering.tensors:
            raise ValueError(f"the name {name!r} is taken")
        return name

    def _unique_name(self, stem: str) -> str:
        n = self._suffixes.get(stem, 1)
        while (name := f"{stem}{n if n > 1 else ''}") in self._lowering.tensors:
            n += 1
        self._suffixes[stem] = n
        return name

    def _constant(self, stem: str, value: np.ndarray) -> str:
        name = self._unique_name(stem)
        self._constants[name] = value
        self._lowering.add_constant(name, value)
        return name

    def _weight(self, layer: str, part: str, shape: Shape, mean: float, spread: float) -> str:
        name = f"{self._checked_name(layer)}_{part}"
        return self._constant(name, self._weights.get(name, shape, mean, spread))

    def _add(self, node: Node) -> None:
        self._lowering.add_node(node)
        self._nodes.append(node)


class Layer:
    """A layer is a tensor in a `Builder`. Each method adds and returns a layer that reads it.

    Arguments mean what they do in the operators. An omitted `name` is derived from this layer's.

    >>> Builder().input("x", (1, 3, 32, 32)).conv("conv1", 8, 3).relu().max_pool(2)
    <Layer conv1/relu/maxpool: (1, 8, 15, 15)>
    """

    def __init__(self, builder: Builder, name: str) -> None:
        self._builder, self.name = builder, name

    def __repr__(self) -> str:
        return f"<Layer {self.name}: {self.shape}>"

    @property
    def shape(self) -> Shape:
        """Return the shape for the declared input sizes, with a free batch size taken as 1."""
        return self._builder._lowering.tensors[self.name].shape

    def conv(
        self, name: str, channels: int, size: Sides = 1, *, stride: Sides = 1, padding: Any = 0,
        dilation: Sides = 1, groups: int = 1, bias: bool = True,
    ) -> "Layer":  # fmt: skip
        """Add a convolution.

        Its weights are NAME_w, of shape (channels, in / groups, kh, kw), and its bias is NAME_b.
        """
        shape = (
            whole("channels", channels, 1),
            self.shape[1] // whole("groups", groups, 1),
            *pair("size", size, 1),
        )
        weights = self._weight_and_bias(name, shape, math.prod(shape[1:]), channels if bias else 0)
        return self._append(
            "Conv", name, *weights, group=groups, **_window(size, stride, padding, dilation)
        )

    def conv_transpose(
        self, name: str, channels: int, size: Sides, *, stride: Sides = 1, padding: Any = 0,
        output_padding: Sides = 0, groups: int = 1, bias: bool = True,
    ) -> "Layer":  # fmt: skip
        """Add a transposed convolution.

        Its weights are NAME_w, of shape (in, channels / groups, kh, kw), and its bias is NAME_b.
        """
        group_out, rest = divmod(whole("channels", channels, 1), whole("groups", groups, 1))
        if rest:
            raise ValueError(f"channels must be a multiple of groups={groups}, not {channels}")
        shape = self.shape[1], group_out, *pair("size", size, 1)
        window, extra = _window(size, stride, padding), pair("output_padding", output_padding, 0)
        fan_in = shape[0] / groups * max(math.prod(shape[2:]) / math.prod(window["strides"]), 1)
        weights = self._weight_and_bias(name, shape, fan_in, channels if bias else 0)
        return self._append(
            "ConvTranspose", name, *weights, group=groups, output_padding=extra, **window
        )

    def dense(self, name: str, outputs: int, *, bias: bool = True) -> "Layer":
        """Add a fully connected layer. All axes but the first are flattened, in their order."""
        x = self if len(self.shape) == 2 else self.flatten()
        shape = whole("outputs", outputs, 1), x.shape[1]
        return x._append(
            "Gemm",
            name,
            *x._weight_and_bias(name, shape, shape[1], outputs if bias else 0),
            transB=1,
        )

    def batch_norm(
        self, name: str | None = None, *, epsilon: float = 1e-5, gain: float = 1
    ) -> "Layer":
        """Add batch normalisation.

        `gain` is the mean of the scales when the weights are random. A residual branch should end
        with a small gain.
        """
        name = name or self._builder._unique_name(f"{self.name}/bn")
        spreads = {
            "scale": (gain, gain / 10),
            "shift": (0, BIAS_SPREAD),
            "mean": (0, 0.1),
            "variance": (1, 0.1),
        }
        parts = [
            self._builder._weight(name, part, self.shape[1:2], *s) for part, s in spreads.items()
        ]
        return self._append("BatchNormalization", name, *parts, epsilon=float(epsilon))

    def prelu(self, name: str | None = None) -> "Layer":
        """Add a PReLU. Its slopes, one per channel, are NAME_slope."""
        builder, name = self._builder, name or self._builder._unique_name(f"{self.name}/prelu")
        slopes = builder._weights.get(f"{name}_slope", self.shape[1:2], 0.25, 0.05)
        spread = slopes.reshape(-1, *[1] * (len(self.shape) - 2))
        return self._append("PRelu", name, builder._constant(f"{name}_slope", spread))

    def relu(self, name: str | None = None) -> "Layer":
        """Apply max(x, 0)."""
        return self._append("Relu", name)

    def leaky_relu(self, slope: float, name: str | None = None) -> "Layer":
        """Multiply negative values by `slope`."""
        return self._append("LeakyRelu", name, alpha=float(slope))

    def clip(self, low: float, high: float, name: str | None = None) -> "Layer":
        """Clamp values between `low` and `high`."""
        return self._append("Clip", name, _floats("low", low), _floats("high", high))

    def sigmoid(self, name: str | None = None) -> "Layer":
        """Apply 1 / (1 + exp(−x))."""
        return self._append("Sigmoid", name)

    def tanh(self, name: str | None = None) -> "Layer":
        """Apply the hyperbolic tangent."""
        return self._append("Tanh", name)

    def silu(self, name: str | None = None) -> "Layer":
        """Apply x · sigmoid(x)."""
        return self.multiply(self.sigmoid(), name)

    def hard_swish(self, name: str | None = None) -> "Layer":
        """Apply x · clip(x + 3, 0, 6) / 6."""
        return self._append("HardSwish", name)

    def gelu(self, name: str | None = None) -> "Layer":
        """Apply x · Φ(x), where Φ is the standard normal distribution function."""
        return (self * 0.5).multiply((self * math.sqrt(0.5))._append("Erf", None) + 1, name)

    def mish(self, name: str | None = None) -> "Layer":
        """Apply x · tanh(softplus(x))."""
        return self._append("Mish", name)

    def add(self, other: Any, name: str | None = None) -> "Layer":
        """Add another layer or a constant, elementwise. `+` does the same."""
        return self._append("Add", name, self._operand(other))

    def multiply(self, other: Any, name: str | None = None) -> "Layer":
        """Multiply by another layer or a constant, elementwise. `*` does the same."""
        return self._append("Mul", name, self._operand(other))

    __add__, __mul__ = add, multiply

    def max_pool(
        self, size: Sides, stride: Sides | None = None, *, padding: Any = 0,
        ceil_mode: bool = False, name: str | None = None,
    ) -> "Layer":  # fmt: skip
        """Add max pooling. `stride` defaults to `size`."""
        window = _window(size, size if stride is None else stride, padding)
        return self._append("MaxPool", name, ceil_mode=int(ceil_mode), **window)

    def average_pool(
        self, size: Sides, stride: Sides | None = None, *, padding: Any = 0,
        ceil_mode: bool = False, count_padding: bool = False, name: str | None = None,
    ) -> "Layer":  # fmt: skip
        """Add average pooling. `stride` defaults to `size`.

        The divisor includes padding only if `count_padding` is true.
        """
        window = _window(size, size if stride is None else stride, padding)
        flags = {"ceil_mode": int(ceil_mode), "count_include_pad": int(count_padding)}
        return self._append("AveragePool", name, **flags, **window)

    def global_average_pool(self, name: str | None = None) -> "Layer":
        """Reduce each plane to its mean, as a plane of one pixel."""
        return self._append("GlobalAveragePool", name)

    def unpool(self, pooled: "Layer", name: str | None = None) -> "Layer":
        """Scatter values to where the `max_pool` layer `pooled` found its maxima.

        The indices become a tensor named NAME/indices, where NAME is the name of `pooled`.
        """
        builder = self._builder
        node = next((n for n in builder._nodes if n.name == builder._name_of(pooled)), None)
        if node is None or node.op != "MaxPool" or "auto_pad" in node.attributes:
            raise ValueError(
                f"pooled must be a max_pool with its padding in pixels, not {pooled!r}"
            )
        if len(node.outputs) == 1:
            at, indices = builder._nodes.index(node), builder._checked_name(f"{node.name}/indices")
            builder._nodes[at] = node = node._replace(outputs=(node.name, indices))
            builder._lowering.add_node(node)
        shape = Layer(builder, node.inputs[0])._append("Shape", None)
        return self._append(
            "MaxUnpool", name, node.outputs[1], shape.name, **unpool_attributes(node.attributes)
        )

    def lrn(
        self,
        size: int = 5,
        *,
        alpha: float = 1e-4,
        beta: float = 0.75,
        bias: float = 1,
        name: str | None = None,
    ) -> "Layer":
        """Add local response normalisation across `size` channels."""
        return self._append(
            "LRN", name, size=size, alpha=float(alpha), beta=float(beta), bias=float(bias)
        )

    def softmax(self, name: str | None = None, *, axis: int = 1) -> "Layer":
        """Add a softmax along `axis`, which is the channel axis by default."""
        return self._append("Softmax", name, axis=axis)

    def concat(self, *others: "Layer", axis: int = 1, name: str | None = None) -> "Layer":
        """Concatenate this layer and then `others` along `axis`."""
        return self._append("Concat", name, *map(self._builder._name_of, others), axis=axis)

    def slice(self, start: int, end: int, *, axis: int = 1, name: str | None = None) -> "Layer":
        """Take the elements from `start` up to, but not including, `end` along `axis`.

        Fractions are truncated, as `int` does.
        """
        return self._append("Slice", name, *np.array([[start], [end], [axis]], np.int64))

    def pad(
        self, widths: Sequence[Sequence[int]], *, mode: str = "constant", name: str | None = None
    ) -> "Layer":
        """Pad the tensor. `widths` holds (before, after) for each axis. Fractions are truncated."""
        return self._append("Pad", name, np.array(widths, np.int64).T.ravel(), mode=mode)

    def transpose(self, axes: Sequence[int], name: str | None = None) -> "Layer":
        """Permute the axes, as `np.transpose` does."""
        return self._append("Transpose", name, perm=wholes("axes", axes, 0))

    def flatten(self, name: str | None = None) -> "Layer":
        """Merge all axes but the first into one."""
        return self._append("Flatten", name)

    def depth_to_space(self, block: int, *, order: str = "DCR", name: str | None = None) -> "Layer":
        """Rearrange channels into `block`×`block` squares of pixels."""
        return self._append("DepthToSpace", name, blocksize=block, mode=order)

    def resize(self, scale: float, *, method: str = "nearest", name: str | None = None) -> "Layer":
        """Scale the height and the width, as PyTorch's `interpolate` does."""
        one_of("method", method, ("nearest", "linear", "cubic"))
        coordinates = "asymmetric" if method == "nearest" else "half_pixel"
        return self._append(
            "Resize", name, "", np.float32([1, 1, scale, scale]),  # type: ignore[arg-type]
            mode=method, coordinate_transformation_mode=coordinates, nearest_mode="floor",
        )  # fmt: skip

    def _weight_and_bias(self, name: str, shape: Shape, fan_in: float, biases: int) -> list[str]:
        """Add a layer's weights and bias as constants, and return their names.

        Random weights use He initialisation, which preserves the mean square through a ReLU.
        """
        weights = [self._builder._weight(name, "w", shape, 0, (2 / max(fan_in, 1)) ** 0.5)]
        if biases:
            weights.append(self._builder._weight(name, "b", (biases,), 0, BIAS_SPREAD))
        return weights

    def _operand(self, other: Any) -> Any:
        if isinstance(other, Layer):
            return self._builder._name_of(other)
        return _floats("a constant", other)

    def _append(self, op: str, name: str | None, *operands: Any, **attributes: Any) -> "Layer":
        builder = self._builder
        name = (
            builder._unique_name(f"{self.name}/{op.lower()}")
            if name is None
            else builder._checked_name(name)
        )
        inputs = [
            value
            if isinstance(value, str)
            else builder._constant(f"{name}_constant", np.array(value))
            for value in operands
        ]
        builder._add(Node(op, name, (self.name, *inputs), (name,), attributes))
        return Layer(builder, name)


def _floats(name: str, value: Any) -> np.ndarray:
    """Return a number or an array as float32. NumPy alone would turn None into NaN."""
    if isinstance(value, np.ma.MaskedArray):
        raise TypeError(f"{name} must not be a masked array, whose mask would be ignored")
    if dtypes.of((array := np.asarray(value)).dtype).kind not in "biuf":
        raise TypeError(f"{name} must hold real numbers, not be {value!r:.60}")
    return array.astype(np.float32)


def _window(size: Sides, stride: Sides, padding: Any, dilation: Sides = 1) -> dict[str, Any]:
    """Return a window's geometry as ONNX attributes."""
    window: dict[str, Any] = {
        "kernel_shape": pair("size", size, 1),
        "strides": pair("stride", stride, 1),
    }
    if (spacing := pair("dilation", dilation, 1)) != (1, 1):
        window["dilations"] = spacing
    if isinstance(sides := checked_padding(padding), str):
        return window | {"auto_pad": "SAME_UPPER"}
    (top, bottom), (left, right) = sides
    return window | {"pads": (top, left, bottom, right)}
