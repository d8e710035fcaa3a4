"""A table of molecules as one Parquet file, with a row group for each part."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

from napari_stx.model.molecule_table import Box, MoleculeTable, Part
from napari_stx.model.molecules import as_molecules


def write_parquet(molecules: MoleculeTable, path: Path) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    tables = (pa.Table.from_pandas(p, preserve_index=False, nthreads=1) for p in molecules.parts())
    first = next(tables)
    schema = first.schema
    if objects := list(molecules.empty.select_dtypes(object)):  # whose values give their type
        seen = (pa.Schema.from_pandas(part, False) for part in molecules.parts(objects))
        schema = pa.unify_schemas([schema, *seen], promote_options="permissive")
    schema = pa.schema(map(_for_any_part, schema), first.schema.metadata)
    # To look for repeats among positions and intensities takes longer than to write them.
    repeating = [one.name for one in schema if not pa.types.is_floating(one.type)]
    repeating.remove("molecule_id")
    with pq.ParquetWriter(path, schema, use_dictionary=repeating) as writer:
        writer.write_table(first.cast(schema))
        for table in tables:
            writer.write_table(table.cast(schema))


def _for_any_part(field: Any) -> Any:
    """A later part may have more categories, and the first may have none."""
    import pyarrow as pa

    if pa.types.is_dictionary(field.type):
        values = pa.string() if pa.types.is_null(field.type.value_type) else field.type.value_type
        return field.with_type(pa.dictionary(pa.int32(), values, field.type.ordered))
    return field


def read_parquet(path: Path, genes: Sequence[str]) -> MoleculeTable:
    """What `write_parquet` or a release wrote. The file is open only while a part is read."""
    import pyarrow.parquet as pq

    with pq.ParquetFile(path) as file:
        metadata, schema = file.metadata, file.schema_arrow
    empty = as_molecules(schema.empty_table().to_pandas(), genes)
    categorical = list(empty.select_dtypes("category"))
    is_whole = set(schema.names) == set(empty.columns)

    def read(group: int, start: int, names: list[str]) -> pd.DataFrame:
        with pq.ParquetFile(path, metadata=metadata) as file:
            table = file.read_row_group(group, names if is_whole else None, use_threads=False)
        part = table.to_pandas(use_threads=False)
        if not is_whole:  # an earlier release stored a user's method's table as it came
            ids = part.get("molecule_id", range(start + 1, start + len(part) + 1))
            return as_molecules(part.assign(molecule_id=ids), genes)[names]
        for name in set(names).intersection(categorical):  # Parquet keeps only those of text
            part[name] = part[name].astype("category")
        if "gene" in part and not part["gene"].cat.categories.equals(empty["gene"].cat.categories):
            named = part["gene"].cat.rename_categories(str)
            part["gene"] = named.cat.set_categories(empty["gene"].cat.categories)
        return part

    parts, start = [], 0
    for index in range(metadata.num_row_groups):
        group = metadata.row_group(index)
        if group.num_rows:
            parts.append(Part(group.num_rows, partial(read, index, start), _bounds(group)))
        start += group.num_rows
    return MoleculeTable(empty, tuple(parts))


def _bounds(group: Any) -> Box | None:
    columns = map(group.column, range(group.num_columns))
    statistics = {one.path_in_schema: one.statistics for one in columns}
    y, x = statistics["y"], statistics["x"]
    known = all(one is not None and one.has_min_max for one in (y, x))
    return (y.min, x.min, y.max, x.max) if known else None
