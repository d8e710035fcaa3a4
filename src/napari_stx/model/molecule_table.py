"""A table of molecules that is read part by part, so that its size does not count in memory."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, is_dataclass, replace
from functools import cached_property, lru_cache, partial
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np
import pandas as pd

from napari_stx.model.molecules import as_molecules, concatenated, gene_names, is_counted
from napari_stx.model.scratch import ScratchFile
from napari_stx.model.work import check_cancelled, current

PART_ROWS = 2**19
SURVEYED = 2**21
"""How many molecules show where a table lies, and on what."""

Box = tuple[float, float, float, float]
"""Top, left, bottom and right."""

F = TypeVar("F", bound=Callable[..., Any])


class Part(NamedTuple):
    """Consecutive rows of a table."""

    length: int
    read: Callable[[list[str]], pd.DataFrame]
    """Gives these columns, as a frame of its own."""
    bounds: Box | None = None
    """A box that holds its molecules, if one is known without reading them."""


@dataclass(frozen=True, eq=False)
class MoleculeTable:
    """Molecules with the columns of `as_molecules`, in parts that may lie on disk.

    A part is a DataFrame whose index is its rows' numbers in the whole table. ``gene`` has the same
    categories in every part, while other categorical columns need not.
    """

    empty: pd.DataFrame
    """The columns and their types, with no rows."""
    sources: tuple[Part, ...]
    whole: Mapping[str, pd.Series] = field(default_factory=dict)
    """The columns that are in memory in one piece, which `to_frame` need not copy."""

    @classmethod
    def of(cls, molecules: pd.DataFrame | MoleculeTable) -> MoleculeTable:
        """A DataFrame in parts, which are views of it. What columns it lacks are added."""
        if isinstance(molecules, MoleculeTable):
            return molecules
        whole = as_molecules(molecules)
        views = (whole.iloc[row : row + PART_ROWS] for row in range(0, len(whole), PART_ROWS))
        parts = tuple(Part(len(view), partial(_columns, view)) for view in views)
        return cls(whole.iloc[:0], parts, dict(whole.items()))

    @classmethod
    def collect(cls, frames: Iterable[pd.DataFrame]) -> MoleculeTable:
        """One or more frames, one after another. In a project, all but the first few go to disk.

        They must agree in their columns, and in the categories of ``gene``. Ids are not renewed.
        """
        file, sources, held, empty = None, [], 0, None
        for frame in _batched(frames):
            empty = frame.iloc[:0].copy() if empty is None else empty
            held += len(frame)
            if held <= 2 * PART_ROWS or not (scratch := current().scratch):
                read: Callable[..., pd.DataFrame] = partial(_columns, frame)
            else:
                file = file or ScratchFile(scratch)
                read = file.keep(frame)
            sources += [Part(len(frame), read, _bounds(frame))] if len(frame) else []
        return cls(empty, tuple(sources))

    def __len__(self) -> int:
        return int(self.starts[-1])

    def __contains__(self, column: object) -> bool:
        return column in self.empty

    @property
    def columns(self) -> list[str]:
        return list(self.empty.columns)

    @property
    def genes(self) -> pd.Index:
        """The categories of ``gene``, controls included."""
        return self.empty["gene"].cat.categories

    @cached_property
    def starts(self) -> np.ndarray:
        """The first row of each part, and then the table's length."""
        return np.cumsum([0, *(part.length for part in self.sources)])

    @cached_property
    def bounds(self) -> np.ndarray:
        """(parts, 4): a `Box` round each part."""
        boxes = [part.bounds or _bounds(part.read(["y", "x"])) for part in self.sources]
        return np.reshape(boxes, (-1, 4))

    def part(self, index: int, columns: Sequence[str] | None = None) -> pd.DataFrame:
        """One part, with these columns or all."""
        check_cancelled()
        names = self.columns if columns is None else list(columns)
        rows = pd.RangeIndex(self.starts[index], self.starts[index + 1])
        frame = self.sources[index].read(names) if names else pd.DataFrame(index=rows)
        frame.index = rows
        return frame

    def parts(self, columns: Sequence[str] | None = None) -> Iterator[pd.DataFrame]:
        """Each part in order. A table with no rows has one, which is empty."""
        if not self.sources:
            yield _columns(self.empty, columns or self.columns)
        for index in range(len(self.sources)):
            yield self.part(index, columns)

    def to_frame(self, columns: Sequence[str] | None = None) -> pd.DataFrame:
        """The whole table in memory. Large ones are read by column, which takes half as much."""
        names = self.columns if columns is None else list(columns)
        if len(self.sources) == 1 and not self.whole:
            return self.part(0, names)
        absent, found = [name for name in names if name not in self.whole], dict(self.whole)
        at_once = absent and (self.whole or len(self.sources) <= 2)
        for group in [absent] if at_once else zip(absent):
            found |= concatenated(list(self.parts(group))).items()
        return _columns(found, names)

    def box(self, box: Sequence[float], columns: Sequence[str] | None = None) -> pd.DataFrame:
        """The molecules in a `Box` or on its edge, by row. Only parts that touch it are read."""
        names = self.columns if columns is None else list(columns)
        found, rows = [self.empty[names]], [np.zeros(0, int)]
        for index in np.flatnonzero(self.touching(box)).tolist():
            part = self.part(index, list(dict.fromkeys([*names, "y", "x"])))
            found.append(part.loc[_is_inside(box, part), names])
            rows.append(found[-1].index.to_numpy())
        return concatenated(found).set_axis(np.concatenate(rows))

    def sample(self, most: int, columns: Sequence[str] | None = None) -> pd.DataFrame:
        """Up to `most` molecules by row, drawn at random with a fixed seed; all if they are few."""
        if len(self) <= most:
            return self.to_frame(columns)
        rows = np.sort(np.random.default_rng(0).choice(len(self), most, replace=False))
        own = np.split(rows, np.searchsorted(rows, self.starts[1:-1]))
        drawn = [self.part(i, columns).iloc[at - self.starts[i]] for i, at in enumerate(own)]
        return concatenated(drawn).set_axis(rows)

    def map(
        self,
        function: Callable[[pd.DataFrame], Mapping[str, Any] | pd.DataFrame],
        columns: Sequence[str] | None = None,
    ) -> MoleculeTable:
        """The table with the columns that `function` makes of each part's `columns`, or of all.

        It is called now with no rows, and then when a part's new columns are read.
        """

        def made(part: pd.DataFrame) -> pd.DataFrame:
            return pd.DataFrame(dict(function(part)), part.index, copy=False)

        given = self.columns if columns is None else list(columns)
        new = made(_columns(self.empty, given))

        @lru_cache(maxsize=1)
        def made_of(index: int) -> pd.DataFrame:
            return made(self.part(index, given))

        def read(index: int, names: list[str]) -> pd.DataFrame:
            kept = [name for name in names if name not in new]
            part = self.part(index, kept)
            return part if kept == names else _columns({**part, **made_of(index)}, names)

        moved = "x" in new or "y" in new
        sources = [
            Part(part.length, partial(read, index), None if moved else part.bounds)
            for index, part in enumerate(self.sources)
        ]
        whole = {name: column for name, column in self.whole.items() if name not in new}
        return MoleculeTable(self.empty.assign(**new), tuple(sources), whole)

    def without(self, *columns: str) -> MoleculeTable:
        """The table with none of these columns."""
        return replace(self, empty=self.empty.drop(columns=list(columns), errors="ignore"))

    def numbered(self) -> MoleculeTable:
        """The table with ``molecule_id`` counting its rows from 1, as its first column."""
        table = self.map(lambda part: {"molecule_id": part.index.to_numpy(np.int64) + 1}, [])
        return replace(
            table, empty=table.empty[list(dict.fromkeys(["molecule_id", *self.columns]))]
        )

    def where(
        self, keep: Callable[[pd.DataFrame], Any], columns: Sequence[str] | None = None
    ) -> MoleculeTable:
        """The rows for which `keep` is true. It is called now, once for each part's `columns`."""

        def read(index: int, bits: np.ndarray, names: list[str]) -> pd.DataFrame:
            part = self.part(index, names)
            return part.take(np.flatnonzero(np.unpackbits(bits, count=len(part))))

        sources = []
        for index, part in enumerate(self.sources):
            kept = np.asarray(keep(self.part(index, columns)), bool)
            if kept.all():
                sources.append(part)
            elif kept.any():
                own = partial(read, index, np.packbits(kept))
                sources.append(Part(int(kept.sum()), own, part.bounds))
        table = MoleculeTable(self.empty, tuple(sources))
        return self if len(table) == len(self) else table

    def within(self, box: Sequence[float]) -> MoleculeTable:
        """As `box`, but as a table."""
        near = tuple(self.sources[index] for index in np.flatnonzero(self.touching(box)))
        return MoleculeTable(self.empty, near).where(partial(_is_inside, box), ["y", "x"])

    def passing(self) -> MoleculeTable:
        """The calls that were not rejected."""
        return self.where(lambda part: part["rejected"] == "", ["rejected"])

    def gene_names(self) -> list[str]:
        """The panel's genes without its controls, whether or not they were called."""
        parts = self.parts(["gene", "is_control"])
        return gene_names(concatenated([p[p["is_control"]].drop_duplicates() for p in parts]))

    def count(
        self,
        column: str,
        among: Callable[[pd.DataFrame], Any] | None = None,
        columns: Sequence[str] = (),
    ) -> pd.Series:
        """How many molecules have each category of a column, `among` some by their `columns`."""
        total = pd.Series(0, self.empty[column].cat.categories)
        for part in self.parts(list(dict.fromkeys([column, *columns]))):
            values = part[column].array
            codes = values.codes if among is None else values.codes[np.asarray(among(part), bool)]
            counts = np.bincount(codes[codes >= 0], minlength=len(values.categories))
            if values.categories.is_(total.index):
                total += counts
            else:
                total = total.reindex(total.index.union(values.categories, False), fill_value=0)
                total.loc[values.categories] += counts
        return total

    def gene_counts(self) -> pd.Series:
        """The passing molecules of each gene. Controls have 0."""
        return self.count("gene", is_counted, ["rejected", "is_control"])

    def touching(self, box: Sequence[float] | np.ndarray) -> np.ndarray:
        """Which parts may have molecules in a `Box`."""
        low, high = np.reshape(box, (2, 2))
        return np.asarray(((self.bounds[:, :2] <= high) & (self.bounds[:, 2:] >= low)).all(1))


def in_parts(function: F) -> F:
    """Mark a method that takes or gives its molecules as a `MoleculeTable`, just below `method`.

    The pipeline calls the function itself, as ``in_parts``. Any other caller gives and gets
    DataFrames, unless it gives a table.
    """
    signature = inspect.signature(function)

    @functools.wraps(function)
    def with_frames(*data: Any, **keywords: Any) -> Any:
        call = signature.bind(*data, **keywords)
        given = call.arguments.get("molecules")
        if given is not None:
            call.arguments["molecules"] = MoleculeTable.of(given)
        result = function(*call.args, **call.kwargs)
        return result if isinstance(given, MoleculeTable) else in_memory(result)

    with_frames.in_parts = function  # type: ignore[attr-defined]
    return cast(F, with_frames)


def in_memory(value: Any) -> Any:
    """A table as a DataFrame, or a dataclass with its ``molecules`` as one."""
    if isinstance(value, MoleculeTable):
        return value.to_frame()
    if is_dataclass(value) and isinstance(table := getattr(value, "molecules", 0), MoleculeTable):
        return replace(cast(Any, value), molecules=table.to_frame())
    return value


def _batched(frames: Iterable[pd.DataFrame]) -> Iterator[pd.DataFrame]:
    """Small frames joined until they nearly fill a part."""
    batch: list[pd.DataFrame] = []
    for frame in frames:
        if batch and sum(map(len, batch)) + len(frame) > PART_ROWS:
            yield concatenated(batch)
            batch = []
        batch.append(frame)
    yield concatenated(batch)


def _columns(frame: Any, names: Sequence[str]) -> pd.DataFrame:
    index = getattr(frame, "index", None)
    return pd.DataFrame({name: frame[name] for name in names}, index, copy=False)


def _bounds(part: pd.DataFrame) -> Box:
    return part["y"].min(), part["x"].min(), part["y"].max(), part["x"].max()


def _is_inside(box: Sequence[float], part: pd.DataFrame) -> np.ndarray:
    y, x = part["y"].to_numpy(), part["x"].to_numpy()
    return (y >= box[0]) & (x >= box[1]) & (y <= box[2]) & (x <= box[3])
