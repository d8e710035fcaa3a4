"""How the pursuit's loops are compiled, and how they pass their state."""

from __future__ import annotations

import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from numba import njit, types
from numba.core import cgutils
from numba.core.typing.templates import AttributeTemplate
from numba.extending import infer_getattr, intrinsic, lower_getattr_generic, models, register_model

from napari_stx.model import jit, lanes
from napari_stx.numerics import lane_math

# No loop allocates. Fast-math flags would lose the NaN and infinity that mark missing pixels.
_OPTIONS: dict[str, Any] = {
    "error_model": "numpy",
    "no_cfunc_wrapper": True,
    "_nrt": False,
}

_HELPERS = ("compiled.py", "drawing.py", "least_squares.py", "scoring.py", "state.py")
_FILES = (*map(Path(__file__).with_name, _HELPERS), Path(lanes.__file__), Path(lane_math.__file__))
_SOURCES = zlib.crc32(b"".join(file.read_bytes() for file in _FILES))


def kernel(function: Callable[..., Any]) -> Any:
    """Compile a loop that Python calls, and keep it on disk.

    numba would miss a change to a helper in another file, so the cache is named after them all.
    """
    function.__qualname__ += f"_{_SOURCES:08x}"
    return jit.kernel(function, **_OPTIONS)


helper: Any = njit(no_cpython_wrapper=True, forceinline=True, **_OPTIONS)  # type: ignore[call-overload]
"""For what only compiled code calls. It needs no Python wrapper, and LLVM inlines it, which gives
the same last digits whether or not it is loaded from the cache."""

inlined = njit(inline="always", **_OPTIONS)
"""For a helper with one caller: each level of calls has all below it compiled again."""

LANES = 8


class _Reference(types.Type):
    """numba's type for the address of a named tuple."""

    def __init__(self, target: Any) -> None:
        self.target = target
        super().__init__(f"Reference({target})")


@register_model(_Reference)
class _Model(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: _Reference) -> None:
        super().__init__(manager, kind, manager.lookup(kind.target).get_value_type().as_pointer())


@infer_getattr
class _Fields(AttributeTemplate):
    key = _Reference

    def generic_resolve(self, kind: _Reference, name: str) -> Any:  # type: ignore[override]
        return kind.target[kind.target.fields.index(name)]


@lower_getattr_generic(_Reference)
def _field(_: Any, builder: Any, kind: _Reference, address: Any, name: str) -> Any:
    return builder.load(cgutils.gep_inbounds(builder, address, 0, kind.target.fields.index(name)))


def _refer(_: Any, value: Any) -> Any:
    """A stand-in for a named tuple, good until the kernel returns.

    numba passes a tuple as hundreds of numbers, which is slow to compile.
    """
    return _Reference(value)(value), lambda _, b, __, a: cgutils.alloca_once_value(b, a[0])


reference: Any = intrinsic(_refer)
