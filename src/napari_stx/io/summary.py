"""What was recognised, in words for a terminal."""

from __future__ import annotations

from collections.abc import Sequence

import pandas as pd
from natsort import natsorted

from napari_stx.io import folder
from napari_stx.model.checks import Check
from napari_stx.model.dataset import Dataset

_SHOWN = 12


def summarise(
    dataset: Dataset | None,
    layout: pd.DataFrame | None,
    warnings: Sequence[str],
    checks: Sequence[Check],
    problem: str | None,
) -> str:
    """The layout by tile, round and channel, then what is missing, surplus or wrong."""
    lines = [dataset.description] if dataset else []
    if layout is not None and len(layout):
        used = layout[~layout["role"].isin(["ignore", "missing"])]
        lines += ["", f"Tiles: {some(natsorted(set(used['tile'])))}"]
        for label in natsorted(set(used["round"])):
            images = used[used["round"] == label].drop_duplicates(["channel", "role"])
            names = [
                channel if role == "signal" else f"{channel} ({role})"
                for channel, role in zip(images["channel"], images["role"], strict=True)
            ]
            files = some(images["file"].unique(), 1)
            lines.append(f"Round {label}: {', '.join(natsorted(names))}; from {files}")
        for role, title in (("missing", "Missing or damaged"), ("ignore", "Not used")):
            lines += _listed(title, layout[layout["role"] == role])
    if dataset and dataset.images:
        tables = [path.name for path in dataset.files if folder.is_table(path.name)]
        lines += ["", f"Tables: {some(tables)}"] if tables else []
    lines += ["", *map(str, checks)] if checks else []
    lines += [line for warning in warnings for line in ("", f"Check: {warning}")]
    return "\n".join([*lines, *(["", problem] if problem else [])]).strip()


def some(names: Sequence[str], most: int = _SHOWN, between: str = ", ") -> str:
    """The first few of a list, and how many more it has."""
    return between.join(names[:most]) + f" and {len(names) - most} more" * (len(names) > most)


def _listed(title: str, rows: pd.DataFrame) -> list[str]:
    lines = []
    rows = rows[(rows["file"] == "") | ~rows.duplicated(["file", "note"])]
    for row in rows.head(4 * _SHOWN).to_dict("records"):
        place = f"tile {row['tile']}, round {row['round']}, {row['channel']}"
        note = "cannot be read" if row["file"] and row["file"] in row["note"] else row["note"]
        lines.append(f"  {row['file'] or place}: {note}")
    more = [f"  and {len(rows) - len(lines)} more"] * (len(rows) > len(lines))
    return ["", f"{title}:", *lines, *more] if lines else []
