"""Roots, exponentials, logarithms and gathers of `lanes.Lanes`, for compiled loops."""

from __future__ import annotations

from collections.abc import Callable
from math import e, log2
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from napari_stx.model.lanes import Lanes, floor, helper, maximum, minimum

_LANE = ir.IntType(32)
_LOG2_E = log2(e)
_BIAS, _EXPONENT = 127, 2**23  # of a float32's bits
_instruction: Callable[[Callable[..., Any]], Any] = intrinsic(prefer_literal=True)


@_instruction
def load_strided(_: Any, array: Any, at: Any, stride: Any, count: Any, width: Any) -> Any:
    """``array.flat[at::stride][:count]``, with the last of them again in any further lanes."""

    def generate(context: Any, builder: Any, call: Any, arguments: Any) -> Any:
        stride, count = arguments[2:4]
        last, lanes = builder.sub(count, count.type(1)), map(count.type, range(width.literal_value))
        steps = [builder.select(builder.icmp_signed("<", k, last), k, last) for k in lanes]
        return _gather(context, builder, call, arguments, [builder.mul(k, stride) for k in steps])

    return Lanes(width.literal_value)(array, types.intp, types.intp, types.intp, width), generate


@_instruction
def look_up(_: Any, array: Any, at: Any, index: Any) -> Any:
    """``array.flat[at + int(index)]`` for each lane. Float32 counts exactly up to 16 million."""

    def generate(context: Any, builder: Any, call: Any, arguments: Any) -> Any:
        whole = builder.fptosi(arguments[2], ir.VectorType(_LANE, index.width))
        steps = [builder.extract_element(whole, _LANE(k)) for k in range(index.width)]
        return _gather(context, builder, call, arguments, steps)

    return index(array, types.intp, index), generate


def _gather(context: Any, builder: Any, call: Any, arguments: Any, steps: list[Any]) -> Any:
    data = context.make_array(call.args[0])(context, builder, arguments[0]).data
    start = builder.gep(data, [arguments[1]])
    out = ir.Constant(context.get_value_type(call.return_type), None)
    for k, step in enumerate(steps):
        out = builder.insert_element(out, builder.load(builder.gep(start, [step])), _LANE(k))
    return out


@_instruction
def greatest(_: Any, value: Any) -> Any:
    """The greatest of the lanes, whose number is a power of two. None may be NaN."""

    def generate(_: Any, builder: Any, call: Any, arguments: Any) -> Any:
        rest = arguments[0]
        while half := rest.type.count // 2:
            kind = ir.VectorType(_LANE, half)
            masks = (ir.Constant(kind, list(range(start, start + half))) for start in (0, half))
            a, b = (builder.shuffle_vector(rest, rest, mask) for mask in masks)
            rest = builder.select(builder.fcmp_ordered(">", a, b), a, b)
        return builder.extract_element(rest, _LANE(0))

    return types.float32(value), generate


@_instruction
def sqrt(_: Any, value: Any) -> Any:
    """The square root of each lane."""

    def generate(_: Any, builder: Any, call: Any, arguments: Any) -> Any:
        kind = ir.FunctionType(arguments[0].type, [arguments[0].type])
        name = f"llvm.sqrt.v{value.width}f32"
        return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)

    return value(value), generate


@_instruction
def _to_bits(_: Any, value: Any) -> Any:
    whole = ir.VectorType(_LANE, value.width)
    return value(value), lambda _, b, __, a: b.sitofp(b.bitcast(a[0], whole), a[0].type)


@_instruction
def _from_bits(_: Any, value: Any) -> Any:
    whole = ir.VectorType(_LANE, value.width)
    return value(value), lambda _, b, __, a: b.bitcast(b.fptosi(a[0], whole), a[0].type)


@helper
def exp(x: Any) -> Any:
    """Good to five digits. `x` is clipped to 40 either way, so that no result is subnormal."""
    x = minimum(maximum(x, -40), 40)
    twos = floor(x * _LOG2_E + 0.5)
    rest = x - twos * (1 / _LOG2_E)
    square = rest * rest
    series = 1 + rest + square * (1 / 2 + rest * (1 / 6) + square * (1 / 24 + rest * (1 / 120)))
    return series * _from_bits((twos + _BIAS) * _EXPONENT)


@helper
def log(x: Any) -> Any:
    """Good to five decimals, for a positive and finite `x`."""
    twos = floor(_to_bits(x) * (1 / _EXPONENT) + (2 - 2**0.5 - _BIAS))
    rest = x * _from_bits((_BIAS - twos) * _EXPONENT)  # within a factor of √2 of 1
    tanh = (rest - 1) / (rest + 1)
    square = tanh * tanh
    return twos * (1 / _LOG2_E) + tanh * (2 + square * (2 / 3 + square * (2 / 5)))
