"""The spots that alignment works with: peaks of a band-passed projection, their widths and depths.

Tables of spots have rows of y, x, z and strength in units of noise.
"""

from __future__ import annotations

from collections.abc import Sequence

import cv2
import numpy as np

from napari_stx.model.jit import kernel

Planes = Sequence[np.ndarray] | np.ndarray
"""The (y, x) planes of a stack."""
CLEAR = 7
"""The strength of a spot that is surely not noise."""

_FAINTEST = 4.5
_NOISE_ROWS, _NOISE_PIXELS = 24, 20_000  # at least, where there are so many
_FEW = 600


def find_peaks(flat: np.ndarray, sigma: float) -> np.ndarray:
    """Round local maxima of the band-passed (y, x) image that are wider than one pixel.

    The band is a Gaussian blur, less the mean of that over a square as wide as its kernel.
    """
    border = int(2 * sigma) + 1
    if min(flat.shape) <= 2 * border + 2:
        return np.zeros((0, 4))
    blur = max(0.85 * sigma, 0.9)
    radius = int(2.5 * blur + 0.5)
    gaussian = cv2.getGaussianKernel(2 * radius + 1, blur, cv2.CV_32F).ravel()
    box = np.full_like(gaussian, 1 / len(gaussian))
    noise = _noise(flat, gaussian, box, blur)
    pixels = np.ascontiguousarray(flat, np.uint16 if flat.dtype.kind == "u" else np.float32).view()
    pixels.flags.writeable = False  # as a mapped file is, so that one compiled form serves
    rows, columns = (np.pad(np.arange(side), 2 * radius, "reflect") for side in flat.shape)
    lines = np.zeros((5, max(len(gaussian), 4) * len(columns)), np.float32)
    spots = np.empty(((flat.shape[0] + 1) * (flat.shape[1] + 1) // 4, 4))
    words = np.zeros(len(columns) // 8 + 1, np.uint64)
    room = lines, words.view(np.uint8), words, np.empty(len(columns), np.intp)
    count = _scan(
        pixels, rows, columns, gaussian[radius:], box[radius:], noise, border, *room, spots
    )
    return spots[:count].copy()


@kernel(fastmath=True, error_model="numpy")
def _convolve(out: np.ndarray, ring: np.ndarray, at: int, step: int, weights: np.ndarray) -> None:
    """Fill `out` from `at` onward in a ring buffer, under a symmetric kernel given from its centre.

    A `step` of 1 filters along a row, and one of a row's length filters across rows.
    """
    size, third = len(ring), min(3, len(weights) - 1)
    centre, w0, w1, w2 = ring[at:], weights[0], weights[1], weights[2]
    w3 = weights[third] * np.float32(third == 3)
    a1, b1 = ring[(at - step) % size :], ring[(at + step) % size :]
    a2, b2 = ring[(at - 2 * step) % size :], ring[(at + 2 * step) % size :]
    a3, b3 = ring[(at - third * step) % size :], ring[(at + third * step) % size :]
    for x in range(len(out)):  # seven taps at once, which is twice as fast as two at a time
        out[x] = w0 * centre[x] + w1 * (a1[x] + b1[x]) + w2 * (a2[x] + b2[x]) + w3 * (a3[x] + b3[x])
    for k in range(4, len(weights)):
        a1, b1, w1 = ring[(at - k * step) % size :], ring[(at + k * step) % size :], weights[k]
        for x in range(len(out)):
            out[x] += w1 * (a1[x] + b1[x])


@kernel(fastmath=True, error_model="numpy")
def _scan(
    pixels: np.ndarray,
    rows: np.ndarray,
    columns: np.ndarray,
    gaussian: np.ndarray,
    box: np.ndarray,
    noise: float,
    border: int,
    lines: np.ndarray,
    is_peak: np.ndarray,
    words: np.ndarray,
    places: np.ndarray,
    spots: np.ndarray,
) -> int:
    """Filter row by row, in a few `lines` that stay in the cache. Fill `spots`, and count them.

    `rows` and `columns` index the image with a margin of twice the kernels' radius. `is_peak`,
    the same bytes as 64-bit `words`, and `places` are room for one row's maxima.
    """
    (height, width), radius, wide = pixels.shape, len(box) - 1, len(columns)
    kept, margin, one, count = 2 * radius + 1, 2 * radius, np.intp(1), 0
    raw, smooth, line = lines[0, : kept * wide], lines[1, : kept * wide], lines[2, :wide]
    band, background, lowest = lines[3], lines[4], np.float32(_FAINTEST * noise)
    for t in range(len(rows)):
        source, target = pixels[rows[t]], raw[t % kept * wide :]
        inner = target[margin:]
        for x in range(width):
            inner[x] = source[x]
        for x in range(margin):
            target[x], inner[width + x] = source[columns[x]], source[columns[margin + width + x]]
        blurred = smooth[t % kept * wide :]
        _convolve(line, raw, (t - radius) % kept * wide, wide, gaussian)
        _convolve(blurred[: wide - margin], line, radius, one, gaussian)
        _convolve(line, smooth, (t - radius) % kept * wide, wide, box)
        down, mean = band[t % 3 * wide :], background[t % 2 * wide :]
        _convolve(mean[:width], line, radius, one, box)
        blurred = smooth[(t - radius) % kept * wide + radius :]
        for x in range(width):
            down[x] = blurred[x] - mean[x]
        y = t - 2 * margin - 1
        if y < border or y >= height - border:
            continue
        up, row = band[(t + 1) % 3 * wide :], band[(t + 2) % 3 * wide :]
        above, level, below = up[border - 1 :], row[border - 1 :], down[border - 1 :]
        for x in range(width - 2 * border):
            earlier = max(max(max(above[x], above[x + 1]), max(above[x + 2], level[x])), lowest)
            later = max(max(below[x], below[x + 1]), max(below[x + 2], level[x + 2]))
            is_peak[x] = (level[x + 1] > earlier) & (level[x + 1] >= later)
        found = 0
        for word in range(len(words)):  # eight pixels, which mostly hold no peak
            if words[word]:
                for x in range(8 * word, 8 * word + 8):
                    places[found] = x + border
                    found += is_peak[x]
        for k in range(found):
            x = places[k]
            top = row[x]
            yy, xx = 2.0 * top - up[x] - down[x], 2.0 * top - row[x - 1] - row[x + 1]
            yx = (down[x - 1] + up[x + 1] - down[x + 1] - up[x - 1]) / 4.0
            determinant, floor = yy * xx - yx * yx, background[(t + 1) % 2 * wide + x]
            around = 0.0 + pixels[y - 1, x] + pixels[y + 1, x] + pixels[y, x - 1] + pixels[y, x + 1]
            is_round = determinant > 0.15 * (yy + xx) * (yy + xx)
            if is_round and around - 4 * floor > 0.6 * (pixels[y, x] - floor):
                dy, dx = (down[x] - up[x]) / 2.0, (row[x + 1] - row[x - 1]) / 2.0
                spots[count, 0] = y + min(max((xx * dy - yx * dx) / determinant, -1.0), 1.0)
                spots[count, 1] = x + min(max((yy * dx - yx * dy) / determinant, -1.0), 1.0)
                spots[count, 2], spots[count, 3] = 0.0, top / noise
                count += 1
    return count


def _noise(flat: np.ndarray, gaussian: np.ndarray, box: np.ndarray, blur: float) -> float:
    """The standard deviation of the band, from some rows all over the image."""
    narrow, wide = np.pad(gaussian, len(box) // 2), np.convolve(gaussian, box)
    count = min(max(_NOISE_ROWS, _NOISE_PIXELS // flat.shape[1]), len(flat) // 2)
    middles = (2 * np.arange(count) + 1) * len(flat) // (2 * count)
    rows = np.pad(np.arange(len(flat)), len(wide) // 2, "reflect")
    strips = flat[rows[middles[:, None] + np.arange(len(wide))]].astype(np.float32)
    smooth, mean = (cv2.filter2D(one @ strips, -1, one[None]) for one in (narrow, wide))
    sample = np.sort(np.abs(smooth - mean)[:, ::2], axis=None)
    steps = np.diff(strips[:, :: len(wide) - 1])
    white = np.abs(steps).mean() * 0.2 / blur  # what pixel noise alone leaves in the band
    # Crowded spots inflate the first estimate, and noise-free images have neither.
    noise = min(1.48 * sample[len(sample) // 2], 1.5 * white)
    return float(max(noise, 0.5 * white, 2e-3 * sample[-1], 1e-6 * abs(flat[0, 0]), 1e-30))


def brightest(spots: np.ndarray, most: int) -> np.ndarray:
    """The brightest of each part of the field in turn, so that dim corners keep their share.

    They do so in any first part of the result too, unless there are only a few.
    """
    spots = spots.take(np.argsort(-spots[:, 3], kind="stable"), axis=0)
    if len(spots) <= min(most, _FEW):
        return spots
    side = max(np.ptp(spots[:, 0]), np.ptp(spots[:, 1])) / 6 + 1
    y, x = (spots[:, :2] / side).astype(np.int16).T
    block = 100 * y + x
    order = np.argsort(block, kind="stable")
    counts = np.bincount(block)
    rank = np.arange(len(spots)) - np.repeat(counts.cumsum() - counts, counts)
    return spots.take(order[np.argsort(rank * len(order) + order)[:most]], axis=0)


def _around(flat: np.ndarray, spots: np.ndarray, reach: int) -> np.ndarray:
    """The (spots, rows, columns) pixels around each, those of the edge standing for any beyond."""
    y, x = np.rint(spots[:, :2]).astype(int).T[..., None] + np.arange(-reach, reach + 1)
    return flat[y.clip(0, flat.shape[0] - 1)[:, :, None], x.clip(0, flat.shape[1] - 1)[:, None]]


def scales(flat: np.ndarray, spots: np.ndarray) -> np.ndarray:
    """The sigma at which a difference of Gaussians answers most to each spot, from 0.9 to 5.7."""
    sigmas, reach = 0.8 * 1.3 ** np.arange(9), 22
    kernels = np.exp(-0.5 * (np.arange(-reach, reach + 1)[:, None] / sigmas) ** 2)
    kernels /= kernels.sum(0)
    blurred = (_around(flat, spots, reach) @ kernels * kernels).sum(1)
    return sigmas[(blurred[:, :-1] - blurred[:, 1:]).argmax(1)] * 1.3**0.5


def clear_widths(flat: np.ndarray, spots: np.ndarray, sigma: float) -> np.ndarray:
    """The sigmas of the clear spots. If they are few, blurred ones are looked for as well."""
    clear = spots[spots[:, 3] > CLEAR]
    if len(clear) < 200 and min(flat.shape) > 16:
        binned = cv2.resize(flat, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)
        wide = find_peaks(binned, sigma)
        if np.count_nonzero(kept := wide[:, 3] > CLEAR) > 1.5 * len(clear):
            return 2 * _widths(binned, wide[kept], sigma)
    return _widths(flat, clear, sigma)


def _widths(flat: np.ndarray, spots: np.ndarray, sigma: float) -> np.ndarray:
    """The sigmas of some spots, from how Laplacians of Gaussian of two scales answer to them."""
    scale, reach = max(0.7 * sigma, 0.8), int(5 * sigma) + 2
    dy, dx = np.mgrid[-reach : reach + 1, -reach : reach + 1].reshape(2, -1)
    patches = _around(flat, spots[:: len(spots) // 100 + 1], reach).reshape(-1, len(dy))
    squares = (dy**2 + dx**2)[:, None] / (2 * np.square([scale, 2 * scale]))
    kernels = (1 - squares) * np.exp(-squares) / [1, 16]
    narrow, wide = np.maximum(patches @ (kernels - kernels.mean(0)), 1e-30).T
    # For a Gaussian spot this is (sigma^2 + scale^2) / (sigma^2 + 4 scale^2).
    ratio = np.sqrt(wide / narrow).clip(0.26, 0.95)
    return scale * np.sqrt((4 * ratio - 1) / (1 - ratio))


def depths(planes: Planes, spots: np.ndarray, sigma: float) -> np.ndarray:
    """The peak of a Lorentzian through the three brightest planes of each spot.

    Between coarse planes a spot's centre goes dark, and its depth would cling to the nearest
    plane. Its light is therefore summed over a wide aperture.
    """
    if len(planes) < 3:
        return np.zeros(len(spots))
    steps = np.rint(np.arange(-3, 4) * max(1.2 * sigma, 1)).astype(int)
    aperture = np.exp(-0.5 * np.add.outer(steps**2, steps**2) / (2.5 * sigma) ** 2).astype("f4")
    (rows, columns), (y, x) = planes[0].shape, np.rint(spots[:, :2]).astype(int).T[..., None]
    y, x = (y + steps).clip(0, rows - 1), (x + steps).clip(0, columns - 1)
    at = (y[:, :, None] * columns + x[:, None]).reshape(-1, aperture.size)
    light = [plane.take(at) @ aperture.ravel() for plane in planes]
    profile = np.nan_to_num(light, posinf=0, neginf=0)
    best = profile.argmax(0)
    inside = np.flatnonzero((best > 0) & (best < len(planes) - 1))
    profile = profile[:, inside] - profile[:, inside].min(0)
    profile = -1 / (profile / profile.max(0) + 0.03)
    below, top, above = (profile[best[inside] + k, np.arange(len(inside))] for k in (-1, 0, 1))
    found = best.astype(float)
    found[inside] += (above - below) / (2 * (2 * top - above - below) + 1e-12)
    return found
