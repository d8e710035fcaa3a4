"""What the codes can still tell when images have failed."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from napari_stx.model.codebook import Codebook
from napari_stx.model.experiment import Image
from napari_stx.model.work import not_measured, stop


def check_images(
    images: Sequence[Image], codebook: Codebook, sampled: np.ndarray, unlit: np.ndarray
) -> None:
    """Name the images that have no pixels in the sample, or lack the spots that they should have.

    Stop if the latter hide genes. The coverage map marks what absent images hide, but these images
    look whole to it, so the genes would count as zero.
    """
    codes, seen = codebook.codes.reshape(len(codebook.names), -1) > 0, sampled & ~unlit
    dead = codes.any(0) & ~seen
    if not dead.any() or not seen.any():
        return
    names = "; ".join(str(image) for image, gone in zip(images, dead, strict=True) if gone)
    genes = np.array(codebook.names)[codebook.kinds == "gene"]
    codes = codes[codebook.kinds == "gene"]
    hidden = _readable(genes, codes, sampled) - _readable(genes, codes, seen)
    if hidden:
        listed = ", ".join(sorted(hidden)[:5]) + f" and {len(hidden) - 5} more" * (len(hidden) > 5)
        stop(
            "failed_image",
            f"No barcodes can be read in {names}, and the other images cannot tell {listed}. Check "
            "the focus and the field, or leave out what failed with --exclude.",
        )
    else:
        not_measured(
            "failed_image",
            f"No barcodes can be read in {names}: it counts as missing, and calls rest on others.",
        )


def _readable(genes: np.ndarray, codes: np.ndarray, seen: np.ndarray) -> set[str]:
    """The genes that shine in the images `seen`, and there differ from every other."""
    words: dict[bytes, set[str]] = {}
    for gene, code in zip(genes.tolist(), codes[:, seen], strict=True):
        if code.any():
            words.setdefault(code.tobytes(), set()).add(gene)
    return {gene for sharing in words.values() if len(sharing) == 1 for gene in sharing}
