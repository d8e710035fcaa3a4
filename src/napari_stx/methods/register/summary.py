"""Telling the user how registration went."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from napari_stx.methods.register.affine_model import AffineModel
from napari_stx.methods.register.stitch import Placement
from napari_stx.methods.register.warps import FAR, LOOSE, UNMATCHED
from napari_stx.model.experiment import Experiment
from napari_stx.model.work import record, warn

_ADVICE = {
    UNMATCHED: "could not be aligned, as nothing there matches the other rounds. It was moved "
    "as in the other tiles, if any: check that it is in focus and shows the same field",
    FAR: "has moved by a large part of the field. Molecules outside the part that it still "
    "covers lack that round",
    LOOSE: "is still misaligned by half a pixel or more in places: look at its overlay",
}


def report_colours(
    model: AffineModel, shifts: np.ndarray, measured: np.ndarray, codes: np.ndarray | None
) -> None:
    """Record each channel's shift at the centre, and warn if barcodes need an unmeasured one."""
    known = zip(model.channels, shifts.round(2) + 0, measured, strict=True)
    record(colour_shift_px={name: shift for name, shift, good in known if good})
    used: Iterable[int] = [] if codes is None else np.unique(model.channel_of[codes.any(0)])
    if missing := [model.channels[index] for index in used if not measured[index]]:
        warn(
            f"The colour shift of {', '.join(missing)} could not be measured, as too few spots "
            f"match those of {model.channels[0]}: check that the channels show spots and overlay."
        )


def report_warps(experiment: Experiment) -> None:
    """Record the residuals and moves, and warn of flagged rounds."""
    flagged: dict[tuple[str, str], list[str]] = defaultdict(list)
    residuals, shifts, deformed = [], [0.0], set()
    for tile in experiment.tiles:
        centre = np.array(tile.shape) / 2
        for image, warp in tile.warps.items():
            if warp.flag:
                flagged[warp.flag, image.round].append(tile.name)
            if image.role == "signal" and np.isfinite(warp.residual_px):
                residuals.append(warp.residual_px)
            if warp.bend is not None:
                deformed.add(image.round)
            shifts.append(float(np.linalg.norm(warp.matrix @ (*centre, 1) - centre)))
    record(largest_shift_px=round(max(shifts), 2), deformed_rounds=sorted(deformed))
    if residuals:
        median, worst = np.quantile(residuals, [0.5, 1]).round(3)
        record(median_residual_px=median, worst_residual_px=worst)
    for (flag, round_), tiles in flagged.items():
        where = f" of {_tiles(tiles)}" if len(experiment.tiles) > 1 else ""
        warn(f"Round {round_}{where} {_ADVICE[flag]}.")


def report_placement(experiment: Experiment, placement: Placement) -> None:
    """Record the stage's axes and the seams, and warn of tiles that match none."""
    record(stage_axes=placement.axes.round(4), matched_seams=placement.seams)
    if placement.seams:
        record(seam_residual_px=round(placement.residual_px, 3))
    if lost := [tile.name for tile in experiment.tiles if tile.flag]:
        warn(
            f"Nothing in the overlaps of {_tiles(lost)} matches a neighbour, so the stage "
            "position was kept. That is harmless where there is no tissue; otherwise check the "
            "positions and the pixel size."
        )


def _tiles(names: Iterable[str]) -> str:
    unique = list(dict.fromkeys(names))
    more = f" and {len(unique) - 5} more" if len(unique) > 5 else ""
    return f"tile{'s' * (len(unique) > 1)} {', '.join(unique[:5])}{more}"
