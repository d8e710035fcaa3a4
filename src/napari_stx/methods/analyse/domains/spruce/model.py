"""Running SPRUCE's sampler: where it starts, how many domains it has, and its estimates."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import pandas as pd

from napari_stx.methods.analyse.domains.mcmc import Draws, summarise_draws
from napari_stx.methods.analyse.domains.observations import Observations
from napari_stx.methods.analyse.domains.search import MOST_CHOSEN
from napari_stx.methods.analyse.domains.spruce.components import ComponentSampler, ModelParts
from napari_stx.methods.analyse.domains.spruce.weights import WeightSampler
from napari_stx.methods.analyse.prepare import Prepared
from napari_stx.model.work import track

_PILOT = range(40, 60)
_EMPTY = 5  # cells
_TRIAL = range(200, 400)


@dataclass(frozen=True, eq=False)
class Design:
    """The covariates of the samples, on which the mixing weights are regressed."""

    samples: list[str]
    matrix: np.ndarray
    """A row for each sample: a one, and then a column for each term, which is centred."""
    terms: list[str]
    units: np.ndarray
    """How many of a term's own units one unit of its column is."""
    tested: int = 0
    """How many terms after the intercept are of interest. The rest are only allowed for."""
    obstacle: str = ""
    """Why these samples cannot support a comparison, if they cannot."""


def no_covariates(data: Prepared, obstacle: str = "") -> Design:
    """The design in which all samples are alike."""
    first = data.rows[[members[0] for members in data.members]]
    names = data.cells.obs["sample"].iloc[first] if "sample" in data.cells.obs else ["all"]
    ones = np.ones((len(first), 1))
    return Design([str(name) for name in names], ones, ["intercept"], np.ones(1), 0, obstacle)


@dataclass(frozen=True, eq=False)
class Posterior:
    draws: Draws
    waic: np.ndarray
    """Each cell's part of the criterion, on the scale of a deviance: lower is better."""


@dataclass(frozen=True, eq=False)
class SpruceModel:
    """The data and the parts of the model."""

    observed: Observations
    parts: ModelParts
    spatial_weights: bool
    design: Design

    def fit(self, count: int, kept: range, rng: np.random.Generator, label: str) -> Posterior:
        """Sample, from the start that does best in a short run."""
        starts = self.observed.starts(count, rng)
        if len(starts) > 1:
            pilots = [self._run(start, count, _PILOT, rng, "Trying starts") for start in starts]
            best = min(pilots, key=lambda pilot: pilot.waic.sum())
            starts = [best.draws.support.argmax(axis=1)]
        return self._run(starts[0], count, kept, rng, label)

    def choose(self, rng: np.random.Generator) -> tuple[int, dict[int, float]]:
        """The number of domains by WAIC, and its value for those tried.

        Numbers are tried upwards until two in a row gain nothing. A gain counts if it is over four
        standard errors, since two chains of one model differ by about one, and no domain emptied.
        """
        tried, best = {}, 1
        for count in range(1, MOST_CHOSEN + 1):
            fit = self.fit(count, _TRIAL, rng, f"Trying {count} domains")
            tried[count] = fit.waic
            gain, sizes = tried[best] - fit.waic, fit.draws.support.sum(axis=0)
            if gain.sum() > 4 * gain.std() * np.sqrt(len(gain)) and sizes.min() > _EMPTY:
                best = count
            if count >= min(best + 2, len(gain) // 20):
                break
        return best, {count: float(tables.sum()) for count, tables in tried.items()}

    def _run(
        self, start: np.ndarray, count: int, kept: range, rng: np.random.Generator, label: str
    ) -> Posterior:
        state = ComponentSampler(self.observed, self.parts, start, count, rng)
        weights = WeightSampler(
            self.observed, self.design.matrix, self.spatial_weights, start, count, rng
        )
        draws = Draws(self.observed.data.samples, count, len(kept))
        density = np.full(len(start), -np.inf)
        total, squares = np.zeros(len(start)), np.zeros(len(start))
        for iteration in track(range(kept.stop), label):
            logliks = state.step(weights.logs) - np.log(self.observed.scale).sum()
            weights.step(state.labels)
            if iteration in kept:
                density = np.logaddexp(density, logliks)
                total, squares = total + logliks, squares + logliks**2
                own = {"mean": state.means, "skew": state.skews, "covariance": state.covariances}
                own |= {"coefficient": weights.coefficients, "weight_variance": weights.within}
                shared = {"log_likelihood": logliks.sum(), "degrees_of_freedom": state.freedom}
                draws.keep(state.labels, own, {**shared, "spatial_covariance": state.spatial})
        penalty = (squares - total**2 / len(kept)) / (len(kept) - 1)
        return Posterior(draws, -2 * (density - np.log(len(kept)) - penalty))

    def estimates(self, draws: Draws, order: np.ndarray) -> pd.DataFrame:
        """A row for each parameter, in the features' units, with domains in this order."""
        observed, parts, design = self.observed, self.parts, self.design
        upper = np.triu_indices(len(observed.names))
        pairs = [(observed.names[i], observed.names[j]) for i, j in zip(*upper, strict=True)]
        singles, squared = (
            [(name, "") for name in observed.names],
            np.outer(observed.scale, observed.scale),
        )
        tables: list[pd.DataFrame] = []

        def add(name: str, domain: str, values: np.ndarray, keys: list[tuple[str, str]]) -> None:
            named = pd.DataFrame(keys, columns=["feature", "other_feature"])
            table = pd.concat([named, summarise_draws(values.reshape(len(values), -1))], axis=1)
            tables.append(pd.DataFrame({"parameter": name, "domain": domain, **table}))

        numbered = [(str(i + 1), k) for i, k in enumerate(order)]
        means, skews = (
            draws["mean"] * observed.scale + observed.centre,
            draws["skew"] * observed.scale,
        )
        for name, k in numbered:
            add("mean", name, means[:, k], singles)
        for name, k in numbered * parts.skewed:
            add("skew", name, skews[:, k], singles)
        covariances, coefficients = draws["covariance"] * squared, draws["coefficient"]
        for name, k in [("", 0)] if parts.shared else numbered:
            add("covariance", name, covariances[:, k, *upper], pairs)
        if parts.effects:
            add("spatial_covariance", "", (draws["spatial_covariance"] * squared)[:, *upper], pairs)
        if parts.heavy:
            add("degrees_of_freedom", "", draws["degrees_of_freedom"], [("", "")])
        for name, k in numbered[1:]:
            against_first = coefficients[:, k] - coefficients[:, order[0]]
            add("coefficient", name, against_first / design.units, [(x, "") for x in design.terms])
        for name, k in numbered * (self.spatial_weights and len(order) > 1):
            add("weight_variance", name, draws["weight_variance"][:, k], [("", "")])
        return pd.concat(tables, ignore_index=True)
