"""DAX: raw 16-bit frames, described by the .inf file beside them."""

from __future__ import annotations

import re
from pathlib import Path

from napari_stx.io.formats.header import Header, PixelSource
from napari_stx.model.errors import InputError


def headers(path: Path) -> list[Header]:
    """The file's frames, whose meaning it does not record."""
    notes = path.with_suffix(".INF" if path.suffix.isupper() else ".inf")
    if not notes.exists():
        raise InputError(f"{notes} is missing: copy it beside {path.name}, whose size it gives.")
    text = notes.read_text("latin-1")
    size = re.search(r"frame dimensions\s*=\s*(\d+)\s*x\s*(\d+)", text)
    count = re.search(r"number of frames\s*=\s*(\d+)", text)
    if not size or not count:
        raise InputError(f"{notes} lacks the frames' dimensions or number: copy it again.")
    dtype = ">u2" if "big endian" in text else "<u2"
    source = PixelSource.of(path, "dax", (int(size[2]), int(size[1])), dtype)
    x, y = (re.search(rf"Stage {axis}\s*=\s*(-?[\d.]+)", text) for axis in "XY")
    stage = {0: (float(y[1]), float(x[1]))} if x and y else {}
    frames = source.packed(0, [int(count[1])])
    return [Header(source, "Q", frames, stage_um=stage, sidecars=(notes,))]
