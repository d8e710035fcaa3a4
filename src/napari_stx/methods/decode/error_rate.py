"""The misidentification rate: (calls per blank codeword) / (calls per gene codeword).

Blanks are dealt into two halves by name. One fits `quality` and sets the threshold. The other only
measures the rate that is reported, which the fit therefore cannot flatter.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Annotated

import numpy as np
import pandas as pd
from pydantic import Field

from napari_stx.model.codebook import kind_of
from napari_stx.model.parameters import Refines
from napari_stx.model.work import record

PROBABLY_WRONG = "probably wrong"
OVER_TARGET = "over the error rate"
FORMULA = "(calls per blank codeword) / (calls per gene codeword)"

_LEVELS = 4096
_Z = 1.96


def blank_halves(names: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
    """Which names are blanks that fit the filter, and which are blanks that measure it."""
    blanks = sorted((name, i) for i, name in enumerate(names) if kind_of(name) == "blank")
    half = np.full(len(names), -1)
    half[[i for _, i in blanks]] = np.arange(len(blanks)) % 2
    return half == 1, half == 0


def select_calls(molecules: pd.DataFrame, error_rate: float) -> pd.DataFrame:
    """Set `rejected` anew, keeping the most calls that the target misidentification rate allows.

    Calls whose quality is under a half are rejected at any target. Calls of unknown quality, and
    those rejected for another reason, stay as they are. The measured rate is recorded.
    """
    calls = _Calls(molecules)
    curve = calls.curve()
    allowed = curve.index[curve["target"] <= error_rate]
    lowest = int(allowed.min()) if len(allowed) else _LEVELS
    why = pd.Categorical(molecules["rejected"])
    ours = ("", PROBABLY_WRONG, OVER_TARGET)
    why = why.add_categories([reason for reason in ours if reason not in why.categories])
    passed, wrong, over = why.categories.get_indexer(ours).astype(why.codes.dtype)
    verdict = np.where(calls.level >= lowest, passed, np.where(calls.level < 0, wrong, over))
    out = molecules.copy(deep=False)
    codes = np.where(calls.judged, verdict, why.codes)
    out["rejected"] = pd.Categorical.from_codes(codes, dtype=why.dtype)

    counts = calls.counts(lowest)
    spread = _spread(counts[calls.fitting], calls.genes.sum())
    rate, interval = misidentification_rate(counts[calls.measuring], counts[calls.genes], spread)
    record(
        misidentification_rate=rate,
        misidentification_interval=interval,
        misidentification_formula=FORMULA,
        gene_calls=counts[calls.genes].sum(),
        gene_codewords=calls.genes.sum(),
        measuring_blank_calls=counts[calls.measuring].sum(),
        measuring_blank_codewords=calls.measuring.sum(),
        min_quality=_quality_at(lowest),
    )
    return out


ErrorRate = Annotated[float, Field(gt=0, le=1), Refines(select_calls)]
"""A decoder's target. To meet another, a project selects again and does not decode again."""


def error_curve(molecules: pd.DataFrame) -> pd.DataFrame:
    """Gene calls against error rate, one row for each threshold, from the strictest.

    The columns are ``min_quality``, ``calls``, ``target`` (the least `error_rate` that admits the
    row) and ``error_rate`` (as measured on the blanks that did not fit the filter).
    """
    return _Calls(molecules).curve().reset_index(drop=True)


def misidentification_rate(
    blank_counts: np.ndarray, gene_counts: np.ndarray, least_spread: float = 1.0
) -> tuple[float | None, tuple[float, float] | None]:
    """The rate and its 95% interval, from the calls of each codeword. None if it is undefined.

    The interval is Poisson's, widened by as much as the blanks differ from one another, and by
    `least_spread` at the least.
    """
    blanks, genes = float(np.sum(blank_counts)), float(np.sum(gene_counts))
    if not len(blank_counts) or not genes:
        return None, None
    unit = len(gene_counts) / len(blank_counts) / genes
    spread = max(_spread(blank_counts, len(gene_counts)), least_spread)
    # Byar's approximation to the exact limits, on the number of independent calls.
    n = blanks / spread
    low = n * max(1 - 1 / (9 * n) - _Z / (3 * math.sqrt(n)), 0) ** 3 if n else 0.0
    high = (n + 1) * (1 - 1 / (9 * (n + 1)) + _Z / (3 * math.sqrt(n + 1))) ** 3
    return blanks * unit, (low * spread * unit, high * spread * unit)


def _spread(blank_counts: np.ndarray, genes: int) -> float:
    """How many times Poisson's variance the blanks have as a measure of the genes' errors."""
    if len(blank_counts) < 2 or not blank_counts.any():
        return 1.0
    seen = float(np.var(blank_counts, ddof=1) / np.mean(blank_counts))
    # A few blanks tend to miss the rare word that draws many errors: add a standard error.
    excess = max(seen * (1 + math.sqrt(2 / (len(blank_counts) - 1))) - 1, 0)
    # The genes' words differ in the same way, so a small panel may be unluckier than the blanks.
    return 1 + excess * (1 + len(blank_counts) / max(genes, 1))


def _quality_at(level: np.ndarray | int) -> np.ndarray:
    return 1 - 0.5 * np.exp(-np.asarray(level) * 16 / _LEVELS)


class _Calls:
    """The calls that the filter judges, with their quality in steps so that nothing is sorted."""

    def __init__(self, molecules: pd.DataFrame) -> None:
        gene = pd.Categorical(molecules["gene"])
        names = [str(name) for name in gene.categories]
        quality = molecules["quality"].to_numpy(np.float32)
        why = pd.Categorical(molecules["rejected"])
        open_to_change = why.categories.isin(["", PROBABLY_WRONG, OVER_TARGET])[why.codes]
        unknown = np.isnan(quality)
        self.word, self.judged = gene.codes, open_to_change & ~unknown
        self.fitting, self.measuring = blank_halves(names)
        self.genes = np.array([kind_of(name) == "gene" for name in names], bool)
        self.genes[self.word[unknown]] = False  # genes read from one image have no blanks
        doubt = np.where(self.judged, np.maximum(1 - quality, 1e-7), np.float32(1))
        self.level = np.floor(np.log(2 * doubt) * np.float32(-_LEVELS / 16)).astype(np.int16)

    def counts(self, lowest: int) -> np.ndarray:
        return np.bincount(self.word[self.level >= lowest], minlength=len(self.genes))

    def curve(self) -> pd.DataFrame:
        group = (self.genes + 2 * self.fitting + 3 * self.measuring).astype(np.int16)
        cell = group[self.word] * (_LEVELS + 1) + np.maximum(self.level, -1) + 1
        counts = np.bincount(cell, minlength=4 * (_LEVELS + 1)).reshape(4, -1)[1:, :0:-1]
        levels = np.arange(_LEVELS)[::-1]
        genes, fitting, measuring = counts.cumsum(1)
        per_gene = np.maximum(genes, 1) / max(self.genes.sum(), 1)
        # Whichever is worse: the errors that the qualities expect, or those that blanks show,
        # with a standard error added because the fit has seen these blanks, and up to half again
        # where a few words draw most wrong calls. More would let one busy blank cost every call.
        expected = np.cumsum(counts[0] * (1 - _quality_at(levels))) / np.maximum(genes, 1)
        excess = _spread(self.counts(0)[self.fitting], self.genes.sum()) - 1
        doubt = np.sqrt(fitting + np.minimum(4 * excess * fitting, fitting**2 / 4))
        shown = (fitting + doubt) / max(self.fitting.sum(), 1) / per_gene
        target = np.maximum(expected, shown)
        measured = measuring / (self.measuring.sum() or np.nan) / per_gene
        table = {
            "min_quality": _quality_at(levels),
            "calls": genes,
            "target": np.minimum.accumulate(target[::-1])[::-1],
            "error_rate": measured,
        }
        return pd.DataFrame(table, levels)[counts.any(0)]
