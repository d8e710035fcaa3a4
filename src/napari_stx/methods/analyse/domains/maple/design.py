"""What is known of each sample: the covariates that MAPLE compares."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import numpy as np
import pandas as pd
from natsort import natsorted

from napari_stx.methods.analyse.celltypes.labels import read_pairs
from napari_stx.methods.analyse.domains.spruce.model import Design, no_covariates
from napari_stx.methods.analyse.prepare import Prepared
from napari_stx.model.errors import InputError
from napari_stx.model.parameters import Names, as_names

_LEAST_CELLS = 20
_BASELINES = ("control", "ctrl", "wt", "wildtype", "wild type", "healthy", "normal", "untreated")


def read_design(
    data: Prepared, groups: str | Mapping[str, str], covariates: Names, adjust_for: Names = ""
) -> Design:
    """The design from groups that the user typed, and from columns of ``obs``."""
    samples = no_covariates(data).samples
    tested = {name: _per_sample(data, name, samples) for name in as_names(covariates)}
    if groups.strip() if isinstance(groups, str) else groups:
        tested = {"group": _named_groups(groups, samples)} | tested
    others = {name: _per_sample(data, name, samples) for name in as_names(adjust_for)}
    others = {
        name: x.astype("category") if x.dtype.kind in "iu" else x for name, x in others.items()
    }
    effects, columns = _columns(tested, samples), _columns(tested | others, samples)
    if obstacle := next(_obstacles(data, samples, tested, len(columns)), ""):
        return no_covariates(data, obstacle)
    matrix = np.column_stack(list(columns.values()))
    units = np.ptp(matrix, axis=0)
    matrix = np.column_stack([np.ones(len(samples)), (matrix - matrix.mean(axis=0)) / units])
    if np.linalg.matrix_rank(matrix) < matrix.shape[1]:
        return no_covariates(data, f"these samples cannot tell {' from '.join(tested | others)}")
    return Design(samples, matrix, ["intercept", *columns], np.r_[1, units], len(effects))


def _columns(known: dict[str, pd.Series], samples: list[str]) -> dict[str, np.ndarray]:
    columns = {}
    for name, values in known.items():
        if (lacking := values.isna() | values.isin([np.inf, -np.inf])).any():
            raise InputError(
                f"The sample {samples[lacking.argmax()]} has no {name}: give a name or a finite "
                "number for every sample."
            )
        if _is_measure(values):
            columns[f"{name}, per unit"] = values.to_numpy(float)
        else:
            first, *rest = _levels(values)
            columns |= {f"{name}: {x} against {first}": 1.0 * (values == x) for x in rest}
    return columns


def _obstacles(
    data: Prepared, samples: list[str], tested: dict[str, pd.Series], terms: int
) -> Iterator[str]:
    if len(samples) < 2:
        yield "there is only one sample"
    if not tested:
        yield "no groups or covariates were given"
    if data.cells.obs["sample"].iloc[data.rows].isna().any():
        yield "some cells have no sample"
    for sample, members in zip(samples, data.members, strict=True):
        if len(members) < _LEAST_CELLS:
            yield f"the sample {sample} has under {_LEAST_CELLS} cells"
    for name, values in tested.items():
        if values.nunique() < 2:
            yield f"all samples have the same {name}"
        for level in [] if _is_measure(values) else _levels(values):
            if (values == level).sum() < 2:
                yield f"only one sample has the {name} {level}"
    if len(samples) < terms + 2:
        yield f"{len(samples)} samples are too few for {terms} effects"


def _is_measure(values: pd.Series) -> bool:
    return values.dtype.kind in "iuf" and values.nunique() > 2


def _named_groups(groups: str | Mapping[str, str], samples: list[str]) -> pd.Series:
    """Each sample's group, in the spelling and the order in which groups were first typed."""
    named, spelling = read_pairs(groups, samples, "sample"), dict[str, str]()
    for group in named.values():
        spelling.setdefault(group.casefold(), group)
    typed = [spelling.get(named.get(sample, "").casefold()) for sample in samples]
    return pd.Series(pd.Categorical(typed, list(spelling.values())))


def _per_sample(data: Prepared, name: str, samples: list[str]) -> pd.Series:
    obs = data.cells.obs
    folded = {str(column).casefold(): column for column in obs}
    if name not in obs and name.casefold() not in folded:
        known = ", ".join(map(str, obs.columns)) or "none"
        raise InputError(f"The cells have no column {name!r}: they have {known}.")
    grouped = obs[name if name in obs else folded[name.casefold()]].iloc[data.rows]
    varies = grouped.groupby(data.samples).nunique() > 1
    if varies.any():
        raise InputError(
            f"{name!r} varies within the sample {samples[varies.argmax()]}: a covariate describes "
            "whole samples, so split the sample or choose another."
        )
    return grouped.groupby(data.samples).first()


def _levels(values: pd.Series) -> list[object]:
    """The baseline first: a control if one is named so, or else the first category."""
    if isinstance(values.dtype, pd.CategoricalDtype):
        levels = list(values.cat.remove_unused_categories().cat.categories)
    else:
        levels = natsorted(values.unique(), key=str)
    return sorted(levels, key=lambda level: str(level).casefold() not in _BASELINES)
