"""Which of the spots that show in every image are not molecules."""

from __future__ import annotations

import numpy as np

from napari_stx.methods.decode.smfish.learned.molecule import Molecule

_WIDE = 1.3  # times a molecule's sigma
_SURE = 0.9
_CLUMP = 12  # sigmas


def debris(
    spots: dict[str, np.ndarray], molecule: Molecule, *, rounds: int, images: int
) -> np.ndarray:
    """For one image's spots in a window, whether each is autofluorescence.

    Probes are stripped between rounds, so what shows in several rounds is debris. Within a round,
    two probes may mark one molecule and two RNAs may travel together, so a spot must also be unlike
    a molecule: wide, doubted by the network, or one of a clump of such coincidences.
    """
    shared = spots["everywhere"]
    if shared.sum() < 2 * spots["by_chance"].sum():  # the other images have spots everywhere
        return np.zeros(len(shared), bool)
    if rounds > 1 and images > 2:
        return shared
    unlike = (spots["width"] > _WIDE * molecule.sigma) | (spots["quality"] < _SURE)
    return shared & (unlike | _in_clumps(spots, molecule))


def _in_clumps(spots: dict[str, np.ndarray], molecule: Molecule) -> np.ndarray:
    """Whether more of a spot's neighbours coincide than the window's share would explain."""
    from scipy.spatial import KDTree
    from scipy.special import bdtrc

    places, shared = np.c_[spots["y"], spots["x"]] / molecule.sigma, spots["everywhere"]
    every, some = (
        KDTree(places[chosen]).query_ball_point(places, _CLUMP, return_length=True) - 1
        for chosen in (slice(None), shared)
    )
    share = (shared.sum() + 1) / (len(shared) + 2)
    return (some >= 2) & (bdtrc(some.clip(1) - 1, every.clip(1), share) < 0.003)
