"""Read a Caffe definition and its weights into the graph that Caffe runs in its TEST phase."""

import collections
from collections.abc import Callable, Iterator
from typing import Any

from opkernels._core.errors import ModelError
from opkernels.net.formats import files, schema
from opkernels.net.formats.caffe import arithmetic, blobs, definition, shapes  # noqa: F401
from opkernels.net.formats.caffe.layers import RULES
from opkernels.net.graph import Graph, Input, Node
from opkernels.net.limits import check_layer_count

_SINKS = ("Accuracy", "Silence", "HDF5Output")  # Like the losses, these give nothing at inference.


def read(
    prototxt: files.Source,
    caffemodel: files.Source | None,
    seed: int | None,
    select: Callable[[Graph], Graph],
) -> Graph:
    with files.reading(prototxt):
        net = definition.parsed(prototxt)
    with files.reading(caffemodel):
        stored = blobs.stored(caffemodel) if caffemodel else {}
    with files.reading(prototxt):
        source = _linked(net, prototxt.stem, stored, seed)
    source = select(source)
    with files.reading(f"{prototxt} with {caffemodel}" if caffemodel else prototxt):
        return RULES.translated(source)


def _linked(net: Any, name: str, stored: dict[str, list[Any]], seed: int | None) -> Graph:
    """Link the untranslated layers into a graph in which every tensor is written once.

    A blob that is overwritten in place gives its name to its last value, and the earlier values are
    named BLOB#n. An input always keeps its name.
    """
    check_layer_count(len(net.layer) + len(net.layers))
    layers = [
        (_type(layer), layer)
        for layer in (*net.layer, *net.layers)
        if _runs_at_inference(layer, net.state)
    ]
    layers = [(kind, layer) for kind, layer in layers if kind not in _SINKS and "Loss" not in kind]
    batched = not any(_fixes_batch(kind, layer) for kind, layer in layers)
    writes = collections.Counter([*net.input, *(top for _, layer in layers for top in layer.top)])
    written, namesakes = collections.Counter[str](), collections.Counter[str]()
    current: dict[str, str] = {}

    def write(blob: str, is_input: bool = False) -> str:
        if not blob or (is_input and written[blob]):
            raise ModelError(f"it has a blob with no name, or declares an input twice: {blob!r}")
        written[blob] += 1
        plain = is_input or (written[blob] == writes[blob] and blob not in inputs)
        current[blob] = blob if plain else f"{blob}#{written[blob]}"
        return current[blob]

    def declare(blob: str, sizes: Any) -> None:
        if min(sizes, default=1) < 1:
            raise ModelError(f"its input {blob} has shape {tuple(sizes)}")
        shape = (None if batched else sizes[0], *sizes[1:]) if sizes else None
        inputs[write(blob, True)] = Input(shape, flexible=True)

    inputs: dict[str, Input] = {}
    for blob, sizes in _inputs(net):
        declare(blob, sizes)
    nodes = []
    branches = {x for kind, layer in layers if kind == "Eltwise" for x in layer.bottom[-1:]}
    for kind, layer in layers:
        if kind == "Input" or kind.endswith("Data"):
            for blob, sizes in _data_layer_inputs(kind, layer):
                declare(blob, sizes)
            continue
        if absent := [blob for blob in layer.bottom if blob not in current]:
            later = "only a later layer makes: the layers form a cycle or are out of order"
            cause = later if writes[absent[0]] else "nothing makes"
            raise ModelError(f"its layer {layer.name} reads {absent[0]!r}, which {cause}")
        if again := [top for top in layer.top if top in current and top not in layer.bottom]:
            raise ModelError(f"two of its layers make {again[0]!r}")
        if not layer.top:
            raise ModelError(f"its layer {layer.name} has no top")
        bottoms, earlier = tuple(current[blob] for blob in layer.bottom), namesakes[layer.name]
        tops, kept = tuple(map(write, layer.top)), stored.get(layer.name, [[]])
        own = f"{layer.name}#{earlier + 1}" if earlier else layer.name or tops[0]
        namesakes[layer.name] += 1
        weights = blobs.Blobs(own, kept[min(earlier, len(kept) - 1)], seed)
        settings = {"layer": layer, "blobs": weights, "ends_branch": layer.top[0] in branches}
        nodes.append(Node(kind, own, bottoms, tops, settings))
    read = {tensor for node in nodes for tensor in node.inputs}
    masks = {node.outputs[-1] for node in nodes if node.op == "Pooling" and node.outputs[1:]}
    outputs = tuple(
        top for node in nodes for top in node.outputs if top not in read and top not in masks
    )
    if not outputs:
        raise ModelError("it has no layer that runs at inference")
    return Graph(name, inputs, outputs, tuple(nodes), {})


def _type(layer: Any) -> str:
    if isinstance(layer.type, int):
        return definition.OLD_TYPES[layer.type].replace("_", "")
    python = layer.python_param.layer
    return f"Python {python}" if layer.type == "Python" else layer.type or "(no type)"


def _runs_at_inference(layer: Any, state: Any) -> bool:
    def meets(rule: Any) -> bool:
        return (
            schema.enum_name(rule, "phase") == "TEST"
            and rule.min_level <= state.level <= rule.max_level
            and set(rule.stage) <= set(state.stage)
            and set(rule.not_stage).isdisjoint(state.stage)
        )

    return any(map(meets, layer.include)) if layer.include else not any(map(meets, layer.exclude))


def _fixes_batch(kind: str, layer: Any) -> bool:
    """Return whether a layer hard-codes the batch size.

    If no layer does, the declared batch size, which is often 10, is only a suggestion.
    """
    if kind == "Slice":
        return shapes.slice_axis(layer.slice_param) == 0
    reshape = layer.reshape_param
    return kind == "Reshape" and reshape.axis == 0 and [*reshape.shape.dim, 0][0] > 0


def _inputs(net: Any) -> Iterator[tuple[str, Any]]:
    sizes = [shape.dim for shape in net.input_shape]
    sizes = sizes or [net.input_dim[i : i + 4] for i in range(0, len(net.input_dim), 4)]
    if sizes and len(sizes) != len(net.input):
        raise ModelError(f"it has {len(net.input)} inputs, and shapes for {len(sizes)}")
    return zip(net.input, sizes or [()] * len(net.input), strict=True)


def _data_layer_inputs(kind: str, layer: Any) -> Iterator[tuple[str, Any]]:
    """Yield a data layer's tops and their shapes, as inputs. Unread ones are pruned later."""
    sizes = [shape.dim for shape in layer.input_param.shape]
    memory, side = layer.memory_data_param, layer.transform_param.crop_size
    if kind == "MemoryData":
        sizes = [(memory.batch_size, memory.channels, memory.height, memory.width)]
    elif side:
        sizes = [(1, 1 if layer.transform_param.force_gray else 3, side, side)]
    rest = sizes[0] if kind == "Input" and len(sizes) == 1 else ()
    return ((top, sizes[i] if i < len(sizes) else rest) for i, top in enumerate(layer.top))
