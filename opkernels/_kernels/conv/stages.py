"""This module batches the tiles of convolutions whose launches share data through a workspace."""

from opkernels._core.integers import ceil_div

MAX_WORKSPACE = 256 << 20  # in bytes


def batch_of(tiles: int, tile_bytes: int, room: float = float("inf")) -> int:
    """Return how many tiles to process at a time, for even batches and a bounded workspace."""
    batches = ceil_div(tiles, max(int(min(room, MAX_WORKSPACE)) // tile_bytes, 1))
    return ceil_div(tiles, batches) if tiles else 1
