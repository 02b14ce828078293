"""Caffe, TensorFlow and Torch7 files, written byte by byte and with none of the readers' code.

OpenCV 4 and OpenVINO read what these write, which vouches for them.
"""

import struct

import numpy as np


def message(*fields):
    """Protobuf's encoding of (number, value) pairs. A list is a repeated field."""
    parts = []
    for number, values in fields:
        for value in values if isinstance(values, list) else [values]:
            if isinstance(value, float):
                parts += [_varint(number << 3 | 5), struct.pack("<f", value)]
            elif isinstance(value, int):
                parts += [_varint(number << 3), _varint(value % 2**64)]
            else:
                body = value.encode() if isinstance(value, str) else value
                parts += [_varint(number << 3 | 2), _varint(len(body)), body]
    return b"".join(parts)


def _varint(n):
    return bytes([n]) if n < 128 else bytes([n & 127 | 128]) + _varint(n >> 7)


def random(seed, *shape, around=0.0):
    """Weights that keep values near 1."""
    spread = 0.2 if len(shape) == 1 else (np.prod(shape) / max(shape[0], shape[-1])) ** -0.5
    return np.float32(around + spread * np.random.default_rng(seed).uniform(-1.7, 1.7, shape))


class Caffe:
    def __init__(self, *shape, old=False):
        self.text = 'name: "test"\ninput: "data"\n' + "".join(f"input_dim: {n}\n" for n in shape)
        self.shape, self._old, self._weights, self._last = shape, old, [], "data"

    def layer(self, kind, settings="", *blobs, bottom=None, top=None, name=None):
        """A blob may be a shape, for random values. `bottom` is by default the last top."""
        name = name or f"{kind.lower()}{len(self._weights)}"
        bottoms, tops = (self._last if bottom is None else bottom).split(), (top or name).split()
        links = [f'bottom: "{b}"' for b in bottoms] + [f'top: "{t}"' for t in tops]
        start = f"layers {{ type: {kind}" if self._old else f'layer {{ type: "{kind}"'
        self.text += f'{start} name: "{name}" {" ".join(links)}\n  {settings}\n}}\n'
        arrays = [random(len(self.text), *b) if isinstance(b, tuple) else b for b in blobs]
        blobs = [self._blob(np.float32(array)) for array in arrays]
        fields = ((4, name), (6, blobs)) if self._old else ((1, name), (2, kind), (7, blobs))
        self._weights.append(message(*fields))
        self._last = tops[0]
        return self

    def _blob(self, array):
        if self._old:
            return message(*enumerate((1, 1, 1, *array.shape)[-4:], 1), (5, array.tobytes()))
        return message((7, message((1, list(array.shape)))), (5, array.tobytes()))

    def save(self, folder):
        files = folder / "net.prototxt", folder / "net.caffemodel"
        files[0].write_text(self.text)
        files[1].write_bytes(message((1, "test"), (2 if self._old else 100, self._weights)))
        return files


class TensorFlow:
    """Call an operator by its name. An input that is no name becomes a Const."""

    TYPES = {"float32": 1, "float64": 2, "int32": 3, "int64": 9, "bool": 10, "float16": 19}  # noqa: RUF012

    def __init__(self, *shape):
        self.nodes, self.shape = [], shape
        self.x = self.node("Placeholder", name="input", dtype=np.float32, shape={"shape": shape})

    def __getattr__(self, op):
        return lambda *inputs, **given: self.node(op, *inputs, **{"T": np.float32, **given})

    def node(self, op, *inputs, name=None, **attributes):
        inputs = [x if isinstance(x, str) else self.constant(x) for x in inputs]
        name = name or f"{op}_{len(self.nodes)}"
        entries = [message((1, key), (2, self._value(v))) for key, v in attributes.items()]
        self.nodes.append(message((1, name), (2, op), (3, inputs), (5, entries)))
        return name

    def constant(self, value):
        if not isinstance(array := value, np.ndarray):
            array = np.array(value)
            array = array.astype({"f": np.float32, "i": np.int32, "b": bool}[array.dtype.kind])
        return self.node("Const", dtype=array.dtype.type, value=array)

    def weights(self, *shape, around=0.0):
        """As freezing leaves a variable."""
        return self.Identity(random(len(self.nodes), *shape, around=around))

    def _value(self, value):
        if isinstance(value, np.ndarray):
            shape = message((2, [message((1, n)) for n in value.shape]))
            kind = self.TYPES[value.dtype.name]
            return message((8, message((1, kind), (2, shape), (4, value.tobytes()))))
        if isinstance(value, dict):
            return message((7, message((2, [message((1, n)) for n in value["shape"]]))))
        if isinstance(value, type):
            return message((6, self.TYPES[np.dtype(value).name]))
        if isinstance(value, list):
            return message((1, message((3, value))))
        if isinstance(value, bytes):
            return value
        return message(({str: 2, int: 3, float: 4, bool: 5}[type(value)], value))

    def save(self, folder):
        (file := folder / "net.pb").write_bytes(message((1, self.nodes), (4, message((1, 27)))))
        return (file,)


class Module:
    """An object of Torch7's. The class is of the package nn, unless it names one."""

    def __init__(self, kind, *modules, **fields):
        self.kind = kind if "." in kind else f"nn.{kind}"
        self.fields = fields | ({"modules": list(modules)} if modules else {})

    def save(self, folder):
        (file := folder / "net.t7").write_bytes(torch7(self))
        return (file,)


class Storage:
    def __init__(self, values):
        self.values = np.asarray(values)


class Raw(bytes):
    """Written as it is."""


def torch7(value, seen=None):
    seen = {} if seen is None else seen

    def text(string):
        return struct.pack("<i", len(string)) + string.encode()

    if isinstance(value, Raw):
        return value
    if value is None or isinstance(value, bool):
        return struct.pack("<i", 0) if value is None else struct.pack("<ii", 5, value)
    if isinstance(value, int | float):
        return struct.pack("<id", 1, value)
    if isinstance(value, str):
        return struct.pack("<i", 2) + text(value)
    is_table, again = isinstance(value, dict | list), id(value) in seen
    index, _ = seen.setdefault(id(value), (len(seen) + 1, value))
    head = struct.pack("<ii", 3 if is_table else 4, index)
    if again:
        return head
    if is_table:
        items = value if isinstance(value, dict) else dict(enumerate(value, 1))
        pairs = (torch7(part, seen) for item in items.items() for part in item)
        return head + struct.pack("<i", len(items)) + b"".join(pairs)
    if isinstance(value, Module):
        gpus = torch7([1, 2], seen) if (parallel := "DataParallelTable" in value.kind) else b""
        return (
            head
            + text(f"V {3 if parallel else 1}")
            + text(value.kind)
            + gpus
            + torch7(value.fields, seen)
        )
    array = value.values if isinstance(value, Storage) else value
    name = {"float32": "Float", "float64": "Double", "int64": "Long"}[array.dtype.name]
    if isinstance(value, Storage):
        return (
            head
            + text("V 1")
            + text(f"torch.{name}Storage")
            + struct.pack("<q", array.size)
            + array.tobytes()
        )
    steps = [int(np.prod(array.shape[i + 1 :])) for i in range(array.ndim)]
    layout = struct.pack(f"<i{2 * array.ndim + 1}q", array.ndim, *array.shape, *steps, 1)
    return head + text("V 1") + text(f"torch.{name}Tensor") + layout + torch7(Storage(array), seen)
