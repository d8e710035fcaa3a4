"""Which images each gene shines in."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import numpy as np

from napari_stx.model.errors import InputError

Kind = Literal["gene", "blank", "probe"]

_BLANK = re.compile(
    r"blank|empty|fake|unassignedcodeword|negcontrolcodeword|falsecode|systemcontrol", re.I
)
_PROBE = re.compile(
    r"negcontrol|negprb|antisense_|deprecatedcodeword|negative\d|intergenic_region|genomiccontrol",
    re.I,
)


def kind_of(name: str) -> Kind:
    """Tell genes from unused codewords ("blank") and other controls ("probe") by name.

    Blanks measure decoding errors. Control probes measure stray binding, and stay apart.
    """
    if _BLANK.match(name):
        return "blank"
    return "probe" if _PROBE.match(name) else "gene"


@dataclass(frozen=True, eq=False)
class Codebook:
    """Names, and codes of shape (name, round, channel) in the order of the experiment's images."""

    names: tuple[str, ...]
    codes: np.ndarray
    order: np.ndarray | None = None
    """After `reordered`: for each (round, channel) as it was written, its image's flat index."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "names", tuple(str(name) for name in self.names))
        object.__setattr__(self, "codes", np.asarray(self.codes, np.float32))
        if self.codes.ndim != 3 or len(self.codes) != len(self.names):
            raise InputError(
                f"The codes have shape {self.codes.shape}: give one (round, channel) table for "
                f"each of the {len(self.names)} names."
            )

    @classmethod
    def from_letters(cls, codes: Mapping[str, str], letters: str) -> Codebook:
        """From ``{"ACTB": "AACG"}``, with `letters` giving each channel's letter in order."""
        table = [[[base == one for one in letters] for base in code] for code in codes.values()]
        return cls(tuple(codes), np.array(table))

    def reordered(self, order: np.ndarray) -> Codebook:
        """With the code of each (round, channel) moved to the image that `order` has there."""
        flat = self.codes.reshape(len(self.names), -1)[:, np.argsort(order, axis=None)]
        whole = order if self.order is None else order.ravel()[self.order]
        return Codebook(self.names, flat.reshape(self.codes.shape), whole)

    @property
    def kinds(self) -> np.ndarray:
        """`kind_of` each name."""
        return np.array([kind_of(name) for name in self.names])

    @property
    def is_barcoded(self) -> bool:
        """Whether any gene shines in more than one image."""
        return bool((np.count_nonzero(self.codes, axis=(1, 2)) > 1).any())
