"""This module writes a graph's QuantizeLinear and DequantizeLinear nodes, and rounds its weights.

Activations are uint8. Weights are int8, symmetric, with a scale for each output channel.
"""

import dataclasses
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np

from opkernels.net.graph import Graph, Node
from opkernels.net.quantizer.calibration import Ranges
from opkernels.net.quantizer.structure import Kind, Structure

MAX_BIAS = 2**29  # This leaves int32 room for the products.


class Written(NamedTuple):
    graph: Graph
    dequantised: dict[str, str]  # the name of each rounded tensor's rounded values


def float_inputs(graph: Graph) -> list[str]:
    return [name for name, given in graph.inputs.items() if "float" in given.dtype]


class Writer:
    def __init__(self, structure: Structure, ranges: Ranges) -> None:
        self.structure, self._ranges = structure, ranges
        graph = structure.graph
        self._taken = {*graph.inputs, *graph.constants, *structure.producers}
        self._constants: dict[str, np.ndarray] = {}
        self._pairs = {x: self._pair(x) for x in ranges.quantisations}
        self._weights = {y: self._layer(node) for y, node in structure.layers.items()}

    def graph(self, layers: Collection[str], byte_inputs: bool = False) -> Written:
        """Return the graph in which these layers, and what lies between them, work on bytes."""
        structure, graph = self.structure, self.structure.graph
        on_bytes, rounded = structure.rounding(layers)
        rounded &= self._pairs.keys()
        dequantised = {x: self._pairs[x][1].outputs[0] for x in rounded}
        # A kernel that gives bytes has no floats to give, so everything reads those bytes.
        only_bytes = {y for node in on_bytes for y in structure.producers[node].outputs}
        only_bytes |= {structure.results[y] for y in on_bytes if y in structure.results}
        nodes = [node for x in graph.inputs if x in rounded for node in self._pairs[x]]
        for node in graph.nodes:
            y = node.outputs[0]
            wanted = only_bytes.intersection(node.inputs) if node.op != "If" else set()
            wanted |= set(structure.data(node) if y in on_bytes else ())
            inputs = [dequantised[x] if x in wanted and x in rounded else x for x in node.inputs]
            if y in on_bytes and structure.kinds[y] is Kind.LAYER:
                nodes += self._weights[y]
                inputs[1 : 1 + len(self._weights[y])] = (n.outputs[0] for n in self._weights[y])
            nodes.append(node._replace(inputs=tuple(inputs)))
            nodes += [new for made in node.outputs if made in rounded for new in self._pairs[made]]
        constants = {**graph.constants, **self._constants}
        made = dataclasses.replace(graph, nodes=tuple(nodes), constants=constants).select()
        return Written(self._taking_bytes(made) if byte_inputs else made, dequantised)

    def _taking_bytes(self, graph: Graph) -> Graph:
        """Return the graph with each float input as uint8, which all its readers dequantise."""
        names = float_inputs(graph)
        first = [
            self._pairs[x][1]._replace(inputs=(x, *self._pairs[x][1].inputs[1:])) for x in names
        ]
        renamed = {node.inputs[0]: node.outputs[0] for node in first}
        dropped = [node for x in names for node in self._pairs[x]]
        rest = (node.renamed(renamed) for node in graph.nodes if node not in dropped)
        inputs = {x: graph.inputs[x]._replace(dtype="uint8") for x in names}
        settings = {"dtype": "uint8", "quant": tuple(self._ranges.quantisations[names[0]])}
        return dataclasses.replace(
            graph, inputs={**graph.inputs, **inputs}, nodes=(*first, *rest),
            constants={**graph.constants, **self._constants},
            preprocessing=graph.preprocessing and {**graph.preprocessing, **settings},
        ).select()  # fmt: skip

    def _pair(self, x: str) -> tuple[Node, Node]:
        scale, zero = self._ranges.quantisations[x]
        given = (
            self._constant(f"{x}/scale", np.float32(scale)),
            self._constant(f"{x}/zero", np.uint8(zero)),
        )
        levels, rounded = self._name(f"{x}/quantised"), self._name(f"{x}/dequantised")
        return (
            Node("QuantizeLinear", levels, (x, *given), (levels,), {}),
            Node("DequantizeLinear", rounded, (levels, *given), (rounded,), {}),
        )

    def _layer(self, node: Node) -> list[Node]:
        """Return the nodes that dequantise a layer's weights and its bias."""
        known, (x, weight_name, bias_name) = self.structure.graph.constants, (*node.inputs, "")[:3]
        axis = 0 if node.op == "Conv" or node.attributes.get("transB") else 1
        weight = np.moveaxis(known[weight_name], axis, 0).astype(np.float32)
        rows, unit = weight.reshape(len(weight), -1), self._ranges.quantisations[x].scale
        bias = known.get(bias_name, np.zeros(len(rows))).astype(float)
        if not np.isfinite(rows).all() or not np.isfinite(bias).all():
            raise ValueError(f"the weights of {node.name} are not finite")
        is_plain = node.attributes.get("alpha", 1) == node.attributes.get("beta", 1) == 1
        has_bias = node.op == "Conv" or (bias_name and is_plain and bias.shape == (len(rows),))
        least = np.abs(bias) / (unit * MAX_BIAS) if has_bias else 0
        scales = np.maximum(np.maximum(np.abs(rows).max(1) / 127, least), 2.0**-60).astype(
            np.float32
        )
        levels = np.rint(rows / scales[:, None])
        if node.op == "Conv" and self._ranges.means[x].ndim:
            # Rounding the weights shifts each channel's mean, which its bias can undo.
            groups = node.attributes.get("group", 1)
            errors = (levels * scales[:, None] - rows).reshape(
                groups, -1, *weight.shape[1:2], weight[0, 0].size
            )
            bias = (
                bias - (errors.sum(3) * self._ranges.means[x].reshape(groups, 1, -1)).sum(2).ravel()
            )
        levels = np.moveaxis(levels.astype(np.int8).reshape(weight.shape), 0, axis)
        nodes = [self._dequantise(f"{node.name}/weight", levels, scales, axis)]
        if has_bias:
            steps = np.float32(unit) * scales
            whole = np.rint(bias / steps).clip(-2 * MAX_BIAS, 2 * MAX_BIAS).astype(np.int32)
            nodes.append(self._dequantise(f"{node.name}/bias", whole, steps, 0))
        return nodes

    def _dequantise(self, stem: str, levels: np.ndarray, scales: np.ndarray, axis: int) -> Node:
        arrays = {"quantised": levels, "scale": scales, "zero": np.zeros_like(scales, levels.dtype)}
        inputs = tuple(self._constant(f"{stem}/{part}", array) for part, array in arrays.items())
        return Node("DequantizeLinear", name := self._name(stem), inputs, (name,), {"axis": axis})

    def _constant(self, stem: str, value: Any) -> str:
        self._constants[name := self._name(stem)] = np.array(value, order="C")
        return name

    def _name(self, name: str) -> str:
        while name in self._taken:
            name += "_"
        self._taken.add(name)
        return name
