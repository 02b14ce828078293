"""These passes optimise a program. Each returns an equivalent program that can run as it is."""

from opkernels.net.passes.byte_fusion import fuse_bytes
from opkernels.net.passes.chains import join_chains
from opkernels.net.passes.concats import flatten_concats
from opkernels.net.passes.fusion import fuse_convolutions
from opkernels.net.passes.integers import keep_integers_exact
from opkernels.net.passes.layout import channels_last
from opkernels.net.passes.norms import fuse_norms
from opkernels.net.passes.param_cache import ParamCache
from opkernels.net.passes.precision import keep_float32
from opkernels.net.passes.products import fold_into_products, scores_as_products
from opkernels.net.passes.quantised import compute_in_integers
from opkernels.net.passes.spellings import recognise_activations
from opkernels.net.passes.views import place_views
from opkernels.net.program import Program

__all__ = [
    "ParamCache",
    "channels_last",
    "compute_in_integers",
    "fold_into_products",
    "fuse_bytes",
    "fuse_convolutions",
    "fuse_norms",
    "join_chains",
    "keep_float32",
    "keep_integers_exact",
    "place_views",
    "placed",
    "recognise_activations",
    "rewritten",
    "scores_as_products",
]


def rewritten(program: Program, layers: ParamCache) -> Program:
    """Run the passes whose result serves as a template for other sizes (see net/templates.py).

    They may look at the steps, Params, dtypes and ranks, at whether shapes are equal, at whether a
    size is 0 or 1, and at the sizes that weights fix, such as a convolution's channels. They may
    read a constant of floats that has only such sizes. A reshape that they add may only reorder a
    tensor's sizes, and add or drop 1s.
    """
    program = scores_as_products(recognise_activations(program))
    fused = fuse_convolutions(channels_last(program), layers)
    fused = fuse_bytes(compute_in_integers(fused), layers)
    return keep_integers_exact(keep_float32(join_chains(fold_into_products(fused))))


def placed(program: Program, alignment: int) -> Program:
    """Run the passes that may look at any size. They run again for each new shape."""
    return place_views(flatten_concats(program), alignment)
