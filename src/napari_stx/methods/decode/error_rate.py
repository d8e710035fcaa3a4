"""The misidentification rate: (calls per blank codeword) / (calls per gene codeword).

Blanks are dealt into two halves by name. One ranks the calls and sets the threshold. The other only
measures the rate that is reported, which the fit therefore cannot flatter.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Annotated

import numpy as np
import pandas as pd
from pydantic import Field

from napari_stx.methods.decode.planting.detection import overall_rate, was_planted
from napari_stx.methods.decode.reasons import OVER_TARGET, PROBABLY_WRONG
from napari_stx.methods.decode.word_rates import predicted_mean
from napari_stx.model.codebook import kind_of
from napari_stx.model.molecule_table import MoleculeTable, in_parts
from napari_stx.model.parameters import Refines
from napari_stx.model.work import not_measured, passed, record, stop

FORMULA = "(calls per blank codeword) / (calls per gene codeword)"

_LEVELS = 4096
_VERDICTS = ("", PROBABLY_WRONG, OVER_TARGET)
_FEW_WORDS = 10
_USUAL_TARGET = 0.05
_ENOUGH_SPOTS = 100
_LEAST_KEPT = 0.15


def blank_halves(names: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
    """Which names are blanks that fit the filter, and which are blanks that measure it."""
    blanks = sorted((name, i) for i, name in enumerate(names) if kind_of(name) == "blank")
    half = np.full(len(names), -1)
    half[[i for _, i in blanks]] = np.arange(len(blanks)) % 2
    return half == 1, half == 0


@in_parts
def select_calls(molecules: MoleculeTable, error_rate: float) -> MoleculeTable:
    """Set `rejected` anew, keeping the most calls that the target misidentification rate allows.

    Calls are ranked by ``gene_probability``, or by ``quality`` if they have none. Those whose
    quality is under a half are rejected at any target. Calls of unknown quality, and those rejected
    for another reason, stay as they are. The measured rate is recorded. The check ``error_rate``
    stops if it is far over the target, or if nearly all bright spots are rejected.
    """
    calls = _Calls(molecules)
    curve = calls.curve()
    lowest = _lowest_level(curve, error_rate)
    out = molecules.map(partial(_verdicts, lowest), _ranked_by(molecules))

    counts = calls.counts(lowest)
    groups = counts[calls.measuring], counts[calls.genes], counts[calls.fitting]
    rate, interval = misidentification_rate(*groups)
    of_panel = misidentification_rate(*groups, words=calls.genes.sum())[1]
    record(
        misidentification_rate=rate,
        misidentification_interval=interval,
        misidentification_panel_interval=of_panel,
        misidentification_formula=FORMULA,
        gene_calls=counts[calls.genes].sum(),
        gene_codewords=calls.genes.sum(),
        measuring_blank_calls=counts[calls.measuring].sum(),
        measuring_blank_codewords=calls.measuring.sum(),
        min_quality=_quality_at(lowest),
    )
    if was_planted(out):
        record(detection_rate=overall_rate(out))
    _check_rate(*groups[:2], of_panel, error_rate)
    # A strict target is the user's choice, and says nothing against the data.
    _check_yield(calls, _lowest_level(curve, max(error_rate, _USUAL_TARGET)))
    return out


def _ranked_by(molecules: MoleculeTable) -> list[str]:
    return [name for name in ("rejected", "quality", "gene_probability") if name in molecules]


def _levels(part: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
    """Which calls the filter judges, and their quality in steps: -1 if no threshold keeps them."""
    quality, why = part["quality"].to_numpy(np.float32), pd.Categorical(part["rejected"])
    judged = why.categories.isin(_VERDICTS)[why.codes] & ~np.isnan(quality)
    # The rate is of wrong genes, so other faults count only once they make a call improbable.
    named = part.get("gene_probability", part["quality"]).to_numpy(np.float32)
    doubt = np.maximum(1 - np.where(np.isnan(named), quality, named), 1e-7)
    doubt = np.where(judged & (quality >= 0.5), doubt, np.float32(1))
    level = np.floor(np.log(2 * doubt) * np.float32(-_LEVELS / 16))
    return judged, np.maximum(level, -1).astype(np.int16)


def _verdicts(lowest: int, part: pd.DataFrame) -> dict[str, pd.Categorical]:
    (judged, level), why = _levels(part), pd.Categorical(part["rejected"])
    why = why.add_categories([reason for reason in _VERDICTS if reason not in why.categories])
    kept, wrong, over = why.categories.get_indexer(_VERDICTS).astype(why.codes.dtype)
    verdict = np.where(level >= lowest, kept, np.where(level < 0, wrong, over))
    codes = np.where(judged, verdict, why.codes)
    return {"rejected": pd.Categorical.from_codes(codes, dtype=why.dtype)}


def _lowest_level(curve: pd.DataFrame, error_rate: float) -> int:
    allowed = curve.index[curve["target"] <= error_rate]
    return int(allowed.min()) if len(allowed) else _LEVELS


def _check_rate(
    blanks: np.ndarray, genes: np.ndarray, interval: tuple[float, float] | None, target: float
) -> None:
    """Stop if the calls of each blank and gene show a rate that chance cannot excuse."""
    if interval is None:
        if len(genes) and not len(blanks):
            not_measured("error_rate", "The code has no unused word to measure the error rate by.")
        return
    rate, limit = blanks.mean() / genes.mean(), target + max(target, _USUAL_TARGET)
    evidence = f"The error rate is {rate:.1%}, for a target of {100 * target:g}%"
    # Very unequal blanks widen the interval until it excuses anything.
    if interval[0] > limit or (rate > 3 * limit and blanks.sum() >= 20):
        stop(
            "error_rate",
            f"{evidence}. Check that the codebook is this experiment's, that no blank is a gene, "
            "and that the rounds are aligned.",
        )
    else:
        passed("error_rate", f"{evidence}.")


def _check_yield(calls: _Calls, lowest: int) -> None:
    """Stop if few bright spots reach the level `lowest`. Dim ones may be an empty slide's noise."""
    total, kept = calls.bright.sum(), calls.bright[lowest + 1 :].sum()
    if total >= _ENOUGH_SPOTS and kept < _LEAST_KEPT * total:
        stop(
            "error_rate",
            f"Only {kept:,} of {total:,} bright spots can be read with few errors. Check that the "
            "codebook is this experiment's, and that the rounds are aligned and in focus.",
        )


ErrorRate = Annotated[float, Field(gt=0, le=1), Refines(select_calls)]
"""A decoder's target. To meet another, a project selects again and does not decode again."""


def error_curve(molecules: pd.DataFrame | MoleculeTable) -> pd.DataFrame:
    """Gene calls against error rate, one row for each threshold, from the strictest.

    The columns are ``min_quality``, ``calls``, ``target`` (the least `error_rate` that admits the
    row) and ``error_rate`` (as measured on the blanks that did not fit the filter).
    """
    return _Calls(MoleculeTable.of(molecules)).curve().reset_index(drop=True)


def misidentification_rate(
    blank_counts: np.ndarray,
    gene_counts: np.ndarray,
    other_blanks: np.ndarray | None = None,
    words: int = _FEW_WORDS,
) -> tuple[float | None, tuple[float, float] | None]:
    """The rate and its 95% interval, from the calls of each codeword. None if it is undefined.

    The interval holds for any so many `words` of the panel, or more. `other_blanks` have no part in
    the rate, and only show how much words differ.
    """
    if not len(blank_counts) or not np.sum(gene_counts):
        return None, None
    words, per_gene = min(words, len(gene_counts)), float(np.mean(gene_counts))
    low, high = predicted_mean(blank_counts, words, other_blanks)
    rate = float(np.mean(blank_counts)) / per_gene
    return rate, (min(low / per_gene, rate), max(high / per_gene, rate))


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
    """Histograms of the calls' `_levels`, so that nothing is sorted and no call is held."""

    def __init__(self, molecules: MoleculeTable) -> None:
        names = [str(name) for name in molecules.genes]
        self.fitting, self.measuring = blank_halves(names)
        self.genes = np.array([kind_of(name) == "gene" for name in names], bool)
        self.by_word = np.zeros((len(names), _LEVELS + 1), np.int32)
        self.bright = np.zeros(_LEVELS + 1, np.int64)
        """Of the bright spots, whether or not they could be read. Both begin at the level -1."""
        further = ["intensity"] * ("intensity" in molecules)
        for part in molecules.parts([*_ranked_by(molecules), "gene", *further]):
            (judged, level), word = _levels(part), part["gene"].cat.codes.to_numpy(np.int64)
            known = part["quality"].notna().to_numpy()
            self.genes[word[~known]] = False  # genes read from one image have no blanks
            np.add.at(self.by_word.ravel(), word * (_LEVELS + 1) + level + 1, np.int32(1))
            unread = part["rejected"].isin(["ambiguous", "not in the codebook"]).to_numpy()
            spots = (judged | unread) & known & np.asarray(part.get("intensity", 1) > 0.5)
            self.bright += np.bincount(level[spots] + 1, minlength=_LEVELS + 1)

    def counts(self, lowest: int) -> np.ndarray:
        return self.by_word[:, lowest + 1 :].sum(1, dtype=np.int64)

    def curve(self) -> pd.DataFrame:
        groups = self.genes, self.fitting, self.measuring
        counts = np.array([self.by_word.sum(0, np.int64, where=one[:, None]) for one in groups])
        counts = counts[:, :0:-1]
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
