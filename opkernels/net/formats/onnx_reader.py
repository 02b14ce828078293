"""This module reads an ONNX file into a graph."""

import collections
import functools
import math
from collections.abc import Callable, Iterable
from typing import Any

import onnx
from onnx import helper, numpy_helper

from opkernels._core.errors import ModelError
from opkernels.net import branches, limits
from opkernels.net.branches import BRANCHES, Branch
from opkernels.net.formats import files, metadata, onnx_model
from opkernels.net.formats.onnx_upgrade import Upgrade
from opkernels.net.formats.order import in_order
from opkernels.net.graph import Graph, Input, Node

OLDEST_OPSET = 7
_Parameter = onnx.defs.OpSchema.FormalParameterOption


def read(source: files.Source, select: Callable[[Graph], Graph]) -> Graph:
    with files.reading(source):
        try:
            graph = _graph(onnx_model.decoded(source), source.stem)
        except onnx.checker.ValidationError as error:
            raise ModelError(f"it is damaged: {error}") from error
    graph = select(graph)
    with files.reading(source):
        for node in branches.flattened(graph.nodes):
            try:
                limits.check_limit("its outputs number", len(node.outputs), limits.MAX_OUTPUTS)
                limits.check_windows(node.attributes if node.op.isalnum() else {})
            except ModelError as error:
                raise ModelError(f"{node.op} {node.name}: {error}") from None
    return graph


def _graph(model: onnx.ModelProto, name: str) -> Graph:
    opsets = {entry.domain or "ai.onnx": entry.version for entry in model.opset_import}
    opset, body = opsets.get("ai.onnx", OLDEST_OPSET), model.graph
    if opset < OLDEST_OPSET and not all(_is_unchanged(n.op_type, opset) for n in body.node):
        raise ModelError(f"it has opset {opset}, and the oldest that can be read is {OLDEST_OPSET}")
    if body.sparse_initializer:
        raise ModelError("it has sparse initializers")
    constants = {_name(tensor.name): _array(tensor) for tensor in body.initializer}
    declared = {_name(value.name): _input(value) for value in body.input}
    inputs = {name: given for name, given in declared.items() if name not in constants}
    defaults = {name: given for name, given in declared.items() if name in constants}
    nodes = [_node(proto, opset) for proto in body.node]
    scopes = _Scopes(opset, (*constants, *declared, *(n for node in nodes for n in node.outputs)))
    nodes = in_order([scopes.with_branches(node, {}) for node in nodes], {*constants, *inputs})
    made = {name for node in nodes for name in node.outputs if name}
    if twice := made.intersection((*constants, *inputs)):
        raise ModelError(f"{min(twice)!r} is both given and computed")
    outputs = tuple(_name(value.name) for value in body.output)
    if absent := set(outputs).difference(made, constants, inputs):
        raise ModelError(f"nothing makes its output {min(absent)!r}")
    upgrade = Upgrade(opset, constants, scopes.taken, defaults)
    nodes = [new for node in nodes for new in upgrade(node)]
    own = {_text(entry.key): _text(entry.value) for entry in model.metadata_props}
    text = own.pop(metadata.KEY, None)
    graph = Graph(name, inputs, outputs, tuple(nodes), constants, metadata=own, defaults=defaults)
    return graph if text is None else metadata.apply_json(text, graph)


class _Scopes:
    """This reads the branches of Ifs, and renames their tensors where a name is taken."""

    def __init__(self, opset: int, taken: Iterable[str]) -> None:
        self._opset, self.taken = opset, set(taken)

    def with_branches(self, node: Node, names: Any) -> Node:
        """Convert the branches of a node, if it is an If. `names` has the renamings in force."""
        if node.op != "If":
            return node
        return branches.with_branches(
            node, (self._branch(node, node.attributes[key], names) for key in BRANCHES)
        )

    def _branch(self, owner: Node, body: onnx.GraphProto, outer: Any) -> Branch:
        if body.input or body.sparse_initializer or len(body.output) != len(owner.outputs):
            raise ModelError(
                f"each branch of If {owner.name} must have {len(owner.outputs)} outputs, and no"
                " inputs or sparse initializers"
            )
        given = [(_name(tensor.name), _array(tensor)) for tensor in body.initializer]
        nodes = [Node("Constant", name, (), (name,), {"value": array}) for name, array in given]
        nodes += [_node(proto, self._opset) for proto in body.node]
        own = {name: self._unique(name) for node in nodes for name in node.outputs if name}
        names = collections.ChainMap(own, outer)
        for i, node in enumerate(nodes):
            inputs, outputs = (tuple(names.get(n, n) for n in each) for each in node[2:4])
            nodes[i] = self.with_branches(node._replace(inputs=inputs, outputs=outputs), names)
        # ONNX wants each result to be made by a node of the branch, which a constant would not be.
        results = tuple(self._unique(f"{owner.name}/result") for _ in body.output)
        for value, result in zip(body.output, results, strict=True):
            source = names.get(_name(value.name), _name(value.name))
            nodes.append(Node("Identity", result, (source,), (result,), {}))
        return Branch(tuple(in_order(nodes, set(Branch(tuple(nodes), ()).outer_names()))), results)

    def _unique(self, name: str) -> str:
        while name in self.taken:
            name = f"{name}/{len(self.taken)}"
        self.taken.add(name)
        return name


def _is_unchanged(op: str, opset: int) -> bool:
    """Return whether an operator, such as Not, has had one definition since `opset`."""
    return op in _versions() and _versions()[op][-1].since_version <= opset


def _text(value: str | bytes) -> str:
    """Return a protobuf string as text. One that is not UTF-8 is decoded as bytes."""
    return value if isinstance(value, str) else value.decode(errors="backslashreplace")


def _name(value: str | bytes) -> str:
    if not value:
        raise ModelError("one of its inputs, outputs or initializers has no name")
    return _text(value)


def _array(tensor: onnx.TensorProto) -> Any:
    name, shape = f"its tensor {_text(tensor.name)}", tuple(tensor.dims)
    limits.Budget().check_tensor(name, shape)
    # No type packs more than four values into a byte.
    if min(shape, default=0) < 0 or math.prod(shape) > 4 * tensor.ByteSize():
        raise ModelError(f"{name} does not have the values for its shape, {shape}")
    return numpy_helper.to_array(tensor)


def _input(value: onnx.ValueInfoProto) -> Input:
    kind = value.type.tensor_type
    if not kind.elem_type:  # It is no tensor, which matters only if something reads it.
        return Input(None, "object")
    sizes = tuple(
        d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else None
        for d in kind.shape.dim
    )
    dtype = helper.tensor_dtype_to_np_dtype(kind.elem_type).name
    return Input(sizes if kind.HasField("shape") else None, dtype)


def _node(proto: onnx.NodeProto, opset: int) -> Node:
    """Convert a node. One that breaks its operator's definition gets an `op` that says how.

    That node is then refused like any operator that the library lacks, unless it is pruned.
    """

    def plain(value: Any) -> Any:
        if isinstance(value, list):
            return tuple(map(plain, value))
        if isinstance(value, onnx.TensorProto):
            return _array(value)
        return _text(value) if isinstance(value, bytes) else value

    op, given = _text(proto.op_type), [a for a in proto.attribute if a.name[:2] != "__"]
    inputs, outputs = (tuple(map(_text, names)) for names in (proto.input, proto.output))
    outputs = outputs or ("",)
    if proto.domain not in ("", "ai.onnx"):
        op = f"{_text(proto.domain)}.{op}"
    elif fault := _fault(op, opset, inputs, outputs, {_text(a.name): a.type for a in given}):
        op = f"{op} {fault}"
    attributes = {_text(a.name): plain(helper.get_attribute_value(a)) for a in given}
    return Node(op, _text(proto.name) or outputs[0], inputs, outputs, attributes)


def _fault(
    op: str, opset: int, inputs: tuple[str, ...], outputs: tuple[str, ...], types: dict[str, int]
) -> str | None:
    """Return how a node departs from its operator's definition, or None if it does not."""
    if not (versions := _versions().get(op)):
        return None
    first = max((i for i, each in enumerate(versions) if each.since_version <= opset), default=0)
    own, at = versions[first], f"at opset {opset}"
    # A saved graph keeps the attributes of later opsets. Resize was defined anew at opset 11.
    later = [own] if op == "Resize" and opset < 11 else versions[first:]
    for name, kind in types.items():
        wanted = next((each.attributes[name] for each in later if name in each.attributes), None)
        if wanted is None:
            return f"with the attribute {name} {at}"
        if kind != int(wanted.type) and (kind, wanted.type.name) != (
            onnx.AttributeProto.INT,
            "FLOAT",
        ):
            return f"with an attribute {name} that is not of type {wanted.type.name}"
    if absent := [name for name, a in own.attributes.items() if a.required and name not in types]:
        return f"without the attribute {absent[0]}"
    for what, names, formals, least, most in (
        ("input", inputs, own.inputs, own.min_input, own.max_input),
        ("output", outputs, own.outputs, own.min_output, own.max_output),
    ):
        if len(names) < least or any(names[most:]):
            return f"with {len(names)} {what}s {at}"
        for i, name in enumerate(names[:most] if what == "input" else ()):
            formal = formals[min(i, len(formals) - 1)]
            # Exporters leave out the inputs of Resize that opset 11 requires to be empty.
            if not name and formal.option != _Parameter.Optional and (op != "Resize" or not i):
                return f"without its input {formal.name}"
    return None


@functools.cache
def _versions() -> dict[str, list[Any]]:
    """Return the definitions of each operator, oldest first."""
    found = collections.defaultdict(list)
    for each in sorted(onnx.defs.get_all_schemas_with_history(), key=lambda s: s.since_version):
        if not each.domain:
            found[each.name].append(each)
    return dict(found)
