"""The check that stops a run in which even bright molecules are lost, as in a dense crowd."""

from __future__ import annotations

import pandas as pd

from napari_stx.model.work import passed, stop

_BRIGHT = 8.0  # times the camera's noise, which then loses next to none
# In simulated crowds, molecules are lost far more often than copies of the calls among them: the
# recall is under a half where this share of copies is found. Sound images give 0.85 or more.
_LEAST_FOUND = 0.75
_SOUND = 0.9


def check_recovery(plants: pd.DataFrame, noise: float) -> None:
    """Stop if too few full copies of bright, clear calls were found again.

    `noise` is the camera's, against the typical molecule. Dim images are no reason to stop.
    """
    bright = (plants["amplitude"] > _BRIGHT * noise) & (plants["score"] > 3)
    again = plants.loc[bright & (plants["dimming"] == 0), "call"] >= 0
    if not len(again):
        return
    evidence = f"{again.sum():,} of {len(again):,} planted copies of bright spots were found again"
    if again.mean() < _LEAST_FOUND and _chance_if_sound(again) < 0.005:
        stop(
            "lost_molecules",
            f"Only {evidence}, so most molecules are lost among other light. If the spots are too "
            "dense to part, count them with the method corrfish, which needs no decoding. If not, "
            "look for autofluorescence, and check the alignment and the codebook.",
        )
    else:
        passed("lost_molecules", f"{evidence}.")


def _chance_if_sound(again: pd.Series) -> float:
    """That of finding so few again."""
    from scipy.special import bdtr

    return float(bdtr(again.sum(), len(again), _SOUND))
