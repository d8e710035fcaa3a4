"""What autofluorescence looks like here, and the codewords that look like it."""

from __future__ import annotations

import numpy as np

_TOLERATED = 0.2  # such spots of another colour, for each call
_MOST_COLOURS = 3
_FEWEST_SPOTS = 10
_MOST_STEPS = 50
_DARK = 0.2  # of the brightest image


def glow_colours(readings: np.ndarray, codes: np.ndarray) -> np.ndarray:
    """The (colour, image) heights of the commonest kinds among the (spot, image) `readings` of
    autofluorescence. They average 1 where they are not 0.
    """
    spots = np.fmax(readings, 0).astype(float)
    spots /= np.linalg.norm(spots, axis=1, keepdims=True) + 1e-9
    count = min(len(spots) // (2 * _FEWEST_SPOTS), _MOST_COLOURS)
    if not count:
        return spots[:0]
    kind = _k_means(spots, spots[:: len(spots) // count][:count])
    common = np.flatnonzero(np.bincount(kind) >= _FEWEST_SPOTS)
    colours = np.array([np.median(spots[kind == one], axis=0) for one in common])
    colours[colours <= _DARK * colours.max(1, keepdims=True)] = 0
    # Heaps of common genes are taken for it too, but keep to no channel.
    dark = (colours.reshape(-1, *codes.shape[1:]) == 0).sum(1).min(1)
    colours = colours[(dark <= 1) & ((colours > 0).sum(1) > codes.sum((1, 2)).max() + 1)]
    colours = np.r_[colours, _single_channels(colours, codes)]
    return colours * (np.count_nonzero(colours, axis=1) / colours.sum(1))[:, None]


def _k_means(points: np.ndarray, centres: np.ndarray) -> np.ndarray:
    """Each point's cluster, by Lloyd's algorithm from these `centres`."""
    kind = np.full(len(points), -1)
    for _ in range(_MOST_STEPS):
        before, kind = kind, ((centres**2).sum(1) - 2 * points @ centres.T).argmin(1)
        if np.array_equal(kind, before):
            break
        members = (kind == np.unique(kind)[:, None]).astype(float)
        centres = members @ points / members.sum(1, keepdims=True)
    return kind


def _single_channels(colours: np.ndarray, codes: np.ndarray) -> np.ndarray:
    """Each channel's part of the `colours`, if it lacks a round and so is no plain steady light.

    Without these, faint texture is read as the word that fills that round with noise.
    """
    rounds, channels = codes.shape[1:]
    parts = np.tile(np.eye(channels), rounds) * colours.sum(0)
    parts[parts <= _DARK * parts.max(1, keepdims=True)] = 0
    lit = parts > 0
    taken = (lit[:, None] == codes.reshape(len(codes), -1)).all(2).any(1)
    return parts[(lit.sum(1) == rounds - 1) & (rounds > 3) & ~taken]


def least_amplitudes(word: np.ndarray, amplitude: np.ndarray, one_colour: np.ndarray) -> np.ndarray:
    """By word, the amplitude below which a call of `one_colour` may well be autofluorescence.

    No blank is like them. Instead they are held against the spots that keep another colour
    throughout: words past the end of `one_colour` are spots of the colours that no codeword keeps.
    They are also held against the other words' brightness, since those colours may be dimmer.
    """
    least = np.full(len(one_colour), -np.inf)
    background = np.sort(amplitude[word >= len(one_colour)])
    usual = np.sort(amplitude[np.isin(word, np.flatnonzero(~one_colour))])
    for one in np.flatnonzero(one_colour) if len(background) else ():
        rows = np.flatnonzero(word == one)
        rows = rows[np.argsort(-amplitude[rows], kind="stable")]
        brighter = len(background) - np.searchsorted(background, amplitude[rows])
        rank = np.arange(1, len(rows) + 1)
        # Half of a gene's molecules are brighter than the typical one, and a fourth at the least.
        share = 1 - np.searchsorted(usual, amplitude[rows]) / max(len(usual), 1)
        most = 4 * (np.count_nonzero(share <= 0.5) + 1) * np.maximum(share, 0.5)
        fine = np.flatnonzero(
            (brighter <= _TOLERATED * rank) & ((rank <= most) | (len(usual) < 50))
        )
        least[one] = amplitude[rows[fine]].min(initial=np.inf)
    return least
