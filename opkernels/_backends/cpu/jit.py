"""This module extends Numba for CPU kernels with pointers, argument blocks and inlined helpers.

Kernels take no arrays, so there is no reference counting, bounds checking or recompiling for a new
layout. Kernels may not raise, which rules out `range` with a variable step.
"""

import inspect
import itertools
import operator
import typing
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing import templates
from numba.extending import (
    infer_getattr,
    intrinsic,
    lower_builtin,
    lower_getattr_generic,
    models,
    register_model,
    type_callable,
)

from opkernels._backends.cpu.translation import Function
from opkernels._core.structs import Index

I32, I64 = ir.IntType(32), ir.IntType(64)


def inline(function: Callable[..., Any]) -> Any:
    """Mark a helper that is inlined into the kernels that call it."""
    helper = Function(function)

    @intrinsic
    def within(typer: Any, *args: Any) -> Any:
        call = helper.signature(args)

        def emit(context: Any, builder: Any, signature: Any, packed: Any) -> Any:
            return helper.invoke(context, builder, call, cgutils.unpack_tuple(builder, packed[0]))

        return call.return_type(types.StarArgTuple(args)), emit

    return within


def outline(function: Callable[..., Any]) -> Any:
    """Mark a helper that is never inlined.

    LLVM hoists address calculations out of every enclosing loop, even from a rare branch, until the
    registers run out. It cannot hoist them across a call.
    """
    helper = Function(function)

    @intrinsic
    def separate(typer: Any, *args: Any) -> Any:
        call = helper.signature(args)

        def emit(context: Any, builder: Any, signature: Any, packed: Any) -> Any:
            values = cgutils.unpack_tuple(builder, packed[0])
            kind = ir.FunctionType(
                context.get_value_type(call.return_type), [v.type for v in values]
            )
            wrapper = ir.Function(builder.module, kind, builder.module.get_unique_name("outline"))
            wrapper.linkage = "internal"
            wrapper.attributes.add("noinline")
            inner = ir.IRBuilder(wrapper.append_basic_block())
            inner.ret(helper.invoke(context, inner, call, wrapper.args))
            return builder.call(wrapper, values)

        return call.return_type(types.StarArgTuple(args)), emit

    return separate


def rowwise(function: Callable[..., Any]) -> Any:
    """Mark a helper that is mapped over its tuple arguments, and returns a tuple of the results.

    Other arguments are broadcast. The calls are unrolled, so a tuple of vectors stays in registers.
    If no argument is a tuple, the helper behaves like an `inline` one.
    """
    helper = Function(function)

    @intrinsic
    def each(typer: Any, *args: Any) -> Any:
        counts = {len(a) for a in args if isinstance(a, types.UniTuple)}
        (count,) = counts or {1}
        row = [a.dtype if isinstance(a, types.UniTuple) else a for a in args]
        call = helper.signature(row)
        result = types.UniTuple(call.return_type, count) if counts else call.return_type

        def emit(context: Any, builder: Any, signature: Any, packed: Any) -> Any:
            columns = [
                cgutils.unpack_tuple(builder, value)
                if isinstance(a, types.UniTuple)
                else [value] * count
                for a, value in zip(args, cgutils.unpack_tuple(builder, packed[0]), strict=True)
            ]
            each_row = zip(*columns, strict=True)
            results = [helper.invoke(context, builder, call, values) for values in each_row]
            return context.make_tuple(builder, result, results) if counts else results[0]

        return result(types.StarArgTuple(args)), emit

    return each


@intrinsic(prefer_literal=True)
def rows(_: Any, count: Any) -> Any:
    """Return the tuple (0, 1, ... count - 1), to drive a `rowwise` helper."""
    result = types.UniTuple(types.int64, count.literal_value)
    return result(count), lambda context, builder, *_: context.make_tuple(
        builder, result, [I64(i) for i in range(len(result))]
    )


class Pointer(types.Type):
    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        super().__init__(name=f"Pointer({dtype})")


class Block(types.Type):
    """A block is a pointer to a packed NamedTuple, which is constant while the kernel runs."""

    def __init__(self, layout: type) -> None:
        self.fields = _parameters(layout)
        sizes = [getattr(kind, "words", 1) for kind in self.fields.values()]
        *starts, self.words = itertools.accumulate(sizes, initial=0)
        self.starts = dict(zip(self.fields, starts, strict=True))
        super().__init__(name=f"Block({layout.__module__}.{layout.__name__})")


@register_model(Pointer)
@register_model(Block)
class _AddressModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        element = manager.lookup(kind.dtype).get_data_type() if isinstance(kind, Pointer) else I64
        super().__init__(manager, kind, element.as_pointer())


def _parameters(annotated: Any) -> dict[str, Any]:
    """Return the Numba types of a kernel's parameters or a block's fields."""
    kinds = {}
    hints: dict[str, Any] = inspect.get_annotations(annotated)
    for name, hint in hints.items():
        if hint == Index:
            kinds[name] = types.int64
        elif typing.get_origin(hint) is typing.Annotated:
            kinds[name] = Pointer(getattr(types, hint.__metadata__[0]))
        elif name != "return":
            kinds[name] = types.int64 if hint is int else Block(hint)
    return kinds


@infer_getattr
class _BlockFields(templates.AttributeTemplate):
    key = Block

    def generic_resolve(self, block: Block, name: str) -> Any:
        return block.fields.get(name)


@lower_getattr_generic(Block)
def _read_field(context: Any, builder: Any, block: Block, words: Any, name: str) -> Any:
    address = builder.gep(words, [I64(block.starts[name])])
    if isinstance(block.fields[name], Block):
        return address
    kind = context.get_value_type(block.fields[name])
    value = builder.load(builder.bitcast(address, kind.as_pointer()))
    value.set_metadata("invariant.load", builder.module.add_metadata([]))
    return value


def _pointer_operator(function: Any, *operands: Any, typer: Callable[..., Any]) -> Any:
    """Define an operator on pointers from `emit(builder, pointer, index, value)`."""

    def define(emit: Callable[..., Any]) -> None:
        type_callable(function)(lambda _: typer)

        @lower_builtin(function, Pointer, *operands)
        def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            wanted = (types.int64, signature.args[0].dtype)
            given = zip(args[1:], signature.args[1:], wanted, strict=False)
            return emit(builder, args[0], *(context.cast(builder, *cast) for cast in given))

    return define


@_pointer_operator(
    operator.add, types.Integer, typer=lambda p, i: p if isinstance(p, Pointer) else None
)
def _advance(builder: Any, pointer: Any, index: Any) -> Any:
    return builder.gep(pointer, [index])


@_pointer_operator(
    operator.getitem, types.Integer, typer=lambda p, i: p.dtype if isinstance(p, Pointer) else None
)
def _read(builder: Any, pointer: Any, index: Any) -> Any:
    return builder.load(builder.gep(pointer, [index]))


@_pointer_operator(
    operator.setitem,
    types.Integer,
    types.Number,
    typer=lambda p, i, v: types.none if isinstance(p, Pointer) else None,
)
def _write(builder: Any, pointer: Any, index: Any, value: Any) -> None:
    builder.store(value, builder.gep(pointer, [index]))


@_pointer_operator(bool, typer=lambda p: types.boolean if isinstance(p, Pointer) else None)
def _is_not_null(builder: Any, pointer: Any) -> Any:
    return cgutils.is_not_null(builder, pointer)


@intrinsic
def pointer_to(_: Any, kind: Any, address: Any) -> Any:
    """Cast an integer or a pointer to a pointer to `kind`, such as `np.float32`."""
    result = Pointer(kind.dtype)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        cast = builder.bitcast if isinstance(address, Pointer) else builder.inttoptr
        return cast(args[1], context.get_value_type(result))

    return result(kind, address), emit


@intrinsic(prefer_literal=True)
def on_stack(_: Any, kind: Any, count: Any) -> Any:
    """Return a pointer to `count` uninitialised elements that start on a cache line."""
    result = Pointer(kind.dtype)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        element = context.get_value_type(result).pointee
        space = cgutils.alloca_once(builder, element, count.literal_value)
        space.align = 64
        return space

    return result(kind, count), emit


@intrinsic
def address_of(_: Any, pointer: Any) -> Any:
    return types.int64(pointer), lambda _, builder, __, args: builder.ptrtoint(args[0], I64)


@intrinsic
def distance(_: Any, start: Any, end: Any) -> Any:
    """Return `end - start` in elements, for two pointers of one type."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        first, last = (builder.ptrtoint(pointer, I64) for pointer in args)
        return builder.sdiv(builder.sub(last, first), I64(start.dtype.bitwidth // 8))

    return types.int64(start, end), emit


@intrinsic
def call(_: Any, address: Any, *args: Any) -> Any:
    """Call a C function, such as another kernel. A NamedTuple arrives there as a block."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        words = cgutils.unpack_tuple(builder, values[1])
        for i, kind in enumerate(args):
            if isinstance(kind, types.BaseTuple):
                words[i] = cgutils.alloca_once_value(builder, words[i])
        function = ir.FunctionType(ir.VoidType(), [word.type for word in words])
        builder.call(builder.inttoptr(values[0], function.as_pointer()), words)

    return types.none(types.int64, types.StarArgTuple(args)), emit


def to_llvm(kernel: Callable[..., None], entry: str) -> list[str]:
    """Return a kernel's LLVM modules as text. The first defines the C entry point `entry`."""
    return Function(kernel).modules(tuple(_parameters(kernel).values()), entry)
