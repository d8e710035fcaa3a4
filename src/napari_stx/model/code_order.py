"""Which image shows each (round, channel) of a codebook, and the text that says so.

An order is a (round, channel) array: for each place in the codebook, the flat index of its image.
Its text has up to three kinds of part, joined by semicolons, in the images' own names:

- ``rounds=2,1,3``: the rounds, in the codebook's order.
- ``channels=Cy5,Cy3``: the channels, in the codebook's order.
- ``swap=2/Cy3,2/Cy5``: two images that have changed places. It may be repeated.

``#2`` stands for the second round or channel, whatever its name.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from napari_stx.model.errors import InputError


@dataclass(frozen=True)
class OrderText:
    """Reads and writes the orders of images with these rounds and channels."""

    rounds: Sequence[str]
    channels: Sequence[str]

    def read(self, text: str) -> np.ndarray:
        """The order that `text` gives."""
        lists: dict[str, list[int]] = {}
        swaps = []
        for part in text.split(";"):
            key, _, value = (piece.strip() for piece in part.partition("="))
            items = value.split(",")
            if key in ("rounds", "channels") and key not in lists:
                names = getattr(self, key)
                lists[key] = [_index(item, names, key) for item in items]
                if sorted(lists[key]) != list(range(len(names))):
                    raise InputError(
                        f"code_order has '{part}': name each of {', '.join(names)} once."
                    )
            elif key == "swap" and len(pair := set(map(self._image, items))) == len(items) == 2:
                swaps.append(pair)
            else:
                raise InputError(
                    f"code_order cannot have '{part}': give 'rounds=' or 'channels=' once, with "
                    "all their names in the codebook's order, or 'swap=ROUND/CHANNEL,"
                    "ROUND/CHANNEL' for two images. Join several with semicolons."
                )
        order = self._product(
            lists.get("rounds", range(len(self.rounds))),
            lists.get("channels", range(len(self.channels))),
        )
        for pair in swaps:
            order = swapped(order, *pair)
        return order

    def write(self, order: np.ndarray) -> str:
        """The text that `read` turns into `order`."""
        rounds, channels, swaps = self._parts(order)
        parts = [
            f"{key}=" + ",".join(_name(i, getattr(self, key)) for i in listed)
            for key, listed in (("rounds", rounds), ("channels", channels))
            if listed != sorted(listed)
        ]
        for pair in swaps:
            images = (divmod(image, len(channels)) for image in pair)
            names = (f"{_name(r, self.rounds)}/{_name(c, self.channels)}" for r, c in images)
            parts.append("swap=" + ",".join(names))
        return ";".join(parts) or "channels=" + ",".join(_name(i, self.channels) for i in channels)

    def describe(self, order: np.ndarray) -> str:
        """What to do, in words: "swap channels c0 and c3"."""
        rounds, channels, swaps = self._parts(order)
        steps = []
        for key, listed in (("rounds", rounds), ("channels", channels)):
            names = getattr(self, key)
            moved = [names[i] for i, other in enumerate(listed) if i != other]
            if len(moved) == 2:
                steps.append(f"swap {key} {moved[0]} and {moved[1]}")
            elif moved:
                steps.append(f"read the {key} as {', '.join(names[i] for i in listed)}")
        for pair in swaps:
            (r, c), (s, d) = (divmod(image, len(channels)) for image in pair)
            first = self.channels[c] + f" in round {self.rounds[r]}" * (r != s)
            steps.append(f"swap {first} and {self.channels[d]} in round {self.rounds[s]}")
        return " and ".join(steps)

    def _image(self, item: str) -> int:
        round_, slash, channel = item.partition("/")
        if not slash:
            raise InputError(f"code_order has 'swap' of '{item}': name an image as ROUND/CHANNEL.")
        row = _index(round_, self.rounds, "rounds")
        return row * len(self.channels) + _index(channel, self.channels, "channels")

    def _product(self, rounds: Sequence[int], channels: Sequence[int]) -> np.ndarray:
        return np.add.outer(np.multiply(rounds, len(self.channels)), channels)

    def _parts(self, order: np.ndarray) -> tuple[list[int], list[int], list[list[int]]]:
        """The orders of rounds and of channels that most images follow, and the swaps left over."""
        from scipy.optimize import linear_sum_assignment

        lists = []
        for own, images in zip(np.indices(order.shape), divmod(order, order.shape[1]), strict=True):
            votes = 0.01 * np.eye(own.max() + 1)
            np.add.at(votes, (own, images), 1)
            lists.append(linear_sum_assignment(-votes)[1].tolist())
        reached, swaps = self._product(*lists), []
        for place, image in np.ndenumerate(order):
            if reached[place] != image:
                swaps.append(sorted((int(reached[place]), int(image))))
                reached = swapped(reached, *swaps[-1])
        return lists[0], lists[1], swaps


def swapped(order: np.ndarray, one: int, other: int) -> np.ndarray:
    """`order` with two of its values exchanged."""
    return np.where(order == one, other, np.where(order == other, one, order))


def _name(index: int, names: Sequence[str]) -> str:
    name = names[index]
    plain = name and name == name.strip() and not set(name) & set(",;/#") and names.count(name) == 1
    return name if plain else f"#{index + 1}"


def _index(item: str, names: Sequence[str], what: str) -> int:
    known = {name: i for i, name in enumerate(names)} | {f"#{i + 1}": i for i in range(len(names))}
    if item.strip() not in known:
        raise InputError(
            f"code_order names '{item.strip()}', but the {what} are {', '.join(names)}: use these."
        )
    return known[item.strip()]
