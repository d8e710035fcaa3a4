"""Compiling with numba."""

from napari_stx.model.jit import import_compiling as import_compiling
from napari_stx.model.jit import kernel as kernel
