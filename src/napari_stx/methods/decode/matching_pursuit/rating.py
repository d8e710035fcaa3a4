"""From the pursuit's calls to a table of molecules, rated by blanks and by planting."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import pandas as pd

from napari_stx.methods.decode.chunks import MOST_SAMPLED
from napari_stx.methods.decode.error_rate import blank_halves
from napari_stx.methods.decode.logistic import Logistic, expit
from napari_stx.methods.decode.planting.detectability import COLUMNS, detectability
from napari_stx.methods.decode.planting.errors import fit_unseen_errors
from napari_stx.methods.decode.planting.trials import Trials
from napari_stx.methods.decode.quality import colour_sameness, fit_on_blanks, gene_probability
from napari_stx.model.codebook import Codebook
from napari_stx.model.molecule_table import MoleculeTable
from napari_stx.model.molecules import as_molecules
from napari_stx.model.work import not_measured, put_right, record, track

from .autofluorescence import least_amplitudes
from .flat_field import fit_flat_field, illumination

REASONS = ("", "ambiguous", "autofluorescence", "faint")

_FIELD = ("field_y", "field_x")
_MOST_COMPARED = 100_000
# Planting gives few false calls to learn from, and its lowest chances are too harsh: on simulated
# sections, most calls between this and a half are right. They are kept, at a half.
_LEAST_KEPT = 0.15
_LEAST_LEAD = 1.0  # log odds over the next gene, short of which the images do not decide


def barcoded_genes(codebook: Codebook) -> np.ndarray:
    """Which words are genes that shine in several images."""
    return (np.count_nonzero(codebook.codes, axis=(1, 2)) > 1) & (codebook.kinds == "gene")


def rate_calls(
    calls: MoleculeTable,
    codebook: Codebook,
    trials: Trials | None,
    one_colour: np.ndarray,
    flat_field: Sequence[float] | None,
) -> MoleculeTable:
    """The table of molecules, before a target error rate is applied.

    The flat field, unless it is given, and the models of quality are fitted on a sample.
    """
    sameness, dimmed = colour_sameness(codebook.codes), set()
    some = calls.sample(MOST_SAMPLED)
    least = least_amplitudes(some["word"].to_numpy(), some["amplitude"].to_numpy(), one_colour)

    def of_codebook(part: pd.DataFrame) -> pd.DataFrame:
        """Without the calls of words that only stand for autofluorescence."""
        word = part["word"].to_numpy()
        part = part[word < len(least)].reset_index(drop=True) if one_colour.any() else part
        part["autofluorescent"] = part["amplitude"] < least[part["word"]]
        dimmed.update(part["word"][part["autofluorescent"]].unique().tolist())
        return part

    some = of_codebook(some)
    if flat_field is None:
        clear = some.loc[(some["score"] > 3) & (some["margin"] > 2), [*_FIELD, "amplitude"]]
        flat_field = fit_flat_field(*(column.to_numpy() for _, column in clear.items())).tolist()
    record(flat_field=flat_field)

    def evened(table: pd.DataFrame) -> pd.DataFrame:
        y, x = (table[name].to_numpy() for name in _FIELD)
        light = illumination(y, x, flat_field)
        table["sameness"] = sameness.take(table["word"], mode="clip")
        table["height"] = table["amplitude"]
        table["amplitude"] = table["amplitude"].to_numpy() / light
        return table

    for table in (some, *(trials or ())):
        evened(table)
    rating, numbers = _Rating(some, codebook, trials), range(len(calls.sources))
    parts = (evened(of_codebook(calls.part(index))) for index in track(numbers, "Rating calls"))
    is_whole = len(numbers) <= 1 and len(calls) <= MOST_SAMPLED  # so nothing is read twice
    molecules = MoleculeTable.collect(map(rating.molecules, [some] if is_whole else parts))
    for word in sorted(dimmed):
        put_right(
            "autofluorescence",
            f"{codebook.names[word]} has one colour in every round, as autofluorescence here "
            "does: its dimmer calls were rejected.",
        )
    return molecules.numbered()


class _Rating:
    """The models of a call's quality, fitted on `some` calls and on the planted copies."""

    def __init__(self, some: pd.DataFrame, codebook: Codebook, trials: Trials | None) -> None:
        self.names = names = pd.Categorical(codebook.names, list(dict.fromkeys(codebook.names)))
        self.barcoded = np.count_nonzero(codebook.codes, axis=(1, 2)) > 1
        self.genes = genes = barcoded_genes(codebook)
        fitting, measuring = (half[names.codes] for half in blank_halves(names.categories))
        self.weights, self.fates = fit_on_blanks(some, genes, fitting), None
        if trials and len(trials.plants):
            # All blanks give the best estimate, but those that measure have no say in what is kept.
            self.all_weights = fit_on_blanks(some, genes, fitting | measuring)
            self.unseen = _fit_unseen(some, trials, genes, self.weights)
            self.all_unseen = _fit_unseen(some, trials, genes, self.all_weights)
            for table in trials:
                table["quality"] = self._best_quality(table)
            self.fates = _fates(trials)
        elif genes[some["word"]].any():
            not_measured(
                "planting",
                "No spot was clear enough to copy, so the detection rate is unknown, and quality "
                "covers only the errors that blanks see.",
            )

    def _best_quality(self, calls: pd.DataFrame) -> np.ndarray:
        """The chance that each call is right in every way."""
        return gene_probability(calls, self.all_weights) * expit(self.all_unseen.log_odds(calls))

    def molecules(self, calls: pd.DataFrame) -> pd.DataFrame:
        """Rate the calls of a stretch of tissue."""
        word = calls["word"].to_numpy()
        quality = probability = gene_probability(calls, self.weights)
        reason = np.where(calls["autofluorescent"], np.int8(2), _ambiguous(calls))
        reason[~self.barcoded[word] & (probability < 0.5)] = 3
        chance = np.full(len(calls), np.nan, np.float32)
        if self.fates is not None:
            kept = probability >= 0.5
            # Planting may reject a second call of a molecule, but never its only one.
            second = kept & (calls["brighter_twin"].to_numpy() > 0.05)
            doubt = probability[second] * expit(self.unseen.log_odds(calls[second]))
            kept[second] = ~(doubt < _LEAST_KEPT)
            quality = self._best_quality(calls)
            quality = np.where(kept, np.maximum(quality, 0.5), np.minimum(quality, 0.499))
            counted = self.genes[word] & (reason == 0) & (quality >= 0.5)
            if counted.any() and len(self.fates):
                own = calls[list(COLUMNS)].assign(quality=quality)[counted]
                chance[counted] = detectability(own, self.fates, self.names)

        def shown(values: np.ndarray) -> np.ndarray:
            values = np.where(reason, np.minimum(values, np.float32(0.5)), values)
            return np.where(self.barcoded[word], values, np.float32("nan"))

        table = calls[["x", "y", "z", "tile"]].assign(
            gene=self.names[word],
            quality=shown(quality),
            rejected=pd.Categorical.from_codes(reason, REASONS),
            intensity=calls["amplitude"],
            runner_up=self.names.take(calls["runner_up"].to_numpy(), allow_fill=True),
            gene_probability=shown(probability),
            detectability=chance,
        )
        return as_molecules(table)


def _ambiguous(calls: pd.DataFrame) -> pd.Series:
    # The margin weighs each rival by how common it is.
    return (calls["lead"] < _LEAST_LEAD) | (calls["margin"] < 0)


def _fit_unseen(
    calls: pd.DataFrame, trials: Trials, genes: np.ndarray, weights: np.ndarray
) -> Logistic:
    caused = trials.calls.assign(gene_probability=gene_probability(trials.calls, weights))
    tables = caused, calls[:: len(calls) // _MOST_COMPARED + 1]
    return fit_unseen_errors(
        *(one[one["word"].isin(np.flatnonzero(genes)) & ~_ambiguous(one)] for one in tables)
    )


def _fates(trials: Trials) -> pd.DataFrame:
    """The copies of calls that count, and whether each was ``found`` by a call that counts."""
    plants, caused = (~_ambiguous(one) & (one["quality"] >= 0.5) for one in trials)
    call = trials.plants["call"]
    found, height = np.append(caused, False)[call], np.append(trials.calls["height"], np.nan)[call]
    return trials.plants.assign(found=found, found_height=height)[plants]
