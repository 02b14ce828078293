"""This module says how the matrix unit multiplies each dtype, and packs weights for it.

The unit multiplies only bfloat16 and bytes. Other floats are split into bfloat16 pieces that add up
to the value, and the products of the pieces that matter are summed.

- Pieces are truncated, so they all have the value's sign.
- Only the last piece of an infinity is infinite, and it meets only the other operand's first piece.
  So an infinity never meets a zero that splitting made, and gives NaN only where it should.
- With four products it meets both pieces of a weight. So there, neither piece of a weight is zero
  unless the weight is.
"""

from typing import NamedTuple

import numpy as np

from opkernels._backends.cpu.target import TILE_BYTES, TILE_ROW_BYTES, TILE_ROWS
from opkernels._backends.host import aligned_empty
from opkernels._core.dtypes import BFLOAT16, FLOAT16, UINT8, DType
from opkernels._core.integers import ceil_div

SIDE = 2 * TILE_ROWS  # The micro-kernel's sums are SIDE rows by SIDE columns, in four tiles.
CYCLES = 16  # for one product of tiles


class Format(NamedTuple):
    itemsize: int
    # Each term is (the input's piece, the weight's piece). Neighbours share one, to save loads.
    terms: tuple[tuple[int, int], ...]

    @property
    def pieces(self) -> int:
        return max(self.terms)[0] + 1

    @property
    def of_bytes(self) -> bool:
        return self.itemsize == 1

    @property
    def depth(self) -> int:
        """Return how many elements along the depth one step takes."""
        return TILE_ROW_BYTES // self.itemsize

    @property
    def step_bytes(self) -> int:
        """Return the size of one step's weights for SIDE columns."""
        return 2 * self.pieces * TILE_BYTES

    @property
    def term_lines(self) -> int:
        """Return the cache lines of those weights for each term."""
        return ceil_div(self.step_bytes // TILE_ROW_BYTES, len(self.terms))


BYTES, ONE_PRODUCT = Format(1, ((0, 0),)), Format(2, ((0, 0),))
THREE_PRODUCTS = Format(2, ((1, 0), (0, 0), (0, 1)))  # These are accurate to 15 bits.
FOUR_PRODUCTS = Format(2, ((1, 1), (1, 0), (0, 0), (0, 1)))  # These are exact for float16.
SIX_PRODUCTS = Format(2, ((2, 0), (1, 0), (1, 1), (0, 1), (0, 2), (0, 0)))  # These match float32.


def format_of(dtype: DType, precision: str) -> Format:
    for_float32 = SIX_PRODUCTS if precision == "exact" else THREE_PRODUCTS
    return {UINT8: BYTES, BFLOAT16: ONE_PRODUCT, FLOAT16: FOUR_PRODUCTS}.get(dtype, for_float32)


def empty_weights(outer: tuple[int, ...], depth: int, form: Format) -> np.ndarray:
    """Allocate (*outer, steps, pieces, 2 tiles, rows, columns, elements in a word)."""
    step = form.pieces, 2, TILE_ROWS, TILE_ROWS, 4 // form.itemsize
    return aligned_empty((*outer, ceil_div(depth, form.depth), *step), f"u{form.itemsize}")


def pack_panel(panel: np.ndarray, form: Format, packed: np.ndarray) -> None:
    """Pack (..., columns, depth) into `empty_weights`, with zeros for what either axis lacks."""
    *outer, columns, depth = panel.shape
    steps, word = packed.shape[len(outer)], packed.shape[-1]
    whole = np.zeros((*outer, SIDE, steps * form.depth), np.int8 if form.of_bytes else np.float32)
    whole[..., :columns, :depth] = panel
    for i, piece in enumerate([whole] if form.of_bytes else _split(whole, form)):
        words = piece.view(np.uint32).reshape(*outer, 2, TILE_ROWS, steps, TILE_ROWS)
        tiles = packed[..., i, :, :, :, :].reshape(*outer, steps, 2, TILE_ROWS, TILE_ROWS * word)
        tiles.view(np.uint32)[...] = np.moveaxis(words, (-4, -3), (-3, -1))


@np.errstate(all="ignore")
def _split(values: np.ndarray, form: Format) -> list[np.ndarray]:
    """Return the bits of the weights' pieces. `tile_product.splitter` splits the inputs."""
    pieces, largest = [], np.finfo(np.float32).max
    for _ in range(form.pieces - 1):
        finite = (
            np.nextafter(values, 0) if form == FOUR_PRODUCTS else values.clip(-largest, largest)
        )
        pieces.append(finite.view(np.uint32) & 0xFFFF0000)
        values = values - pieces[-1].view(np.float32)
    return [(bits >> 16).astype(np.uint16) for bits in (*pieces, values.view(np.uint32))]
