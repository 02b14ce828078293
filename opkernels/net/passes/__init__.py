"""These passes optimise a program. Each returns an equivalent program that can run as it is."""

from opkernels.net.passes.chains import join_chains
from opkernels.net.passes.concats import write_into_concats
from opkernels.net.passes.fusion import fuse_convolutions
from opkernels.net.passes.integers import keep_integers_exact
from opkernels.net.passes.layout import channels_last
from opkernels.net.passes.param_cache import ParamCache
from opkernels.net.passes.precision import keep_float32
from opkernels.net.passes.products import fold_into_products, scores_as_products
from opkernels.net.passes.spellings import recognise_activations
from opkernels.net.program import Program

__all__ = [
    "ParamCache",
    "channels_last",
    "fold_into_products",
    "fuse_convolutions",
    "join_chains",
    "keep_float32",
    "keep_integers_exact",
    "optimised",
    "recognise_activations",
    "scores_as_products",
    "write_into_concats",
]


def optimised(program: Program, layers: ParamCache, alignment: int) -> Program:
    program = scores_as_products(recognise_activations(program))
    fused = fuse_convolutions(channels_last(program), layers)
    return write_into_concats(
        keep_integers_exact(keep_float32(join_chains(fold_into_products(fused)))), alignment
    )
