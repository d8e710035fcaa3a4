"""Whether domains take more of the tissue in some samples, with samples as the replicates."""

from __future__ import annotations

import numpy as np
import pandas as pd
from scipy.special import softmax

from napari_stx.methods.analyse.domains.results import domain_names, domain_roles
from napari_stx.methods.analyse.domains.spruce.model import Design
from napari_stx.model.results import PairMatrix, Table
from napari_stx.model.work import not_measured

_DRAWS = 40_000
_PRIOR_FREEDOMS = np.geomspace(0.5, 4, 8)
_MOST_NAMED = 6
_ROLES = domain_roles(
    "domain",
    value="log_odds_ratio",
    interval=("low", "high"),
    significant="changed",
    facet="effect",
)


def sample_shares(cells: np.ndarray, design: Design) -> PairMatrix:
    """Each domain's share of each sample, from draws of counts (draws x domains x samples)."""
    shares = (cells / cells.sum(axis=1, keepdims=True)).mT.reshape(len(cells), -1)
    names = domain_names(cells.shape[1])
    pairs = pd.MultiIndex.from_product([design.samples, names], names=["first", "second"])
    low, high = np.quantile(shares, [0.025, 0.975], axis=0)
    table = pairs.to_frame(index=False).assign(statistic=shares.mean(axis=0), low=low, high=high)
    roles = domain_roles("second", value="statistic", interval=("low", "high"))
    return PairMatrix(table, label="Share of the sample's cells", roles=roles, shares=True)


def differential_abundance(cells: np.ndarray, design: Design, rng: np.random.Generator) -> Table:
    """Regress each domain's log odds in a sample on the design, for each draw of the labels.

    The coefficients have flat priors. The domains' variances between samples share a prior, whose
    scale and strength are drawn too, so domains borrow from each other as far as they agree.
    """
    # On a common total, an absent domain has the same odds in a large section as in a small one.
    totals, x = cells.sum(axis=1, keepdims=True), design.matrix
    common = np.median(totals)
    cells, count = cells * (common / totals), cells.shape[1]
    odds = np.log((cells + 0.5) / (common - cells + 0.5))
    # A share is no steadier than its count allows, even if the samples happen to agree.
    floor = np.mean(1 / (cells + 0.5) + 1 / (common - cells + 0.5), axis=(0, 2))
    solver = np.linalg.pinv(x)
    annihilator = np.eye(len(x)) - x @ solver
    squares, free = np.square(odds @ annihilator), annihilator.diagonal().clip(1e-9)
    which, draws = rng.integers(len(cells), size=_DRAWS), []
    for weights, unit in zip(solver[1:], design.units[1 : 1 + design.tested], strict=False):
        # Groups may differ in spread, so the sandwich variance (HC2) is used where it is larger,
        # with Bell and McCaffrey's degrees of freedom.
        share = weights**2 / (weights @ weights) / free
        pooled = squares.sum(axis=2) / free.sum()
        variance = np.maximum(np.maximum(pooled, squares @ share), floor)
        freedom = 1 / (share @ annihilator**2 @ share)
        variances = _variances(variance.mean(axis=0), freedom * variance[which], freedom, rng)
        drawn = rng.normal((odds @ weights)[which], np.sqrt(variances * (weights @ weights)))
        draws.append(drawn / unit)
    # Two domains mirror each other, and so are one comparison.
    effects, comparisons = np.hstack(draws), (count if count > 2 else 1) * design.tested
    low, high = np.quantile(effects, [0.025 / comparisons, 1 - 0.025 / comparisons], axis=0)
    early = which < len(cells) // 2
    drift = abs(np.median(effects[early], axis=0) - np.median(effects[~early], axis=0))
    if (drifting := drift > (high - low) / 4).any():
        effects[:, drifting] = low[drifting] = high[drifting] = np.nan
        not_measured(
            "convergence",
            f"{drifting.sum()} of {len(drift)} changes in abundance had not settled, and have no "
            "estimate: raise --iterations.",
        )
    names, terms = domain_names(count), design.terms[1 : 1 + design.tested]
    keys = pd.MultiIndex.from_product([terms, names], names=["effect", "domain"])
    table = keys.to_frame(index=False)[["domain", "effect"]].assign(
        log_odds_ratio=np.median(effects, axis=0),
        low=low,
        high=high,
        changed=(low > 0) | (high < 0),
        chance_of_increase=np.where(drifting, np.nan, (effects > 0).mean(axis=0)),
    )
    label = f"Change in abundance over {len(x)} samples, with joint 95% intervals"
    return Table(table, label=label, summary=_summary(table, len(x)), roles=_ROLES)


def _summary(table: pd.DataFrame, samples: int) -> str:
    changed = table[table["changed"]]
    count = f"{len(changed) or 'no'} clear change{'s' * (len(changed) != 1)}"
    text = f"{count} in abundance among {samples} samples"
    named = [
        f"{', '.join(rows['domain'] + np.where(rows['low'] > 0, ' up', ' down'))} with {effect}"
        for effect, rows in changed.groupby("effect", sort=False)
    ]
    return f"{text} ({'; '.join(named)})" if 0 < len(changed) <= _MOST_NAMED else text


def _variances(
    usual: np.ndarray, squares: np.ndarray, freedom: float, rng: np.random.Generator
) -> np.ndarray:
    """Posterior draws of each domain's variance, under a scaled inverse chi-squared prior."""
    from scipy.stats import f

    if len(usual) < 3:
        return squares / rng.chisquare(freedom, squares.shape)
    scales = np.geomspace(usual.min() / 30, usual.max() * 30, 200)
    prior, scale = (grid.ravel() for grid in np.meshgrid(_PRIOR_FREEDOMS, scales))
    fit = f.logpdf(usual[:, None], freedom, prior, scale=scale).sum(axis=0)
    at = rng.choice(len(fit), (len(squares), 1), p=softmax(fit))
    return (prior[at] * scale[at] + squares) / rng.chisquare(prior[at] + freedom, squares.shape)
