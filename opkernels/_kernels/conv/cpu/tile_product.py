"""This is the matrix unit's micro-kernel, under GEMM, Winograd and `matmul`.

Tiling: the sums are 32 rows by 32 columns, in four tiles. Two tiles hold a step's inputs and two
its weights. A step takes 64 bytes of depth, and adds a product for each term of the number format.
If there are only 16 rows or 16 columns, the other tiles' work is skipped.

Contract: the weights are packed as in tile_formats.py. Each row of sums depends on its own row of
inputs alone, so rows that nobody reads may hold anything.
"""

from typing import Any, NamedTuple

import numpy as np

from opkernels._backends.cpu.abi import Bytes
from opkernels._backends.cpu.elements import high_halves, truncated_to_bfloat16
from opkernels._backends.cpu.jit import inline, rows, rowwise
from opkernels._backends.cpu.simd import Vector, at_least, at_most, prefetch
from opkernels._backends.cpu.target import TILE_BYTES, TILE_ROW_BYTES, TILE_ROWS
from opkernels._backends.cpu.tiles import (
    Tile,
    load_tile,
    store_tile,
    tile_product,
    zero_tile,
)
from opkernels._kernels.conv.cpu.tile_formats import SIDE, Format

_LARGEST = np.finfo(np.float32).max
_LOWEST = -_LARGEST


class Rows(NamedTuple):
    """This locates the inputs of up to 32 rows, in bytes, and says which sums are wanted."""

    upper: Bytes  # the first 16 rows
    lower: Bytes
    pitch: int  # between rows
    piece_pitch: int
    has_lower: bool
    has_right: bool  # whether there are more than 16 columns


@inline
def clear_sums(tiles: Tile) -> None:
    zero_tile(tiles[0])
    zero_tile(tiles[1])
    zero_tile(tiles[2])
    zero_tile(tiles[3])


def _sums_mover(move: Any) -> Any:
    @inline
    def move_sums(tiles: Tile, at: Rows, sums: Any) -> None:
        move(tiles[0], sums, SIDE)
        if at.has_right:
            move(tiles[1], sums + TILE_ROWS, SIDE)
        if at.has_lower:
            move(tiles[2], sums + TILE_ROWS * SIDE, SIDE)
            if at.has_right:
                move(tiles[3], sums + TILE_ROWS * (SIDE + 1), SIDE)

    return move_sums


# Each takes (tiles, rows, sums), where the rows of `sums` are SIDE elements apart.
load_sums, store_sums = _sums_mover(load_tile), _sums_mover(store_tile)


def microkernel_on_tiles(form: Format) -> Any:
    """Return the helper `step(tiles, rows, offset, weights, ahead, lines)`.

    The step's inputs are at `offset`. It prefetches `lines` cache lines at `ahead` for each term,
    and returns the address after them. A burst of prefetches would hold up the loads of tiles.
    """
    multiply, terms = tile_product(form.of_bytes), len(form.terms)
    inputs, weights = zip(*form.terms, strict=True)
    new_inputs, new_weights = (
        tuple(i == 0 or piece != pieces[i - 1] for i, piece in enumerate(pieces))
        for pieces in (inputs, weights)
    )

    @rowwise
    def add_term(
        term: int, a: int, b: int, new_a: bool, new_b: bool,
        tiles: Tile, at: Rows, offset: int, packed: Bytes, ahead: Bytes, lines: int,
    ) -> None:  # fmt: skip
        """Multiply piece `a` of the inputs by piece `b` of the weights, and load those if new."""
        offset, packed = offset + a * at.piece_pitch, packed + 2 * b * TILE_BYTES
        if new_a:
            load_tile(tiles[4], at.upper + offset, at.pitch)
        if new_b:
            load_tile(tiles[6], packed, TILE_ROW_BYTES)
        multiply(tiles[0], tiles[4], tiles[6])
        if at.has_right:
            if new_b:
                load_tile(tiles[7], packed + TILE_BYTES, TILE_ROW_BYTES)
            multiply(tiles[1], tiles[4], tiles[7])
        if at.has_lower:
            if new_a:
                load_tile(tiles[5], at.lower + offset, at.pitch)
            multiply(tiles[2], tiles[5], tiles[6])
            if at.has_right:
                multiply(tiles[3], tiles[5], tiles[7])
        for line in range(term * lines, (term + 1) * lines):
            prefetch(ahead + line * TILE_ROW_BYTES)

    @inline
    def step(tiles: Tile, at: Rows, offset: int, packed: Bytes, ahead: Bytes, lines: int) -> Bytes:
        add_term(
            rows(terms), inputs, weights, new_inputs, new_weights,
            tiles, at, offset, packed, ahead, lines,
        )  # fmt: skip
        return ahead + terms * lines * TILE_ROW_BYTES

    return step


def splitter(pieces: int) -> Any:
    """Return a helper that splits float32 into a tuple of bfloat16, as tile_formats.py explains."""

    def in_one(x: Vector) -> Any:
        return (high_halves(x),)

    def in_two(x: Vector) -> Any:
        first = truncated_to_bfloat16(at_most(at_least(x, _LOWEST), _LARGEST))
        return high_halves(first), high_halves(x - first)

    def in_three(x: Vector) -> Any:
        finite = at_most(at_least(x, _LOWEST), _LARGEST)
        first = truncated_to_bfloat16(finite)
        second = truncated_to_bfloat16(finite - first)
        return high_halves(first), high_halves(second), high_halves(x - first - second)

    return inline((in_one, in_two, in_three)[pieces - 1])
