"""Why a molecule's images differ in height: its gene's probes, and each round's focus."""

from __future__ import annotations

import numpy as np

from napari_stx.model.tasks import Arrays

_DROPPED = 0.15  # of the amplitude
_LEAST_VARIATION = 0.2
_CONVERGED = 0.1  # of the log likelihood


def _log_heights(heights: np.ndarray, amplitude: np.ndarray, lit: np.ndarray) -> np.ndarray:
    """(call, image) logarithms about each call's mean, and NaN where it is dark or dropped out."""
    seen = lit & (heights > _DROPPED * amplitude[:, None])
    logs, count = np.log(np.where(seen, heights, 1)), _row_sums(seen)[:, None]
    logs -= _row_sums(logs)[:, None] / np.maximum(count, 1)
    return np.where(seen & (count > 1), logs, np.nan)


def _row_sums(table: np.ndarray) -> np.ndarray:
    """Several times as quick as ``sum(1)`` for short rows."""
    return table @ np.ones(table.shape[1], np.float32)


def _by_word(logs: np.ndarray, word: np.ndarray, words: int) -> tuple[np.ndarray, np.ndarray]:
    """The (word, image) means and counts of what is not NaN."""
    call, image = np.nonzero(np.isfinite(logs))
    bins, shape = word[call] * logs.shape[1] + image, (words, logs.shape[1])
    total = np.bincount(bins, logs[call, image], words * shape[1]).reshape(shape)
    count = np.bincount(bins, minlength=words * shape[1]).reshape(shape)
    return total / np.maximum(count, 1), count


def _centring(seen: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The normal matrix of a term for each image, if each row of `seen` has its own level."""
    return np.diag(weights @ seen) - (seen.T * (weights / np.maximum(_row_sums(seen), 1))) @ seen


def _variances(logs: np.ndarray, word: np.ndarray, words: int) -> tuple[float, float]:
    """Of log heights, among the calls of one word and between words."""
    mean, count = _by_word(logs, word, words)
    weight = max(np.isfinite(logs).sum() / max(np.isfinite(logs).any(1).sum(), 1), 2)
    repeated = np.isfinite(logs) & (count[word] > 1)
    errors = (logs - mean[word])[repeated] / np.sqrt(1 - 1 / count[word][repeated])
    errors = errors if len(errors) >= 40 else logs[np.isfinite(logs)]
    within = (1.48 * np.median(np.abs(errors))) ** 2 if len(errors) else 0.0
    within = max(within * weight / (weight - 1), _LEAST_VARIATION**2)
    excess = (mean**2 * weight / (weight - 1) - within / np.maximum(count, 1))[count >= 3]
    return within, max(excess.sum() / (len(excess) + 10), 1e-4)


def image_gains(codes: np.ndarray, calls: Arrays) -> tuple[np.ndarray, np.ndarray]:
    """The log of the typical molecule's height in each image, and the number of calls seen there.

    A few common genes give most calls, so where genes differ each counts about once.
    """
    word = calls["word"]
    lit = codes.reshape(len(codes), -1)[word]
    logs = _log_heights(calls["reading"], calls["amplitude"], lit)
    within, between = _variances(logs, word, len(codes))
    weights, seen = 1 / (within + between * np.bincount(word)[word]), np.isfinite(logs)
    normal = _centring(seen, weights) + 2 * np.eye(logs.shape[1])
    step = np.linalg.solve(normal, weights @ np.nan_to_num(logs))
    heights = np.where(lit, calls["reading"] / np.exp(step), np.nan)
    shone = heights > _DROPPED * calls["amplitude"][:, None]
    levels = np.log(np.where(shone, heights, 1)).sum(1)[shone.any(1)] / shone.sum(1)[shone.any(1)]
    return step + (np.median(levels) if len(levels) else 0), shone.sum(0)


def fit_strengths(codes: np.ndarray, calls: Arrays) -> tuple[np.ndarray, np.ndarray, float]:
    """Each word's strength in each image, the variance of its log, and the variation about it.

    As in coppafish, a word's strengths are its calls' mean heights, drawn towards equal ones. How
    far follows from how much words differ, against how much the calls of one word do.
    """
    lit, word = codes.reshape(len(codes), -1), calls["word"]
    logs = _log_heights(calls["reading"], calls["amplitude"], lit[word])
    mean, count = _by_word(logs, word, len(codes))
    within, between = _variances(logs, word, len(codes))
    trust = count * between / (count * between + within)
    doubt = (between * (1 - trust) * lit).sum(1) / np.maximum(lit.sum(1), 1)
    return np.exp(trust * mean), doubt, float(within**0.5)


def lend_to_blanks(
    strength: np.ndarray, doubt: np.ndarray, codes: np.ndarray, genes: np.ndarray
) -> None:
    """Give each blank, in place and on top of its own, the strengths of a gene of its weight.

    Blanks have no molecules to learn from. With equal strengths they would fit debris less easily
    than genes with a weak round do, and so would show too few errors.
    """
    lit, rng = codes.reshape(len(codes), -1), np.random.default_rng(0)
    weight = lit.sum(1)
    for blank in np.flatnonzero(~genes):
        if len(alike := np.flatnonzero(genes & (weight == weight[blank]))):
            gene = rng.choice(alike)
            strength[blank, lit[blank]] *= strength[gene, lit[gene]]
            doubt[blank] = min(doubt[blank], doubt[gene])


def fit_focus(
    heights: np.ndarray, amplitude: np.ndarray, lit: np.ndarray, word: np.ndarray
) -> tuple[np.ndarray, float]:
    """Each image's loading on the molecules' depth, and the variance of log heights it explains.

    A molecule beside the plane is bright in the rounds that were focused towards it. For a
    Gaussian focus, the log height is its depth times the image's offset: a model of one factor.
    The loadings are 0 unless the calls show them clearly.
    """
    images, none = lit.shape[1], (np.zeros(lit.shape[1]), 0.0)
    if len(word) < 3 * images:
        return none
    logs = _log_heights(heights, amplitude, lit)
    mean, count = _by_word(logs, word, word.max() + 1)
    logs = (logs - mean[word]) * ((1 - 1 / np.where(count > 1, count, np.nan)) ** -0.5)[word]
    seen = np.isfinite(logs)
    rows = np.flatnonzero(_row_sums(seen) > 2)
    if len(rows) < 3 * images:
        return none
    logs, seen = np.where(seen, logs, 0)[rows], seen[rows].astype(float)
    n = _row_sums(seen)
    logs -= seen * (_row_sums(logs) / n)[:, None]
    freedom, squares = (n - 1).sum(), (logs**2).sum()
    total = noise = squares / freedom + 1e-9

    first = np.linalg.eigh(logs.T @ logs - total * _centring(seen, np.ones(len(n))))[1][:, -1]
    loading = first * np.sqrt(0.5 * total * len(first))
    gain, needed = -np.inf, 2 * images
    for steps_left in range(15, 0, -1):
        reach, along = seen @ loading**2 - (seen @ loading) ** 2 / n, logs @ loading
        depth, doubt = along / (reach + noise), noise / (reach + noise)
        before, gain = gain, 0.5 * (freedom * (np.log(total / noise) + 1) + np.log(doubt).sum())
        gain -= 0.5 * (squares - along @ depth) / noise
        # Each step gains less than the last.
        if gain + steps_left * (gain - before) < needed or gain - before < _CONVERGED:
            break
        normal = _centring(seen, depth**2 + doubt) + 5 * np.eye(len(loading))
        loading = np.linalg.solve(normal, logs.T @ depth)
        noise = (squares - logs @ loading @ depth) / freedom + 1e-9
    return (loading, total - noise) if gain > needed else none
