"""For convolutions of several launches, which hand their tiles on through a workspace."""

from opkernels._core.integers import ceil_div

MOST_WORKSPACE = 256 << 20  # bytes


def batch_of(tiles: int, tile_bytes: int, room: float = float("inf")) -> int:
    """How many tiles to take at a time, so that the batches are even and the workspace bounded."""
    batches = ceil_div(tiles, max(int(min(room, MOST_WORKSPACE)) // tile_bytes, 1))
    return ceil_div(tiles, batches) if tiles else 1
