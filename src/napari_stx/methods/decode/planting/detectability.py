"""The chance that a molecule gets a call, by its gene and its place.

Plants show how that chance falls with brightness and crowding. Calls show how bright the molecules
are, but lack the dim ones. So brightness is taken as lognormal, with the mean and the spread whose
detected part looks like the calls, and the chance is averaged over it.
"""

from __future__ import annotations

from functools import partial

import numpy as np
import pandas as pd

from napari_stx.methods.decode.logistic import Logistic, arcsinh, columns_of, expit
from napari_stx.model.warp import interpolate
from napari_stx.model.work import record

from .errors import fit_logistic

COLUMNS = ("tile", "y", "x", "word", "height", "score", "margin", "crowding", "kin")
"""What is needed of the calls, beside ``quality``. ``height`` is before the flat field."""

_GENE_SD = 0.4  # of the log odds of being found, between genes whose calls look alike
_MODEL_ERROR = 0.2  # of the log odds: for what the model leaves out; set on simulated sections
_LEAST = 0.1  # no call stands for more than ten molecules
_CALLS_PER_PATCH = 40
_LEVELS = np.linspace(-5, 4, 181)  # log brightness
_KNOTS = -1.4, -0.7, 0.0


def detectability(calls: pd.DataFrame, plants: pd.DataFrame, names: pd.Categorical) -> np.ndarray:
    """For each call, the share of its gene's molecules around it that get a call.

    `plants` say whether each was ``found``, and its ``found_height``. `names` are those of the
    words. The number of plants and the doubt that they leave are recorded.
    """
    weight, found = plants["quality"].to_numpy(float), plants["found"].to_numpy(bool)
    brightness = np.log(plants["height"].to_numpy(float)) + plants["dimming"].to_numpy()
    surroundings = partial(_context, usual=_usual_odds(plants))
    features = np.c_[surroundings(plants), _curve(brightness)]
    prior = np.r_[2.0, np.zeros(features.shape[1] - len(_KNOTS) - 2), 1.0, 1.0, 0.5, 0.0]
    weights = fit_logistic(features, found, weight, 1.0, prior)
    context, curve = np.split(weights, [-len(_KNOTS) - 1])

    # A gene's own term is a random effect, so one with few plants follows the others.
    chance, genes = expit(features @ weights), len(names.categories)
    surprise, variance = weight * (found - chance), weight * chance * (1 - chance)
    planted, gene = (names.codes[one["word"].to_numpy()] for one in (plants, calls))
    information = np.bincount(planted, variance, genes) + _GENE_SD**-2
    own = np.bincount(planted, surprise, genes) / information
    by_gene = {"gene": list(names.categories), "planted": np.bincount(planted, minlength=genes)}
    record(
        planted=len(plants),
        planted_by_gene=by_gene | {"log_odds_error": np.round(information**-0.5, 3)},
        detection_log_odds_error=_overall_error(plants["window"], surprise, variance),
    )
    odds = Logistic(surroundings, context).log_odds(calls) + own.astype(np.float32)[gene]
    expected, variance = _expected_brightness(calls, gene)
    # A dim molecule is called when noise adds to it, so its call is the brighter.
    basis = np.c_[_curve(brightness[found]), np.ones(found.sum())]
    gained = np.log(plants["found_height"].to_numpy(float)[found]) - brightness[found]
    bias = np.linalg.solve(basis.T @ basis + np.eye(len(curve) + 1), basis.T @ gained)[:-1]
    levels = _curve(_LEVELS)
    seen = np.minimum.accumulate((_LEVELS + levels @ bias)[::-1])[::-1]
    return np.maximum(_averaged(odds, expected, variance, levels @ curve, seen), _LEAST)


def _odds(calls: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
    """A basis in the calls' brightness, and their (calls, 2) odds against noise and other words."""
    column = columns_of(calls)
    basis = np.r_[np.ones((1, len(calls))), _curve(np.log(column("height"))).T].T
    return basis, arcsinh(np.array([column("score"), column("margin")]) / 2).T


def _usual_odds(calls: pd.DataFrame) -> np.ndarray:
    basis, odds = _odds(calls)
    return np.linalg.solve(basis.T @ basis + 0.1 * np.eye(basis.shape[1]), basis.T @ odds)


def _context(calls: pd.DataFrame, usual: np.ndarray) -> np.ndarray:
    """Odds that are low for a call's brightness tell of noise, weak probes or a close rival."""
    column, (basis, odds) = columns_of(calls), _odds(calls)
    columns = [
        np.ones(len(calls)),
        *(odds - basis @ usual).clip(-1.5, 1.5).T,
        np.log(1 + column("crowding")) - 1.5,
        np.log(1 + column("kin")),
    ]
    return np.array(columns).T


def _curve(brightness: np.ndarray) -> np.ndarray:
    """A basis for lines that bend at the knots, and are 0 for the typical molecule."""
    below = [np.minimum(brightness - knot, 0) for knot in _KNOTS]
    return np.array([*below, np.clip(brightness, 0, 1.5)]).T


def _overall_error(window: pd.Series, surprise: np.ndarray, variance: np.ndarray) -> float:
    """Of the log odds. Plants of one window share its donors, and windows are a sample too."""
    sums = np.bincount(pd.factorize(window)[0], surprise)
    between, within = sums @ sums * len(sums) / max(len(sums) - 1, 1), variance.sum() + 0.25
    return float(np.hypot(np.sqrt(max(between, within)) / within, _MODEL_ERROR))


def _expected_brightness(calls: pd.DataFrame, gene: np.ndarray) -> tuple[np.ndarray, float]:
    """The mean log height of each call's gene and patch of tissue, and the variance about it."""
    y, x, height, weight = (calls[name].to_numpy() for name in ("y", "x", "height", "quality"))
    tiles = calls.groupby("tile", observed=True)[["y", "x"]]
    area = (tiles.max() - tiles.min()).prod(axis=1).sum()
    side = np.sqrt(_CALLS_PER_PATCH * area / len(y)) or np.inf
    down, across = (((v - v.min()) / side).astype(np.int64) for v in (y, x))
    patch = pd.factorize(down * (across.max() + 1) + across)[0]
    brightness = np.log(height)
    rest = brightness - np.average(brightness, weights=weight)
    for group in (gene, patch):
        count, total = np.bincount(group, weight) + 1e-9, np.bincount(group, weight * rest)
        within = np.average(rest**2, weights=weight)
        between = max(((total**2 / count).sum() - within * (count > 0.1).sum()) / count.sum(), 1e-6)
        rest -= (total / (count + within / between)).astype(rest.dtype)[group]
    return brightness - rest, float(np.average(rest**2, weights=weight))


def _averaged(
    odds: np.ndarray, expected: np.ndarray, variance: float, curve: np.ndarray, seen: np.ndarray
) -> np.ndarray:
    """Each call's chance, over the lognormal whose detected part has these moments.

    A molecule's log odds are the call's `odds`, plus the `curve` at its brightness in `_LEVELS`.
    Its call would have the brightness `seen`.
    """
    steps = np.linspace(-6, 8, 57)
    chance = expit(steps[:, None] + curve)  # (odds, brightness)
    typical, fits = expit(np.median(odds) + curve), []
    apart = np.abs(np.arange(len(_LEVELS))[:, None] - np.arange(len(_LEVELS)))
    for spread in np.sqrt(variance + 0.01) * np.linspace(1, 1.4, 21):
        density = np.exp(-0.5 * ((_LEVELS - _LEVELS[0]) / spread) ** 2)[apart]  # (mean, brightness)
        density /= density.sum(1, keepdims=True)
        first, second = ((density @ (typical * seen**k)) / (density @ typical) for k in (1, 2))
        first = np.maximum.accumulate(first)
        shown = np.interp(np.median(expected), first, second - first**2)
        fits.append((abs(shown - variance), first, density))
    _, first, density = min(fits, key=lambda fit: fit[0])
    row = np.interp(odds, steps, np.arange(len(steps)))
    column = np.interp(expected, first, np.arange(len(first)))
    return interpolate((chance @ density.T)[None], row, column)[0].astype(np.float32)
