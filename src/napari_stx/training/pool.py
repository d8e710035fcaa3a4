"""Simulated scenes that cost more than a step of training, and so are each used several times."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from typing import Generic, TypeVar

import numpy as np

T = TypeVar("T")


class Pool(Generic[T]):
    """The latest scenes that `make` gave. One is added for each `uses` that are drawn."""

    def __init__(self, make: Callable[[np.random.Generator], T], uses: int, size: int = 200):
        self._make, self._uses, self._drawn = make, uses, 0
        self._scenes: deque[T] = deque(maxlen=size)

    def __call__(self, rng: np.random.Generator) -> T:
        if len(self._scenes) < min(self._drawn + 1, 40) or self._drawn % self._uses == 0:
            self._scenes.append(self._make(rng))
        self._drawn += 1
        return self._scenes[rng.integers(len(self._scenes))]
