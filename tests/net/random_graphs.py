"""This module grows seeded random ONNX graphs from blocks of layers."""

import copy

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

CHANNELS = [1, 3, 4, 8, 16, 16, 32, 32]  # Only aligned inputs are written into a concatenation.
MAX_ELEMENTS = 40_000  # A larger tensor is not read again.

ACTIVATIONS = {
    "relu": lambda g, x: g.node("Relu", x),
    "relu6": lambda g, x: g.node("Clip", x, np.float32(0), np.float32(6)),
    "clip": lambda g, x: g.node("Clip", x, np.float32(g.pick([-1, 0])), np.float32(0.75)),
    "leaky_relu": lambda g, x: g.node("LeakyRelu", x, alpha=g.pick([0.1, 1.5])),
    "prelu": lambda g, x: g.node("PRelu", x, g.normal(*g.per_channel(x))),
    "sigmoid": lambda g, x: g.node("Sigmoid", x),
    "tanh": lambda g, x: g.node("Tanh", x),
    "small": lambda g, x: g.node(g.pick(["Softsign", "Selu", "Celu", "Sin", "Cos", "Atan"]), x),
    "hard_swish": lambda g, x: g.node("HardSwish", x),
    "hard_sigmoid": lambda g, x: g.node("HardSigmoid", x, alpha=g.pick([0.2, 1 / 6])),
    "silu": lambda g, x: g.node("Mul", *g.shuffled(x, g.node("Sigmoid", x))),
    "mish": lambda g, x: g.node("Mul", *g.shuffled(x, g.node("Tanh", g.node("Softplus", x)))),
    "gelu": lambda g, x: g.node(
        "Mul",
        g.node("Mul", x, np.float32(0.5)),
        g.node("Add", g.node("Erf", g.node("Div", x, np.float32(2**0.5))), np.float32(1)),
    ),
}


class RandomGraph:
    """A graph that grows by blocks, each of which reads an earlier NCHW tensor.

    Each node is run when it is added, so every tensor's shape is known for each of the calls.
    """

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.nodes, self.constants, self.values = [], {}, {}
        free = self.pick(["", "N", "HW", "NHW", "NHW"])
        sizes = self.rng.integers([1, 0, 5, 5], [4, 1, 15, 15], (3, 4))
        sizes[:, 1] = self.pick(CHANNELS)
        sizes = np.where([axis in free for axis in "NCHW"], sizes, sizes[0])
        declared = [a if a in free else int(n) for a, n in zip("NCHW", sizes[0], strict=True)]
        self.inputs = ["x", "y"][: self.pick([1, 1, 2])]
        for name in self.inputs:
            self.values[name] = [self.normal(*shape) for shape in sizes]
        self.maps = list(self.inputs)
        for _ in range(self.rng.integers(4, 11)):
            x = self.maps[-1] if self.chance(0.6) else self.pick(self.maps)
            self.keep(self.pick(BLOCKS)(self, x))
        self.model = self._model(declared)

    def __str__(self):
        """Of a large constant, only the shape is shown."""
        graph = copy.deepcopy(self.model.graph)
        for constant in list(graph.initializer):
            if np.prod(constant.dims) > 8:
                graph.input.append(floats(constant.name, constant.dims))
                graph.initializer.remove(constant)
        return f"The inputs' shapes are {self.shapes('x')}.\n{onnx.printer.to_text(graph)}"

    def _model(self, declared):
        """Every tensor that nothing reads is an output, and so are some of the others."""
        read = {name for node in self.nodes for name in node.input}
        self.inputs = [name for name in self.inputs if name in read]
        made = [n for node in self.nodes for n in node.output if self.values[n][0].dtype == "f4"]
        outputs = [name for name in made if name not in read or self.chance(0.08)]
        graph = helper.make_graph(
            self.nodes,
            "random",
            [floats(name, declared) for name in self.inputs],
            [floats(name, [None] * len(self.shapes(name)[0])) for name in self.shuffled(*outputs)],
            [numpy_helper.from_array(array, name) for name, array in self.constants.items()],
        )
        return model_of(graph)

    def pick(self, options):
        return options[self.rng.integers(len(options))]

    def chance(self, probability):
        return self.rng.random() < probability

    def shuffled(self, *items):
        return [items[i] for i in self.rng.permutation(len(items))]

    def normal(self, *shape, scale=1.0):
        return np.asarray(self.rng.normal(0, scale, shape), np.float32)

    def away_from_zero(self, *shape):
        values = self.rng.uniform(0.5, 1.5, shape) * self.rng.choice([-1, 1, 1], shape)
        return np.asarray(values, np.float32)

    def shapes(self, x):
        return [array.shape for array in self.values[x]]

    def least(self, x, axis):
        return min(shape[axis] for shape in self.shapes(x))

    def fixed(self, x):
        """The shape, with 1 for each size that changes between calls."""
        return [n[0] if len(set(n)) == 1 else 1 for n in zip(*self.shapes(x), strict=True)]

    def channels(self, x):
        return self.fixed(x)[1]

    def per_channel(self, x):
        """The shape of a constant that broadcasts along axis 1."""
        return self.channels(x), *[1] * (len(self.fixed(x)) - 2)

    def like(self, x, but=()):
        """The earlier tensors whose shapes are those of `x`, but for some axes."""
        wanted = np.delete(self.shapes(x), but, 1)
        return [y for y in self.maps if np.array_equal(np.delete(self.shapes(y), but, 1), wanted)]

    def keep(self, x):
        """Offer a tensor to later blocks, if they can take it."""
        shapes = self.shapes(x)
        suits = len(shapes[0]) == 4 and len({shape[1] for shape in shapes}) == 1
        if suits and max(map(np.prod, shapes)) <= MAX_ELEMENTS:
            self.maps.append(x)
        return x

    def node(self, op, *inputs, outputs=1, **attributes):
        """Add a node, and give its output or a list of them. An input is a name or a constant."""
        names = [x if isinstance(x, str) else self._constant(x) for x in inputs]
        made = [f"{op.lower()}{len(self.values) + i}" for i in range(outputs)]
        self.nodes.append(helper.make_node(op, names, made, **attributes))
        given = {name: self.values[name] for name in names if name}
        feeds = [dict(zip(given, call, strict=True)) for call in zip(*given.values(), strict=True)]
        results = run_node(self.nodes[-1], feeds)
        self.values.update(zip(made, zip(*results, strict=True), strict=True))
        return made[0] if outputs == 1 else made

    def _constant(self, value):
        name = f"c{len(self.values)}"
        self.constants[name] = np.asarray(value, np.int64 if isinstance(value, list) else None)
        self.values[name] = [self.constants[name]] * len(self.values["x"])
        return name


def floats(name, shape):
    return helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)


def model_of(graph):
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 19)], ir_version=9)


def session_of(model):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 3, 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


def run_node(node, feeds):
    inputs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), None)
        for name, array in feeds[0].items()
    ]
    outputs = [helper.make_empty_tensor_value_info(name) for name in node.output]
    session = session_of(model_of(helper.make_graph([node], "node", inputs, outputs)))
    return [session.run(None, feed) for feed in feeds]


# The blocks. Each takes the graph and a tensor's name, adds some nodes, and gives its result.


def activation(g, x):
    return g.pick(list(ACTIVATIONS.values()))(g, x)


def batch_norm(g, x):
    c = g.channels(x)
    variance = np.abs(g.away_from_zero(c))
    return g.node("BatchNormalization", x, g.away_from_zero(c), g.normal(c), g.normal(c), variance)


def residual(g, x):
    """The other operand may be `x` itself."""
    other = g.pick(g.like(x) or [x]) if len(g.fixed(x)) == 4 else x
    return g.node(g.pick(["Add", "Add", "Add", "Sub", "Max"]), *g.shuffled(x, other))


def broadcast(g, x):
    """The constant is a scalar, per-channel, spatial, a row, or has any axes of `x`."""
    sizes = g.fixed(x)
    some = [g.pick([1, size]) for size in sizes]
    channel = g.per_channel(x)
    shape = g.pick([(), (1,), channel, (1, *channel), sizes[2:], sizes[-1:], some])
    op = g.pick(["Add", "Add", "Sub", "Mul", "Mul", "Div", "Max", "Min"])
    operands = x, g.away_from_zero(*shape)
    return g.node(op, *(operands if op == "Div" else g.shuffled(*operands)))


def epilogue(g, x):
    """Add what may be fused into a convolution, in the usual order or in any other."""
    steps = [step for step in (batch_norm, residual, activation) if g.chance(0.6)]
    if g.chance(0.4):
        steps = g.shuffled(*steps, broadcast, g.pick([broadcast, residual, activation]))
    for step in steps:
        x = step(g, g.keep(x) if g.chance(0.15) else x)
    return x


def conv(g, x, channels=None, strides=(1, 1, 1, 2)):
    """Its padding keeps the size at a stride of 1, and may be a node of its own."""
    c, size, dilation = g.channels(x), g.pick([1, 3]), g.pick([1, 1, 1, 2])
    out = channels or g.pick([c, c, 2 * c if c <= 16 else 8, g.pick(CHANNELS)])
    groups = g.pick([n for n in (1, 1, 2, 4, c, c) if c % n == out % n == 0])
    total = (size - 1) * dilation
    before = g.pick([[total // 2] * 2, g.rng.integers(0, total + 1, 2).tolist()])
    pads = [*before, *(total - n for n in before)]
    if total and g.chance(0.3):
        border = [g.pick([0, n, n]) for n in pads]
        x = g.node("Pad", x, [0, 0, *border[:2], 0, 0, *border[2:]], np.float32(g.pick([0, 0, 1])))
        pads = [n - taken for n, taken in zip(pads, border, strict=True)]
    weight = g.normal(out, c // groups, size, size, scale=(c // groups * size**2) ** -0.5)
    bias = [g.normal(out)] * g.chance(0.7)
    settings = {"strides": [g.pick(strides)] * 2, "dilations": [dilation] * 2, "pads": pads}
    return g.node("Conv", x, weight, *bias, group=groups, **settings)


def conv_block(g, x):
    return epilogue(g, conv(g, x))


def two_branches(g, x):
    """Either convolution could take the other's result as its residual."""
    channels = g.pick(CHANNELS)
    branches = [conv(g, x, channels, [1]) for _ in range(2)]
    branches = [batch_norm(g, y) if g.chance(0.5) else y for y in branches]
    return epilogue(g, g.node("Add", *g.shuffled(*branches)))


def conv_transpose(g, x):
    c, size, stride = g.channels(x), g.pick([2, 3, 4]), g.pick([1, 2, 2])
    groups, pad = g.pick([1, 1, c]), g.pick([0, (size - 1) // 2])
    each = g.pick(CHANNELS) if groups == 1 else 1
    weight = g.normal(c, each, size, size, scale=(c // groups * size**2) ** -0.5)
    settings = {"strides": [stride] * 2, "output_padding": [g.pick(range(stride))] * 2}
    bias = [g.normal(each * groups)] * g.chance(0.7)
    y = g.node("ConvTranspose", x, weight, *bias, group=groups, pads=[pad] * 4, **settings)
    return epilogue(g, y)


def gate(g, x):
    """Multiply by a computed tensor that broadcasts, as attention blocks do."""
    if g.chance(0.5):
        weights = conv(g, g.node("GlobalAveragePool", x), g.channels(x), [1])
    else:
        weights = conv(g, x, 1, [1])
    return g.node("Mul", *g.shuffled(x, g.node(g.pick(["Sigmoid", "HardSigmoid"]), weights)))


def concat(g, x, depth=0):
    """Join new branches, earlier tensors, repeats and inner concatenations along the channels."""
    kinds = [
        lambda: epilogue(g, conv(g, x, g.pick(CHANNELS), [1])),
        lambda: activation(g, conv(g, x, g.pick([16, 32]), [1])),
        lambda: activation(g, x),
        lambda: g.node("MaxPool", x, kernel_shape=[3, 3], pads=[1] * 4),
        lambda: g.pick(g.like(x, but=[1])),
        lambda: concat(g, x, depth + 1) if depth < 2 else x,
    ]
    parts = [g.pick(kinds)() for _ in range(g.pick([1, 2, 2, 2, 3]))]
    if g.chance(0.2):
        parts.append(g.pick(parts))
    return g.node("Concat", *g.shuffled(*parts), axis=g.pick([1, -3]))


def concat_other_axis(g, x):
    axis = g.pick([0, 2, 3, -1])
    other = g.pick(g.like(x, but=[axis])) if g.chance(0.5) else conv(g, x, g.channels(x), [1])
    return g.node("Concat", *g.shuffled(x, other), axis=axis)


def pool(g, x):
    op = g.pick(["MaxPool", "AveragePool"])
    if g.chance(0.15):
        return g.node(f"Global{op}", x)
    size = min(g.pick([2, 3]), g.least(x, 2), g.least(x, 3))
    settings = {"strides": [g.pick([1, 2])] * 2, "pads": [g.pick([0, size // 2])] * 4}
    if op == "AveragePool":
        settings["count_include_pad"] = g.pick([0, 1])
    return g.node(op, x, kernel_shape=[size] * 2, **settings)


def resize(g, x):
    """Resize by a factor, or to the size of another tensor, as feature pyramids do."""
    if g.chance(0.5):
        mode = g.pick(["nearest", "linear"])
        scales = np.array([1, 1, 2, g.pick([1, 2])], np.float32)
        coordinates = g.pick(["half_pixel", "asymmetric"])
        return g.node(
            "Resize", x, "", scales, mode=mode, coordinate_transformation_mode=coordinates
        )
    front, back = g.node("Shape", x, end=2), g.node("Shape", g.pick(g.maps), start=2)
    sizes = g.node("Concat", front, back, axis=0)
    return residual(g, g.node("Resize", x, "", "", sizes, mode="linear"))


def pad(g, x):
    mode = g.pick(["constant", "constant", "edge", "reflect"])
    most = [0, 2 * (mode == "constant" and g.chance(0.3)), 2, 2]
    if mode == "reflect":
        most = [min(n, g.least(x, axis) - 1) for axis, n in enumerate(most)]
    y = g.node("Pad", x, [g.pick(range(n + 1)) for n in most * 2], mode=mode)
    return conv_block(g, y) if g.chance(0.5) else y


def slice_(g, x):
    axis = g.pick([1, 2, 3])
    start = g.pick(range((g.least(x, axis) + 1) // 2))
    end = -1 if g.least(x, axis) > 2 and g.chance(0.5) else 2**31
    start, end, step = g.pick([(start, end, 1), (start, end, 2), (-1, -(2**31), -1)])
    return g.node("Slice", x, [start], [end], [axis], [step])


def split(g, x):
    """Work on one part of the channels, and perhaps join the two again."""
    if (c := g.channels(x)) == 1:
        return activation(g, x)
    first = g.pick([c // 2, g.pick(range(1, c))])
    kept, changed = g.shuffled(*g.node("Split", x, [first, c - first], axis=1, outputs=2))
    changed = epilogue(g, conv(g, changed, strides=[1]))
    return g.node("Concat", g.keep(kept), changed, axis=1) if g.chance(0.7) else changed


def softmax(g, x):
    return g.node("Softmax", x, axis=g.pick([1, 1, 2, -1]))


def transpose(g, x):
    """Work in another order of axes, and perhaps go back."""
    order = g.pick([[0, 2, 3, 1], [0, 1, 3, 2], g.shuffled(0, 1, 2, 3)])
    y = g.node("Transpose", x, perm=order)
    y = g.pick([activation, broadcast, residual, softmax, lambda g, y: y])(g, y)
    if g.chance(0.3):
        y = g.node("Concat", y, activation(g, y), axis=g.pick(range(4)))
    return g.node("Transpose", y, perm=np.argsort(order).tolist()) if g.chance(0.7) else y


def size_of(g, x, axis):
    return g.node("Unsqueeze", g.node("Gather", g.node("Shape", x), np.int64(axis)), [0])


def reshape(g, x):
    """Shuffle the channels, or work on flattened pixels, with sizes that come from Shape."""
    c, batch = g.channels(x), size_of(g, x, 0)
    if c % 2 == 0 and g.chance(0.5):
        sizes = g.node("Concat", batch, [2, c // 2], size_of(g, x, 2), [-1], axis=0)
        y = g.node("Transpose", g.node("Reshape", x, sizes), perm=[0, 2, 1, 3, 4])
    else:
        y = g.node("Reshape", x, g.node("Concat", batch, [c, -1], axis=0))
        y = g.pick([activation, broadcast, softmax])(g, y)
    return g.node("Reshape", y, g.node("Shape", x))


def detection_head(g, x):
    """Flatten the predictions of two tensors in NHWC, and join them, as SSD does."""
    rows, parts = g.pick([2, 4]), []
    for source in x, g.pick(g.like(x, but=[1, 2, 3])):
        y = g.node("Transpose", conv(g, source, rows * g.pick([1, 2])), perm=[0, 2, 3, 1])
        y = g.node("Reshape", y, g.node("Concat", size_of(g, y, 0), [-1, rows], axis=0))
        parts.append(g.pick([activation, broadcast, lambda g, y: y])(g, y))
    return softmax(g, g.node("Concat", *parts, axis=1))


def classifier(g, x):
    c, out, transposed = g.channels(x), g.pick(CHANNELS), g.pick([0, 1])
    y = g.node("Flatten", g.node("GlobalAveragePool", x))
    weight = g.normal(*((out, c) if transposed else (c, out)), scale=c**-0.5)
    settings = {"transB": transposed, "alpha": g.pick([1.0, 0.5]), "beta": g.pick([1.0, 2.0])}
    y = epilogue(g, g.node("Gemm", y, weight, g.normal(out), **settings))
    return g.node("Softmax", y) if g.chance(0.5) else g.node("Unsqueeze", y, [2, 3])


def exactly_known(g):
    """Return a tensor to round or compare: an input, since other tensors have rounding errors."""
    return g.node("Transpose", g.pick(g.inputs), perm=g.pick([[0, 1, 2, 3], [0, 1, 3, 2]]))


def integers(g, x):
    """Compute on integers, and go back to floats."""
    to = g.pick([TensorProto.INT32, TensorProto.INT64])
    dtype, y = helper.tensor_dtype_to_np_dtype(to), g.node("Mul", exactly_known(g), np.float32(16))
    y = g.node("Cast", g.node(g.pick(["Floor", "Ceil", "Round", "Identity"]), y), to=to)
    for _ in range(g.pick([1, 2, 3])):
        other = (4 * g.away_from_zero(*g.pick([(), g.per_channel(y)]))).astype(dtype)
        y = g.node(g.pick(["Add", "Sub", "Div", "Div", "Mod", "Min", "Max"]), y, other)
        y = g.pick([tile, slice_, lambda g, y: g.node(g.pick(["Neg", "Abs", "Sign"]), y)])(g, y)
    y = g.node("Cast", g.node("Concat", y, y, axis=1), to=TensorProto.FLOAT)
    return g.node("Div", y, np.float32(16))


def masked(g, x):
    """Choose between two tensors by a mask, or multiply by it."""
    source, comparisons = exactly_known(g), ["Less", "Greater", "LessOrEqual", "GreaterOrEqual"]
    a, b = (g.node(g.pick(comparisons), source, g.normal(*g.per_channel(source))) for _ in "ab")
    mask = g.node(g.pick(["And", "Or", "Xor"]), a, g.node("Not", b))
    y = conv(g, source, g.channels(source), [1])
    if g.chance(0.3):
        return g.node("Mul", *g.shuffled(y, g.node("Cast", mask, to=TensorProto.FLOAT)))
    other = g.pick([source, g.normal(), activation(g, y)])
    return epilogue(g, g.node("Where", mask, *g.shuffled(y, other)))


def tile(g, x):
    return g.node("Tile", x, g.shuffled(1, 1, g.pick([1, 2]), 2))


def along_a_line(g, x):
    """Run 1-D layers on the flattened pixels."""
    c, out = g.channels(x), g.pick(CHANNELS)
    y = g.node("Reshape", x, [0, 0, -1])
    y = g.node("Conv", y, g.normal(out, c, 3, scale=(3 * c) ** -0.5), pads=g.pick([[1, 1], [2, 0]]))
    y = g.node(g.pick(["MaxPool", "AveragePool"]), epilogue(g, y), kernel_shape=[2], pads=[0, 1])
    return g.node("Unsqueeze", activation(g, y), [g.pick([2, 3])])


BLOCKS = [
    *[conv_block] * 5, *[concat] * 3, two_branches, conv_transpose, gate, concat_other_axis,
    activation, batch_norm, residual, broadcast, pool, resize, pad, slice_, split, softmax,
    transpose, reshape, detection_head, classifier, integers, masked, tile, along_a_line,
]  # fmt: skip
