"""This module measures a network's tensors, and gives each the range that loses least."""

import contextlib
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from opkernels._core.quantised import single
from opkernels._core.tensor import Array, Quantisation
from opkernels._runtime.arrays import to_host
from opkernels.net.limits import Budget
from opkernels.net.lowering import constants
from opkernels.net.model import compile
from opkernels.net.quantizer.structure import Kind, Structure

# A histogram has a bin for each value of a float's first 14 bits. So it needs no range in advance,
# and its bins are 3% wide.
_SHIFT = 18
_CENTRES = (np.arange(1 << 32 - _SHIFT, dtype=np.uint32) << _SHIFT | 1 << _SHIFT - 1).view("f")
# Each end of a range is tried at these shares of the extreme that was seen.
_SHARES = 2.0 ** np.linspace(0, -6, 49)


class Ranges(NamedTuple):
    quantisations: dict[str, Quantisation]
    means: dict[str, np.ndarray]  # of each channel that a convolution reads
    samples: list[Mapping[str, Array]]  # a few, from all over the samples


class _Seen:
    def __init__(self) -> None:
        self.counts, self.low, self.high = np.zeros(len(_CENTRES), np.int64), 0.0, 0.0

    def add(self, x: np.ndarray) -> None:
        self.counts += np.bincount(x.view(np.uint32).ravel("K") >> _SHIFT, minlength=len(_CENTRES))
        self.low, self.high = float(x.min(initial=self.low)), float(x.max(initial=self.high))


def calibrate(
    structure: Structure,
    batches: Iterable[Mapping[str, Array]],
    device: str | None,
    keep: int,
    also: Iterable[str],
) -> Ranges:
    """Measure the tensors that may be rounded, and `also` these. Keep up to `keep` samples."""
    names = sorted({*structure.rounding(structure.layers)[1], *also})
    model, seen = compile(structure.graph, device, outputs=names), {x: _Seen() for x in names}
    sources = {node.inputs[0] for node in structure.layers.values() if node.op == "Conv"}
    sums, kept, count, step = dict.fromkeys(sources, np.zeros(())), [], 0, 1
    varies = False
    for count, batch in enumerate(batches, 1):
        for name, x in ((name, to_host(array)) for name, array in batch.items()):
            if (x != x).any():
                raise ValueError(f"the sample at index {count - 1} has NaN in its input {name!r}")
            varies = varies or bool(x.size and x.min() < x.max())
        made = model({name: batch[name] for name in model.graph.inputs})
        for name in names:
            x = np.asarray(to_host(made[name] if isinstance(made, dict) else made), np.float32)
            seen[name].add(x)
            if not np.isfinite(seen[name].high - seen[name].low):
                raise ValueError(f"the sample at index {count - 1} gives NaN or Inf in {name!r}")
            if name in sums and x.size:
                sums[name] = sums[name] + x.mean((0, *range(2, x.ndim)), float)
        if (count - 1) % step == 0:  # The caller may reuse its arrays.
            kept.append({name: np.array(to_host(array)) for name, array in batch.items()})
        if len(kept) > keep:
            kept, step = kept[::2], 2 * step
    if not count:
        raise ValueError("samples is empty; give some dozens of real inputs")
    if not varies:
        raise ValueError("each sample has only one value throughout; give real inputs")
    found: dict[str, Quantisation] = {}
    for group in _groups(structure, names):
        found.update(dict.fromkeys(group, _best(structure, {x: seen[x] for x in group})))
    return Ranges(found, {name: total / count for name, total in sums.items()}, list(kept))


def _groups(structure: Structure, names: list[str]) -> list[list[str]]:
    """Return the sets of tensors that share a quantisation, so that bytes are only moved."""
    groups, (nodes, _) = {x: [x] for x in names}, structure.rounding(structure.layers)
    for node in (structure.producers[y] for y in sorted(nodes) if structure.kinds[y] is Kind.MOVE):
        first, *others = (*structure.data(node), *filter(None, node.outputs))
        for x in others:
            small, large = sorted((groups[first], groups[x]), key=len)
            if small is not large:
                large += small
                groups.update(dict.fromkeys(small, large))
    return list({id(group): group for group in groups.values()}.values())


def _best(structure: Structure, group: Mapping[str, _Seen]) -> Quantisation:
    """Return the quantisation with the least squared error, as what reads the tensors sees it."""
    low, high = min(s.low for s in group.values()), max(s.high for s in group.values())
    if group.keys().isdisjoint(structure.graph.inputs):
        lows, highs, clipping, rounding = low * _SHARES, high * _SHARES, np.zeros(()), 0.0
        for name, seen in group.items():
            bins = np.flatnonzero(seen.counts[1:]) + 1  # Zero is exact in every range.
            counts, x = seen.counts[bins], _CENTRES[bins].astype(float)
            shift = 1e-3 * (high - low)
            points = x, x + shift, lows, highs
            y, beside, *ends = np.split(
                _as_read(structure, name, np.concatenate(points)),
                np.cumsum([len(p) for p in points[:-1]]),
            )
            below = ((x < lows[:, None]) * (y - ends[0][:, None]) ** 2 * counts).sum(1)
            above = ((x > highs[:, None]) * (y - ends[1][:, None]) ** 2 * counts).sum(1)
            clipping = clipping + below[:, None] + above
            rounding += (counts * ((beside - y) / (shift or 1)) ** 2).sum() / 12
        losses = clipping + rounding * ((highs - lows[:, None]) / 255) ** 2
        i, j = np.unravel_index(np.argmin(losses), losses.shape)
        low, high = lows[i], highs[j]
    scale = single(max((high - low) / 255, 2.0**-40) if high > low else 1)
    return Quantisation(scale, round(-low / scale))


def _as_read(structure: Structure, root: str, x: np.ndarray) -> np.ndarray:
    """Return what an activation makes of these values, if only that reads the tensor."""
    values, leaves, pending = {root: x.astype(np.float32)}, set[str](), [root]
    with contextlib.suppress(ValueError):
        while pending:
            for node in structure.readers[name := pending.pop()]:
                if structure.roots.get(y := node.outputs[0]) != root:
                    leaves.add(name)
                elif y not in values and all(each in values for each in structure.data(node)):
                    given = [values.get(n, structure.graph.constants.get(n)) for n in node.inputs]
                    values[y] = constants.evaluate(node, given, Budget())[0].ravel()
                    pending.append(y)
        if len(leaves) == 1 and np.isfinite(read := values[leaves.pop()]).all():
            return read.astype(float)
    return x
