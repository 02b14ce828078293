"""These CPU helpers run the butterflies of the FFT that roots.py describes, in either precision."""

from typing import Any

from opkernels._backends.cpu.formula import Term, formula
from opkernels._backends.cpu.jit import inline, rows, rowwise
from opkernels._backends.cpu.simd import Vector, load_rows, splat, store_rows


def sweeper(butterflies: Any, radix: int, lanes: int) -> Any:
    """Return a helper that applies `split` or `merge` to one node, or also to its two children."""
    count = 2 * radix

    @rowwise
    def twiddle(i: int, twiddles: Any, node: int) -> Vector:
        """Broadcast part `i` of the twiddle factors, in tree order: unused, node, two children."""
        return splat(twiddles[2 * node + i % 2 if i < 4 else 4 * node + i - 4], lanes)

    @inline
    def sweep(twiddles: Any, node: int, real: Any, imaginary: Any, points: int) -> None:
        part, factors = points // radix, twiddle(rows(count), twiddles, node)
        for i in range(0, part, lanes):
            both = butterflies(
                load_rows(real + i, part, radix, lanes),
                load_rows(imaginary + i, part, radix, lanes),
                factors,
            )
            store_rows(real + i, part, both[:radix])
            store_rows(imaginary + i, part, both[radix:])

    return sweep


def _butterflies(size: int, node: int = 1, first: int = 0) -> list[tuple[int, int, int]]:
    """List each butterfly's node and two operand indices, depth first to save registers."""
    half = size // 2
    if not half:
        return []
    own = [(node, i, i + half) for i in range(first, first + half)]
    return (
        own + _butterflies(half, 2 * node, first) + _butterflies(half, 2 * node + 1, first + half)
    )


@formula
def split(x: list[Term], y: list[Term], twiddles: list[Term]) -> list[Term]:
    """Map (a, b) to (a + w b, a - w b) in x + i y. Return the real parts, then the imaginary."""
    for node, a, b in _butterflies(len(x)):
        cos, sin = twiddles[2 * node : 2 * node + 2]
        real, imaginary = x[a] + x[b] * cos - y[b] * sin, y[a] + y[b] * cos + x[b] * sin
        x[a], y[a], x[b], y[b] = real, imaginary, x[a] * 2 - real, y[a] * 2 - imaginary
    return x + y


@formula
def merge(x: list[Term], y: list[Term], twiddles: list[Term]) -> list[Term]:
    """Map (a, b) to (a + b, (a - b) / w), which inverts `split` up to a factor of 2 a level."""
    for node, a, b in reversed(_butterflies(len(x))):
        cos, sin = twiddles[2 * node : 2 * node + 2]
        real, imaginary = x[a] - x[b], y[a] - y[b]
        x[a], y[a] = x[a] + x[b], y[a] + y[b]
        x[b], y[b] = real * cos + imaginary * sin, imaginary * cos - real * sin
    return x + y
