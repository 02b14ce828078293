"""This package makes an 8-bit graph of a float one, in ONNX's QDQ form.

folding.py merges batch norms into their layers, structure.py finds the tensors to round,
calibration.py gives each its range, and qdq.py writes the nodes.
"""

import collections
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from opkernels._core.entries import entry
from opkernels._core.param import flag, real
from opkernels._core.progress import Bar
from opkernels._core.tensor import Array
from opkernels._runtime.arrays import to_host
from opkernels.net.graph import Graph, nearest
from opkernels.net.inputs import by_name
from opkernels.net.model import compile
from opkernels.net.quantizer import calibration, folding
from opkernels.net.quantizer.qdq import Writer, float_inputs
from opkernels.net.quantizer.structure import Structure

MAX_ERROR = 0.08
KEPT_SAMPLES = 8  # Errors are measured on this many samples, spread over them all.


class LayerError(NamedTuple):
    """Each error is the root mean square of the difference, over the float tensor's deviation."""

    layer: str
    type: str  # "8-bit", "float", or "mixed" for 8-bit weights and inputs with a float result
    error: float  # at the layer's own result, with all the layers before it as they are returned
    alone: float | None  # at the network's last layers, if only this layer is quantised


class QuantizationReport(NamedTuple):
    """This says what quantising has cost. `print` it to see a table.

    >>> print(QuantizationReport((LayerError("stem", "8-bit", 0.012, None),), 0.012))
    layer  type    error  alone
    stem   8-bit    1.2%
    layers: 1 8-bit; error in the last layers: 1.2%
    """

    layers: tuple[LayerError, ...]
    error: float  # at the network's last layers

    def __str__(self) -> str:
        width = max(len(row.layer) for row in self.layers) + 2
        lines = [f"{'layer':{max(width, 7)}}type    error  alone"]
        for layer, kind, error, alone in self.layers:
            own = "" if alone is None else f"{alone:7.1%}"
            lines.append(f"{layer:{max(width, 7)}}{kind} {error:7.1%}{own}")
        counts = collections.Counter(row.type for row in self.layers)
        kinds = ", ".join(f"{count} {kind}" for kind, count in sorted(counts.items()))
        total = f"layers: {kinds}; error in the last layers: {self.error:.1%}"
        return "\n".join([*lines, total])


@entry
def quantize(
    graph: Graph,
    samples: Iterable[Any],
    device: str | None = None,
    *,
    max_error: float = MAX_ERROR,
    keep: str | Sequence[str] = (),
    byte_inputs: bool = False,
    report: Callable[[QuantizationReport], object] | None = None,
) -> Graph:
    """Return `graph` in 8 bits, with ranges measured on `samples`. See docs/quantisation.md.

    samples: real inputs, each what a call of the model takes. They are read once. An array with the
        input's rank is taken as batches of one.
    device: where the network runs meanwhile.
    max_error: a layer stays in float if quantising it alone disturbs the results by more than this
        share of their standard deviation. `math.inf` quantises every layer.
    keep: names of layers that stay in float anyway.
    byte_inputs: the graph then takes uint8, as its `quantisation` and `preprocessing` say.
    report: is called with the error by layer, as in `report=print`.

    >>> from opkernels import net
    >>> graph = net.zoo.squeezenet_v1_1().select("pool1", {"data": (1, 3, 9, 9)})
    >>> samples = np.random.default_rng(0).random((2, 3, 9, 9), np.float32)
    >>> quantize(graph, samples, "reference").nodes[0].op
    'QuantizeLinear'
    """
    if not isinstance(graph, Graph):
        raise TypeError(
            f"graph must come from net.load, net.zoo or net.Builder, not be {graph!r:.60}"
        )
    if not real("max_error", max_error) >= 0:
        raise ValueError(f"max_error must be at least 0, not {max_error}")
    if report is not None and not callable(report):
        raise TypeError(f"report must be a function, such as print, not {report!r:.60}")
    structure = Structure(folding.prepared(graph))
    layers = _allowed(structure, [keep] if isinstance(keep, str) else list(keep))
    batches = _batches(graph, samples)
    inputs = float_inputs(structure.graph) if flag("byte_inputs", byte_inputs) else ()
    ranges = calibration.calibrate(structure, batches, device, KEPT_SAMPLES, inputs)
    trial = _Trials(Writer(structure, ranges), ranges.samples, device)
    alone = trial.culprits(layers, max_error)
    layers = [layer for layer in layers if alone.get(layer, 0) <= max_error]
    if report:
        report(trial.report(layers, alone))
    return trial.writer.graph(layers, bool(inputs)).graph


def _allowed(structure: Structure, keep: Sequence[str]) -> list[str]:
    """Return the layers that may be quantised, each as its result's name."""
    names = {name for y, node in structure.layers.items() for name in (node.name, y)}
    for name in keep:
        if name not in names:
            raise ValueError(
                f"keep names {name!r}, which is no convolution or dense layer{nearest(name, names)}"
            )
    return [y for y, node in structure.layers.items() if y not in keep and node.name not in keep]


def _batches(graph: Graph, samples: Any) -> Iterable[Mapping[str, Array]]:
    if hasattr(samples, "shape"):
        ranks = [given.shape and len(given.shape) for given in graph.inputs.values()]
        samples = samples[:, None] if ranks != [len(samples.shape) - 1] else samples
    elif hasattr(samples, "get_next"):  # This is a reader for ONNX Runtime's quantiser.
        samples = iter(samples.get_next, None)
    elif isinstance(samples, str | bytes | Mapping) or not isinstance(samples, Iterable):
        raise TypeError(f"samples must be an iterable of the model's inputs, not {samples!r:.60}")
    total = len(samples) if hasattr(samples, "__len__") else None
    with Bar("calibrating", total) as bar:
        for sample in samples:
            given = sample if isinstance(sample, tuple | list) else [sample]
            if len(given) == len(graph.signature) + 1:
                raise TypeError(
                    f"a sample has {len(given)} items, which is one more than the model's inputs;"
                    " leave out the labels, as in (x for x, _ in loader)"
                )
            yield by_name(graph, given)
            bar.advance()


class _Trials:
    """This measures the error of a graph in which some layers are quantised."""

    def __init__(self, writer: Writer, samples: Sequence[Any], device: str | None) -> None:
        self.writer, self._samples, self._device = writer, samples, device
        self._ends = writer.structure.ends
        self._exact = list(self._results(writer.structure.graph, self._ends))

    def culprits(self, layers: Sequence[str], most: float) -> dict[str, float]:
        """Return the errors of the layers that were tried alone, which include all above `most`.

        The layers' errors add up. So a group that passes as a whole needs no further trial.
        """
        alone, groups = {}, [layers] if layers and most < np.inf else []
        with Bar("trying layers", len(layers)) as bar:
            while groups:
                error = self._error(group := groups.pop())
                if len(group) == 1:
                    alone[group[0]] = error
                if error <= most or len(group) == 1:
                    bar.advance(len(group))
                else:
                    groups += group[len(group) // 2 :], group[: len(group) // 2]
        return alone

    def report(self, layers: Sequence[str], alone: Mapping[str, float]) -> QuantizationReport:
        structure, (graph, seen_as) = self.writer.structure, self.writer.graph(layers)
        nodes = [
            node
            for node in structure.graph.nodes
            if node.outputs[0] in structure.layers or node.op == "ConvTranspose"
        ]
        results = [structure.results.get(node.outputs[0], node.outputs[0]) for node in nodes]
        exact = self._results(structure.graph, results)
        errors = _errors(exact, self._results(graph, [seen_as.get(y, y) for y in results]))
        rows = []
        for node, result, error in zip(nodes, results, errors, strict=True):
            y = node.outputs[0]
            kind = "float" if y not in layers else "8-bit" if result in seen_as else "mixed"
            rows.append(LayerError(node.name, kind, error, alone.get(y)))
        return QuantizationReport(tuple(rows), self._error(layers))

    def _error(self, layers: Sequence[str]) -> float:
        errors = _errors(self._exact, self._results(self.writer.graph(layers).graph, self._ends))
        return float(np.sqrt(np.mean(np.square(errors))))

    def _results(self, graph: Graph, names: Sequence[str]) -> Iterable[list[np.ndarray]]:
        model = compile(graph, self._device, outputs=names)
        for sample in self._samples:
            made = model({name: sample[name] for name in model.graph.inputs})
            yield [to_host(made[name] if isinstance(made, dict) else made) for name in names]


def _errors(exact: Iterable[list[np.ndarray]], results: Iterable[list[np.ndarray]]) -> list[float]:
    """Return each tensor's error over all the samples."""
    sums = sum(
        np.array(
            [(np.square(b - a).sum(dtype=float), a.var(dtype=float) * a.size) for a, b in pairs]
        )
        for pairs in itertools.starmap(zip, zip(exact, results, strict=True))
    )
    differences, deviations = np.transpose(sums)
    return np.sqrt(differences / np.maximum(deviations, 1e-30)).tolist()
