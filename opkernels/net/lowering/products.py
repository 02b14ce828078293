"""These rules lower ONNX's matrix products: Gemm, MatMul and Einsum."""

import collections
import math
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from opkernels import matmul, transpose
from opkernels import slice as slicing
from opkernels._core.errors import ModelError
from opkernels._core.param import BorrowedWeights
from opkernels.net.lowering.context import LoweringContext, rule
from opkernels.net.program import Tensor

Label = str | int  # An axis under an ellipsis is labelled by its negative index there.


@rule("MatMul", data=None)
def _matmul(context: LoweringContext) -> Tensor:
    a, b = context.tensors
    return _product(context, a, b)


@rule("Gemm", data=None)
def _gemm(context: LoweringContext) -> Tensor:
    (a, b, *biases), beta = context.tensors, context.attribute("beta", 1)
    if len(b.shape) != 2:
        raise ValueError(f"its second input must be a matrix, not of shape {b.shape}")
    flags = (bool(context.attribute(name)) for name in ("transA", "transB"))
    y = _product(context, a, b, *flags)
    if (alpha := context.attribute("alpha", 1)) != 1:
        y = context.compute([y], ("multiply", alpha))
    if not (biases and beta):
        return y
    (bias,) = biases
    if np.broadcast_shapes(bias.shape, y.shape) != y.shape:
        raise ValueError(f"its bias has shape {bias.shape}")
    if bias.value is not None:
        bias = y.constant_like(bias.value * beta)
    elif beta != 1:
        bias = context.compute([bias], ("multiply", beta))
    return context.compute([y, bias], "add")


def _product(
    context: LoweringContext, a: Tensor, b: Tensor, flip_a: bool = False, flip_b: bool = False
) -> Tensor:
    """Multiply two tensors, either of which may first have its last two axes swapped.

    A product with a constant matrix becomes a 1×1 convolution, so that its weights are packed once
    and later ops can fuse into its epilogue.
    """
    for x in a, b:
        if not x.dtype.is_float:
            raise ModelError(f"it takes only floats, not {x.dtype}")
    if b.value is None or len(b.shape) != 2 or 0 in b.shape or not a.shape:
        param = matmul.Param(transpose_a=flip_a, transpose_b=flip_b, precision=context.precision)
        return context.apply(param, a, b)
    weight = b.value if flip_b else b.value.T
    if flip_a and len(a.shape) > 1:
        a = context.apply(transpose.Param([*range(len(a.shape) - 2), -1, -2]), a)
    *rows, depth = a.shape
    if depth != weight.shape[1]:
        raise ValueError(f"its weights are for {weight.shape[1]} inputs, not {depth}")
    layer = context.layer(
        BorrowedWeights(weight[..., None, None]), layout="NHWC", precision=context.precision
    )
    y = context.apply(layer, context.reshape(a, (math.prod(rows), 1, 1, depth)))
    return context.reshape(y, (*rows, len(weight)))


class _Term(NamedTuple):
    """A term of an Einsum is a tensor with a label for each axis."""

    tensor: Tensor
    labels: Sequence[Label]

    @property
    def sizes(self) -> dict[Label, int]:
        return dict(zip(self.labels, self.tensor.shape, strict=True))


@rule("Einsum", data=None)
def _einsum(context: LoweringContext) -> Tensor:
    """Contract the inputs in pairs, from left to right."""
    terms, result = _parse(context.attribute("equation"), context.tensors)
    terms, sizes = [_diagonals(context, term) for term in terms], dict[Label, int]()
    for label, size in (item for term in terms for item in term.sizes.items()):
        if 1 != size != sizes.get(label, size) != 1:
            raise ValueError(f"its label {label} has sizes {sizes[label]} and {size}")
        if size != 1 or label not in sizes:
            sizes[label] = size
    # `uses` counts the terms that are not yet multiplied, and the result.
    terms = [_without_broadcasts(context, term, sizes) for term in terms]
    uses = collections.Counter([*result, *(label for term in terms for label in term.labels)])
    total, *others = (_summed(context, term, uses) for term in terms)
    uses.subtract(total.labels)
    for term in others:
        uses.subtract(term.labels)
        total = _contracted(context, total, term, uses)
    return _arranged(context, total, [[label] for label in result])


def _parse(equation: str, tensors: Sequence[Tensor]) -> tuple[list[_Term], list[Label]]:
    """Return the terms, and the labels of the result."""

    def labels(text: str, rank: int) -> list[Label]:
        if not re.fullmatch(r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*", text):
            raise ValueError(f"its equation has the malformed term {text!r:.60}")
        before, dots, after = text.partition("...")
        return [*before, *range(len(before + after) - rank if dots else 0, 0), *after]

    left, arrow, right = equation.replace(" ", "").partition("->")
    if len(texts := left.split(",")) != len(tensors):
        raise ValueError(f"its equation has {len(texts)} terms for {len(tensors)} inputs")
    terms = [_Term(x, labels(t, len(x.shape))) for t, x in zip(texts, tensors, strict=True)]
    for text, term in zip(texts, terms, strict=True):
        if len(term.labels) != len(term.tensor.shape):
            raise ValueError(f"its term {text!r:.60} does not fit shape {term.tensor.shape}")
    counts = collections.Counter(label for term in terms for label in term.labels)
    if not arrow:
        right = "..." + "".join(sorted(c for c in counts if isinstance(c, str) and counts[c] == 1))
    result = labels(right, sum(isinstance(c, int) for c in counts) + len(right.replace(".", "")))
    if len(set(result) & set(counts)) != len(result):
        raise ValueError(f"its result {right!r:.60} must name distinct axes of its inputs")
    return terms, result


def _permuted(context: LoweringContext, x: Tensor, axes: list[int]) -> Tensor:
    if x.value is not None:
        return x.constant_like(x.value.transpose(axes))
    return x if axes == sorted(axes) else context.apply(transpose.Param(axes), x)


def _arranged(context: LoweringContext, term: _Term, groups: Sequence[Sequence[Label]]) -> Tensor:
    """Return the term's tensor with one axis for each group of labels."""
    axes, sizes = [term.labels.index(label) for group in groups for label in group], term.sizes
    shape = [math.prod(sizes[label] for label in group) for group in groups]
    return context.reshape(_permuted(context, term.tensor, axes), shape)


def _diagonals(context: LoweringContext, term: _Term) -> _Term:
    """Take the diagonal of each pair of axes that share a label."""
    while len(set(term.labels)) < len(term.labels):
        x, label = term.tensor, max(term.labels, key=term.labels.count)
        pair = [axis for axis, other in enumerate(term.labels) if other == label][:2]
        rest, (n, m) = [i for i in range(len(x.shape)) if i not in pair], (x.shape[i] for i in pair)
        if n != m:
            raise ValueError(f"its label {label} has sizes {n} and {m}")
        x = context.reshape(
            _permuted(context, x, pair + rest), [n * n, *(x.shape[i] for i in rest)]
        )
        x = context.apply(slicing.Param(np.s_[:: n + 1]), x)
        term = _Term(x, [label, *(term.labels[i] for i in rest)])
    return term


def _without_broadcasts(context: LoweringContext, term: _Term, sizes: Mapping[Label, int]) -> _Term:
    kept = {label: size for label, size in term.sizes.items() if size == sizes[label]}
    return _Term(context.reshape(term.tensor, kept.values()), list(kept))


def _summed(context: LoweringContext, term: _Term, uses: Mapping[Label, int]) -> _Term:
    """Sum over the labels that only this term has, by a product with ones."""
    if not (own := {label: size for label, size in term.sizes.items() if uses[label] == 1}):
        return term
    ones = term.tensor.constant_like(np.broadcast_to(np.float32(1), tuple(own.values())))
    return _contracted(context, term, _Term(ones, list(own)), dict.fromkeys(own, 0))


def _contracted(context: LoweringContext, a: _Term, b: _Term, uses: Mapping[Label, int]) -> _Term:
    """Multiply two terms, and sum over the shared labels that have no further `uses`."""
    batch = [label for label in a.labels if label in b.labels and uses[label]]
    depth = [label for label in a.labels if label in b.labels and not uses[label]]
    rows, columns = ([c for c in x.labels if c not in y.labels] for x, y in ((a, b), (b, a)))

    def matrices(term: _Term, first: list[Label], second: list[Label]) -> tuple[Tensor, bool]:
        """Return the matrices in the order that the term has them, and whether that is flipped."""
        flip = bool(first and second) and term.labels.index(first[0]) > term.labels.index(second[0])
        groups = [second, first] if flip else [first, second]
        return _arranged(context, term, [*([label] for label in batch), *groups]), flip

    (x, flip_a), (y, flip_b) = matrices(a, rows, depth), matrices(b, depth, columns)
    labels, sizes = [*batch, *rows, *columns], a.sizes | b.sizes
    result = _product(context, x, y, flip_a, flip_b)
    return _Term(context.reshape(result, [sizes[label] for label in labels]), labels)
