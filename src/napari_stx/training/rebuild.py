"""Training each shipped model afresh."""

from __future__ import annotations

from pathlib import Path
from typing import Literal

from napari_stx.model.atomic import replacing
from napari_stx.model.errors import InputError
from napari_stx.numerics.networks.unet import to_network
from napari_stx.training.nuclei import shipped as nuclei
from napari_stx.training.spots import shipped as spots

STEPS = {"nuclei": 40_000, "scale": 16_000, "spots": 70_000}
TISSUE_STEPS = 7000
"""Those that follow the steps of the nuclei's first stage."""
_SETS = "nuclei-dsb2018-fluo", "nuclei-kromp-cells", "nuclei-kromp-tissue"


def rebuild(
    model: Literal["nuclei", "scale", "spots"],
    labelled: Path,
    out: Path,
    *,
    steps: int | None = None,
    seed: int = 0,
) -> Path:
    """Train a model on the sets in the folder `labelled`, and write it as ``out/MODEL.onnx``."""
    for name in _SETS:
        if not (labelled / name / "images").is_dir():
            raise InputError(f"{labelled} lacks {name}/images: see docs/measurements/data.md.")
    steps = steps or STEPS[model]
    if model == "spots":
        module = spots.trained(spots.read_backgrounds(labelled), steps, seed)
    elif model == "scale":
        module = nuclei.scale_network(nuclei.on_cultures(labelled), steps, seed)
    else:
        sets, tissue = nuclei.on_cultures(labelled), nuclei.read_scenes(labelled / _SETS[2])
        module = nuclei.first_stage(sets, steps, seed)
        nuclei.second_stage(module, sets, tissue, min(steps, TISSUE_STEPS), seed)
    with replacing(out / f"{model}.onnx") as target:
        target.write_bytes(to_network(module, {"kind": model}).content)
    return out / f"{model}.onnx"
