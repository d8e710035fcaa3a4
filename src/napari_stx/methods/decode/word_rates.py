"""How many wrong calls a few codewords draw, as predicted from the blanks.

Words differ: one that is a letter away from an abundant gene, or that looks like autofluorescence,
draws many times the mean. So the counts are negative binomial, with a shape that is itself unknown.
"""

from __future__ import annotations

import math

import numpy as np

_SHAPES = np.geomspace(0.1, 300, 80)  # 1 / shape is the squared variation between words' rates
_DRAWS = 20_000
# Real tails are heavier than a gamma's. These hold about 95% of draws if rates are lognormal.
_LIMITS = 0.01, 0.99
_log_gamma = np.vectorize(math.lgamma, otypes=[float])  # scipy's would cost more to import


def predicted_mean(
    blanks: np.ndarray, words: int, other_blanks: np.ndarray | None = None
) -> tuple[float, float]:
    """A 95% posterior predictive interval for the mean wrong calls of so many `words`.

    `blanks` are the calls of each blank. `other_blanks` only help to tell how much words differ.
    """
    evidence = _log_evidence(blanks) + (0 if other_blanks is None else _log_evidence(other_blanks))
    posterior, rng = np.exp(evidence - evidence.max()), np.random.default_rng(0)
    shape = rng.choice(_SHAPES, _DRAWS, p=posterior / posterior.sum())
    # Given the shape, the mean has a beta prime posterior, which is a ratio of two gammas.
    scale = rng.gamma(np.sum(blanks) + 0.5, size=_DRAWS) / (rng.gamma(len(blanks) * shape) + 1e-6)
    low, high = np.quantile(rng.poisson(scale * rng.gamma(words * shape)), _LIMITS)
    # Counts are whole: no call among the blanks still leaves room for one among these words.
    return float(low) / words, max(float(high), 1.0) / words


def _log_evidence(counts: np.ndarray) -> np.ndarray:
    """Of each shape, with the mean integrated out."""
    if not len(counts):
        return np.zeros(len(_SHAPES))
    values, repeats = np.unique(counts, return_counts=True)
    each = repeats @ (_log_gamma(values[:, None] + _SHAPES) - _log_gamma(_SHAPES))
    a, b = len(counts) * _SHAPES, np.sum(counts) + 0.5
    return each + _log_gamma(a) + _log_gamma(b) - _log_gamma(a + b) + 0.5 * np.log(_SHAPES)
