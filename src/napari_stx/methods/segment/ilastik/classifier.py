"""The pixel classifier and its file, which holds the painted pixels and not the forest."""

from __future__ import annotations

import functools
import hashlib
import io
import zipfile
import zlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from napari_stx.methods.segment.ilastik.features import PER_STAIN
from napari_stx.model.atomic import replacing
from napari_stx.model.errors import InputError
from napari_stx.model.work import check_cancelled

BACKGROUND, INSIDE, BORDER = 1, 2, 3
MOST_PER_CLASS = 4000
_KIND = "napari-stx pixels 1"
_STAINS = (["nuclear_stain"], ["cell_stain"], ["nuclear_stain", "cell_stain"])
_LARGEST_FILE = 20 * 2**20
_SURE = 0.8


@dataclass(frozen=True)
class Classifier:
    """A random forest, as the bytes of an .npz from which it is fitted."""

    content: bytes = field(repr=False)

    def __dask_tokenize__(self) -> str:
        return hashlib.sha256(self.content).hexdigest()

    @property
    def stains(self) -> list[str]:
        """The names of the stains that it was taught on."""
        return _arrays(self.content)["stains"].tolist()

    @property
    def taught_at(self) -> tuple[float, float]:
        """The size of the painted slide's pixels, and that of a working pixel."""
        return tuple(_arrays(self.content)["sizes_um"].tolist())

    def __call__(self, features: np.ndarray) -> np.ndarray:
        """The (y, x, 3) probabilities of the classes, from (features, y, x).

        Every second row and column is classified, and the others only where those leave doubt.
        """
        sparse = features[:, ::2, ::2]
        coarse = self._vote(sparse.reshape(len(sparse), -1).T).reshape(*sparse.shape[1:], 3)
        probability = cv2.blur(coarse.repeat(2, 0).repeat(2, 1), (3, 3))
        doubt = probability.max(2) < _SURE
        probability[::2, ::2], doubt[::2, ::2] = coarse, False
        if doubt.any():
            probability[doubt] = self._vote(features[:, doubt].T)
        return probability

    def _vote(self, rows: np.ndarray) -> np.ndarray:
        check_cancelled()
        forest, votes = _forest(self.content), np.zeros((len(rows), 3), np.float32)
        votes[:, forest.classes_ - 1] = forest.predict_proba(np.ascontiguousarray(rows))
        return votes


def write_classifier(path: Path, **arrays: Any) -> None:
    """Save the ``features``, ``classes``, ``stains``, ``sizes_um`` and ``seed``."""
    with replacing(path) as partial, partial.open("wb") as file:
        np.savez_compressed(file, kind=_KIND, **arrays)


def read_classifier(path: Path) -> Classifier:
    """A classifier from a user's file, which may hold nothing but plain arrays."""
    if not path.is_file():
        raise InputError(f"The model {path} was not found: give the path of its .npz file.")
    try:
        if path.stat().st_size <= _LARGEST_FILE and _is_sound(**_arrays(data := path.read_bytes())):
            return Classifier(data)
    except (ValueError, TypeError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error):
        pass
    raise InputError(
        f"{path.name} is not a pixel classifier that napari-stx wrote: make one with teach_pixels."
    )


def _is_sound(
    *,
    kind: np.ndarray,
    features: np.ndarray,
    classes: np.ndarray,
    stains: np.ndarray,
    sizes_um: np.ndarray,
    seed: np.ndarray,
) -> bool:
    return bool(
        kind.tolist() == _KIND
        and stains.tolist() in _STAINS
        and (classes.dtype, classes.ndim) == (np.uint8, 1)
        and len(classes) <= 3 * MOST_PER_CLASS
        and {INSIDE} < set(classes.tolist()) <= {BACKGROUND, INSIDE, BORDER}
        and (features.dtype, features.shape) == ("f4", (len(classes), PER_STAIN * len(stains)))
        and np.isfinite(features).all()
        and (sizes_um.dtype, sizes_um.shape) == (float, (2,))
        and 0 < sizes_um[0] <= sizes_um[1] < 100 * sizes_um[0]
        and (seed.dtype.kind, seed.ndim) == ("i", 0)
        and 0 <= seed < 2**31
    )


@functools.lru_cache(2)
def _arrays(content: bytes) -> dict[str, np.ndarray]:
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        if sum(entry.file_size for entry in archive.infolist()) > _LARGEST_FILE:
            raise ValueError("too large")
    with np.load(io.BytesIO(content), allow_pickle=False) as arrays:
        return {name: np.asarray(arrays[name]) for name in arrays}


@functools.lru_cache(2)
def _forest(content: bytes) -> Any:
    from sklearn.ensemble import RandomForestClassifier

    arrays = _arrays(content)
    forest = RandomForestClassifier(
        32, min_samples_leaf=3, class_weight="balanced", random_state=int(arrays["seed"])
    )
    return forest.fit(arrays["features"], arrays["classes"])
