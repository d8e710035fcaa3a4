"""Vectors of float32 for compiled loops, which LLVM maps to whatever SIMD the processor has.

numba vectorises only long, simple loops, and keeps no sums in registers across an inner one. A
`Lanes` value takes ``+ - * /``, with another or with a number. A width is a constant.
Positions count through a C-contiguous float32 array as if it were flat, and are not checked.
"""

from __future__ import annotations

import operator
import sys
import zlib
from collections.abc import Callable
from inspect import ismodule
from pathlib import Path
from typing import Any

from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from napari_stx.model import jit

# These loops do not allocate. Fast-math flags would lose the NaN and infinity of missing pixels.
_OPTIONS: dict[str, Any] = {"error_model": "numpy", "no_cfunc_wrapper": True, "_nrt": False}

helper: Any = njit(no_cpython_wrapper=True, forceinline=True, **_OPTIONS)  # type: ignore[call-overload]
"""For what only compiled code calls. It needs no Python wrapper, and LLVM inlines it, which gives
the same last digits whether or not it is loaded from the cache."""

inlined = njit(inline="always", **_OPTIONS)
"""For a helper with one caller: each level of calls has all below it compiled again."""

_FLOAT, _LANE = ir.FloatType(), ir.IntType(32)
_instruction: Callable[[Callable[..., Any]], Any] = intrinsic(prefer_literal=True)


def kernel(function: Callable[..., Any]) -> Any:
    """Compile a loop that Python calls, and keep it on disk.

    numba would miss a change to a helper in another file, so the cache is named after them all.
    """
    files = sorted(_sources(sys.modules[function.__module__], set()))
    function.__qualname__ += f"_{zlib.crc32(b''.join(Path(f).read_bytes() for f in files)):08x}"
    return jit.kernel(function, **_OPTIONS)


def _sources(module: Any, files: set[str]) -> set[str]:
    """Add to `files` a module's own, and those of our modules that it draws on at any remove."""
    files.add(module.__file__)
    for value in vars(module).values():
        name = value.__name__ if ismodule(value) else str(getattr(value, "__module__", ""))
        ours = name.startswith("napari_stx.") and name != jit.__name__
        if ours and sys.modules[name].__file__ not in files:
            _sources(sys.modules[name], files)
    return files


class Lanes(types.Type):
    """numba's type for `width` numbers side by side."""

    def __init__(self, width: int) -> None:
        self.width = width
        super().__init__(f"Lanes({width})")


@register_model(Lanes)
class _Model(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Lanes) -> None:
        super().__init__(manager, kind, ir.VectorType(_FLOAT, kind.width))


@_instruction
def splat(_: Any, value: Any, width: Any) -> Any:
    """`value` in each of `width` lanes."""
    kind = Lanes(width.literal_value)
    return kind(types.float32, width), lambda _, builder, __, a: _splat(builder, a[0], kind.width)


@_instruction
def ramp(_: Any, width: Any) -> Any:
    """``np.arange(width)``."""
    kind = Lanes(width.literal_value)
    steps = ir.Constant(ir.VectorType(_FLOAT, kind.width), list(map(float, range(kind.width))))
    return kind(width), lambda *_: steps


@_instruction
def load(_: Any, array: Any, at: Any, width: Any) -> Any:
    """``array.flat[at : at + width]``."""

    def generate(context: Any, builder: Any, call: Any, arguments: Any) -> Any:
        return builder.load(_address(context, builder, call, arguments, call.return_type), align=4)

    return Lanes(width.literal_value)(array, types.intp, width), generate


@_instruction
def load_some(_: Any, array: Any, at: Any, count: Any, rest: Any) -> Any:
    """`load` that reads at most `count` numbers, and takes the other lanes from `rest`."""

    def generate(context: Any, builder: Any, call: Any, arguments: Any) -> Any:
        address, count = _address(context, builder, call, arguments, rest), arguments[2]
        value, spare = (cgutils.alloca_once(builder, arguments[3].type) for _ in range(2))
        with builder.if_else(_all_fit(builder, count, rest), likely=True) as (whole, part):
            with whole:
                builder.store(builder.load(address, align=4), value)
            with part:
                builder.store(arguments[3], spare)
                cgutils.raw_memcpy(builder, spare, address, count, 4)
                builder.store(builder.load(spare), value)
        return builder.load(value)

    return rest(array, types.intp, types.intp, rest), generate


@_instruction
def store(_: Any, array: Any, at: Any, count: Any, value: Any) -> Any:
    """Write the first `count` lanes of `value`, or all if it has no more, from `at` on."""

    def generate(context: Any, builder: Any, call: Any, arguments: Any) -> Any:
        address, count = _address(context, builder, call, arguments, value), arguments[2]
        spare = cgutils.alloca_once(builder, arguments[3].type)
        with builder.if_else(_all_fit(builder, count, value), likely=True) as (whole, part):
            with whole:
                builder.store(arguments[3], address, align=4)
            with part:
                builder.store(arguments[3], spare)
                cgutils.raw_memcpy(builder, address, spare, count, 4)
        return context.get_dummy_value()

    return types.void(array, types.intp, types.intp, value), generate


@_instruction
def lane(_: Any, value: Any, index: Any) -> Any:
    """One of the numbers."""
    return types.float32(value, types.intp), lambda _, builder, __, a: builder.extract_element(*a)


@_instruction
def floor(_: Any, value: Any) -> Any:
    """Each lane rounded down."""

    def generate(_: Any, builder: Any, call: Any, arguments: Any) -> Any:
        return _call(builder, f"llvm.floor.v{value.width}f32", arguments[0].type, *arguments)

    return value(value), generate


@_instruction
def if_less(_: Any, a: Any, b: Any, then: Any, otherwise: Any) -> Any:
    """``np.where(a < b, then, otherwise)``."""

    def generate(_: Any, builder: Any, call: Any, arguments: Any) -> Any:
        return builder.select(builder.fcmp_ordered("<", *arguments[:2]), *arguments[2:])

    return a(a, a, a, a), generate


@_instruction
def if_finite(_: Any, a: Any, then: Any, otherwise: Any) -> Any:
    """``np.where(np.isfinite(a), then, otherwise)``."""

    def generate(_: Any, builder: Any, call: Any, arguments: Any) -> Any:
        zero = builder.fsub(arguments[0], arguments[0])
        return builder.select(builder.fcmp_ordered("==", zero, zero), *arguments[1:])

    return a(a, a, a), generate


@_instruction
def total(_: Any, value: Any) -> Any:
    """The sum of the lanes."""

    def generate(_: Any, builder: Any, call: Any, arguments: Any) -> Any:
        name = f"llvm.vector.reduce.fadd.v{value.width}f32"
        return _call(builder, name, _FLOAT, _FLOAT(0), *arguments, fastmath=["reassoc"])

    return types.float32(value), generate


@_instruction
def first_less(_: Any, a: Any, b: Any) -> Any:
    """The first lane in which ``a < b``, or else the width."""

    def generate(context: Any, builder: Any, call: Any, arguments: Any) -> Any:
        bits = builder.bitcast(builder.fcmp_ordered("<", *arguments), ir.IntType(a.width))
        first = builder.cttz(bits, cgutils.false_bit)
        return builder.zext(first, context.get_value_type(types.intp))

    return types.intp(a, a), generate


def _call(builder: Any, name: str, result: Any, *arguments: Any, **options: Any) -> Any:
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    function = cgutils.get_or_insert_function(builder.module, kind, name)
    return builder.call(function, arguments, **options)


def _splat(builder: Any, number: Any, width: int) -> Any:
    empty = ir.Constant(ir.VectorType(_FLOAT, width), None)
    first = builder.insert_element(empty, number, _LANE(0))
    return builder.shuffle_vector(first, empty, ir.Constant(ir.VectorType(_LANE, width), None))


def _address(context: Any, builder: Any, call: Any, arguments: Any, kind: Lanes) -> Any:
    # Unrolling loops that are vectors already only makes them slower, to compile and to run.
    builder.function.attributes.add("optsize")
    array = call.args[0]
    if (array.dtype, array.layout) != (types.float32, "C"):
        raise TypeError(f"Lanes need a C-contiguous float32 array, not {array}.")
    data = context.make_array(array)(context, builder, arguments[0]).data
    pointer = context.get_value_type(kind).as_pointer()
    return builder.bitcast(builder.gep(data, [arguments[1]]), pointer)


def _all_fit(builder: Any, count: Any, kind: Lanes) -> Any:
    return builder.icmp_signed(">=", count, count.type(kind.width))


def _define(function: Callable[..., Any], instruction: str) -> None:
    def typer(a: Any, b: Any) -> Any:
        return next((kind for kind in (a, b) if isinstance(kind, Lanes)), None)

    def generate(context: Any, builder: Any, call: Any, arguments: Any) -> Any:
        a, b = (
            value
            if isinstance(kind, Lanes)
            else _splat(
                builder, context.cast(builder, value, kind, types.float32), call.return_type.width
            )
            for kind, value in zip(call.args, arguments, strict=True)
        )
        if instruction in "<>":
            return builder.select(builder.fcmp_ordered(instruction, a, b), a, b)
        return getattr(builder, instruction)(a, b, flags=["contract"])

    type_callable(function)(lambda _: typer)
    for kinds in ((Lanes, Lanes), (Lanes, types.Number), (types.Number, Lanes)):
        lower_builtin(function, *kinds)(generate)


def minimum(a: Any, b: Any) -> Any:
    """The lesser in each lane, and `b` if either is NaN."""
    raise TypeError("Only a kernel can call this.")


def maximum(a: Any, b: Any) -> Any:
    """The greater in each lane, and `b` if either is NaN."""
    raise TypeError("Only a kernel can call this.")


for _functions, _name in (
    ((operator.add, operator.iadd), "fadd"),
    ((operator.sub, operator.isub), "fsub"),
    ((operator.mul, operator.imul), "fmul"),
    ((operator.truediv, operator.itruediv), "fdiv"),
    ((minimum,), "<"),
    ((maximum,), ">"),
):
    for _function in _functions:
        _define(_function, _name)
