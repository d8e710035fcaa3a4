"""How the pursuit's loops are compiled, and the one vector instruction that they need."""

from __future__ import annotations

import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from llvmlite import ir
from numba import njit, types
from numba.extending import intrinsic

from napari_stx.numerics import jit

# No loop allocates, and without reference counts tuples of arrays cost nothing to pass. NaN marks
# missing pixels, so the fast-math flags that assume there is none are left out.
_OPTIONS: dict[str, Any] = {
    "error_model": "numpy",
    "fastmath": {"contract", "arcp", "reassoc", "nsz", "afn"},
    "no_cfunc_wrapper": True,
    "_nrt": False,
}

_HELPERS = ("compiled.py", "least_squares.py", "scoring.py", "state.py")
_SOURCES = zlib.crc32(b"".join(Path(__file__).with_name(name).read_bytes() for name in _HELPERS))


def kernel(function: Callable[..., Any]) -> Any:
    """Compile a loop that Python calls, and keep it on disk.

    numba would miss a change to a helper in another file, so the cache is named after them all.
    """
    function.__qualname__ += f"_{_SOURCES:08x}"
    return jit.kernel(function, **_OPTIONS)


helper: Any = njit(no_cpython_wrapper=True, forceinline=True, **_OPTIONS)  # type: ignore[call-overload]
"""For what only compiled code calls. It needs no Python wrapper, and LLVM inlines it, which saves
passing the state and gives the same last digits whether or not it is loaded from the cache."""

inlined = njit(inline="always", **_OPTIONS)
"""For a helper with one caller: each level of calls has all below it compiled again."""

LANES = 8


def _add_lanes(_: Any, target: Any, at: Any, scale: Any, source: Any, start: Any) -> Any:
    """``target.flat[at:][:LANES] += scale * source.flat[start:][:LANES]`` for float32, unchecked.

    A spot's rows are too short for the compiler to vectorise them by itself.
    """
    signature = types.void(target, types.intp, types.float32, source, types.intp)

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        vector = ir.VectorType(ir.FloatType(), LANES)

        def address(kind: Any, array: Any, index: Any) -> Any:
            data = context.make_array(kind)(context, builder, array).data
            return builder.bitcast(builder.gep(data, [index]), vector.as_pointer())

        to, of = address(target, *arguments[:2]), address(source, *arguments[3:])
        factor = ir.Constant(vector, None)
        for lane in range(LANES):
            factor = builder.insert_element(factor, arguments[2], ir.IntType(32)(lane))
        added = builder.fmul(factor, builder.load(of, align=4))
        builder.store(builder.fadd(builder.load(to, align=4), added), to, align=4)
        return context.get_dummy_value()

    return signature, generate


add_lanes: Callable[..., None] = intrinsic(_add_lanes)
