"""This module draws sizes that expose faults at the edges of tiles."""

from hypothesis import strategies as st


def near(edge: int) -> st.SearchStrategy[int]:
    """Draw a size just below, at or above one or two tiles of size `edge`, or any smaller size."""
    edges = {n * edge + step for n in (1, 2) for step in (0, -1, 1)} | {edge + 8, 1, 3}
    return st.sampled_from(sorted(edges - {0})) | st.just(edge) | st.integers(1, 2 * edge + 1)
