"""Transcription sites: groups of one gene's molecules in a nucleus, and their nascent RNA."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated

import numpy as np
import pandas as pd
import shapely
from pydantic import Field, PositiveFloat
from scipy.special import pdtrc

from napari_stx.methods.analyse.counts import (
    counts_of,
    ratio,
    samples_of,
    without_lone_sample,
)
from napari_stx.methods.analyse.prepare import length_name
from napari_stx.methods.analyse.subcellular.geometry import shapes_by_id
from napari_stx.methods.analyse.subcellular.spots import is_in_pixels, spots_of
from napari_stx.methods.registry import method
from napari_stx.model.errors import InputError
from napari_stx.model.jit import kernel
from napari_stx.model.parameters import Advanced, Genes
from napari_stx.model.results import CellValues, Result, Roles, Table, counted
from napari_stx.model.work import not_measured, record, track
from napari_stx.numerics.neighbours import kd_tree

if TYPE_CHECKING:
    from anndata import AnnData

_MOST_GENES = 12
_RADIUS_UM, _RADIUS_PX = 0.4, 3.0
_RESOLVED = 0.625  # of the radius, or 0.25 um: no microscope tells nearer spots apart
_DEPTH = 2.5  # a microscope sees about so much less sharply along z
_LEAST = 3  # molecules
_LEAST_SINGLE = 20  # spots from which the light of one molecule is taken
_BRIGHTER = 3.0  # standard deviations by which light must exceed that of its spots, to count
_FEW = 0.05
_FALSE_SITES = 0.1  # the share of sites that chance, or foci, may be expected to explain


@method(recommended=True)
def transcription_sites(
    molecules: pd.DataFrame,
    cells: AnnData,
    nucleus_outlines: pd.Series | None = None,
    *,
    genes: Genes = "",
    min_nascent: Annotated[int, Field(ge=2)] | None = None,
    radius_um: Advanced[PositiveFloat | None] = None,
) -> CellValues:
    """Find transcription sites in the nuclei, and count each cell's nascent and mature RNA.

    A site is a bright spot or a tight group of spots that the other molecules of its nucleus would
    not form by chance. Its nascent RNA is its light in units of one molecule, as in FISH-quant.

    Parameters
    ----------
    molecules
        Molecules with a ``cell_id``. A column ``in_nucleus`` tells those above or below a nucleus.
    cells
        The cells that they were assigned to.
    nucleus_outlines
        The cells' nuclei, by cell id.
    genes
        The genes to search. By default all, or the 12 most abundant.
    min_nascent
        The fewest molecules in a site. By default 3, or more than the foci hold that the gene
        forms in the cytoplasm, if those could be taken for sites.
    radius_um
        How far from its brightest spot a site reaches. By default 0.4 micrometres, or 3 pixels.

    Returns
    -------
    CellValues
        ``GENE_sites``, ``GENE_nascent`` and ``GENE_mature``, which are NaN in a cell that has no
        nucleus. The extra "table" has a row for each site, and "samples" the means of whole cells.

    References
    ----------
    Mueller et al. (2013), Nature Methods 10:277.
    Imbert et al. (2022), RNA 28:786.

    Examples
    --------
    >>> import napari_stx as stx
    >>> import pandas as pd, shapely
    >>> calls = pd.DataFrame({"x": [1, 1, 1.1, 1.2, -2, 6], "y": 0, "gene": "Myc", "cell_id": 1})
    >>> cells = stx.count_cells(stx.as_molecules(calls), pd.DataFrame({"x": 0, "y": 0}, index=[1]))
    >>> nuclei = pd.Series({1: shapely.Point(0, 0).buffer(4)})
    >>> stx.transcription_sites(calls, cells, nuclei).table.iloc[0].to_dict()
    {'Myc_sites': 1.0, 'Myc_nascent': 4.0, 'Myc_mature': 2.0}
    """
    if nucleus_outlines is None:
        raise InputError(
            "Transcription sites lie in nuclei, and there are none: segment a nuclear stain."
        )
    counts, in_pixels = counts_of(cells, genes, _MOST_GENES), is_in_pixels(molecules)
    radius = radius_um or (_RADIUS_PX if in_pixels else _RADIUS_UM)
    spots = spots_of(molecules, counts.genes)
    spots["cell"] = counts.rows_of(spots)
    nuclei = shapes_by_id(nucleus_outlines, pd.Index(cells.obs["cell_id"]))
    areas = np.nan_to_num(shapely.area(nuclei))
    measured = np.isfinite(counts.values) & (areas > 0)[:, None]
    spots = spots[(spots["cell"] >= 0) & measured[spots["cell"], spots["gene"].cat.codes]]
    # A site often lies at the rim, where an outline may pass just inside it.
    rims = shapely.buffer(nuclei, radius, quad_segs=2)
    shapely.prepare(rims)
    over = shapely.intersects_xy(rims[spots["cell"]], spots["x"], spots["y"])
    spots = spots.assign(over=over, nuclear=over, certain=False)
    if "in_nucleus" in spots and spots["z"].nunique() > 1:
        shapely.prepare(nuclei)
        core = shapely.intersects_xy(nuclei[spots["cell"]], spots["x"], spots["y"])
        above = core & spots["in_nucleus"].isin([False])
        spots["nuclear"] &= ~above
        if above.sum() > _FEW * core.sum():  # or the mask is one outline in every plane
            spots["certain"] = spots["in_nucleus"].isin([True])

    found, least = [], {}
    for gene in track(counts.genes, "Finding sites"):
        own = spots[spots["gene"] == gene]
        groups = _groups(own, areas, radius, 1 if in_pixels else _DEPTH)
        nuclei_searched = int(measured[:, counts.genes.get_loc(gene)].sum())
        sites = _beyond_chance(groups[groups["nuclear"]], min_nascent or _LEAST, nuclei_searched)
        foci = _beyond_chance(groups[~groups["over"]], _LEAST, nuclei_searched)["size"]
        least[gene] = min_nascent or _above_foci(own, foci, sites)
        kept = sites["certain"] | (sites["size"] >= least[gene])
        if (lost := int((~kept).sum())) > 1 + _FEW * nuclei_searched:
            not_measured(
                "foci",
                f"{gene} forms foci in the cytoplasm, so {counted(lost, 'nuclear spot')} of under "
                f"{least[gene]} molecules cannot be told from them, and count as mature RNA.",
            )
        found.append(sites[kept])
    record(min_nascent=least, **{length_name(molecules, "radius"): radius})
    if lacking := int((areas == 0).sum()):
        not_measured(
            "no_nucleus", f"Sites are not counted in {counted(lacking, 'cell')} with no nucleus."
        )

    sites = pd.concat(found).sort_values(["cell", "gene"], kind="stable")
    at = sites["cell"].to_numpy(int), sites["gene"].cat.codes.to_numpy()
    number, nascent = (np.where(measured, 0.0, np.nan) for _ in range(2))
    mature = np.where(measured, counts.values, np.nan)
    for total, values in ((number, 1), (nascent, sites["size"]), (mature, -sites["rows"])):
        np.add.at(total, at, values)
    table = sites[["gene", "cell_id", "size", "x", "y", "z"]].rename(columns={"size": "nascent"})
    table.insert(0, "sample", np.asarray(counts.samples[at[0]], object))
    table = without_lone_sample(table.astype({"nascent": float})).reset_index(drop=True)
    samples = counts.means(
        {
            "sites_per_cell": number,
            "share_with_site": np.sign(number),
            "nascent_per_cell": nascent,
            "mature_per_cell": mature,
        }
    )
    samples["nascent_per_site"] = ratio(samples["nascent_per_cell"], samples["sites_per_cell"])
    extras: dict[str, Result] = {
        "table": Table(table, label="Sites", roles=Roles(genes=("gene",), value="nascent")),
        "samples": Table(
            samples, label="Sites by sample", roles=Roles(genes=("gene",), value="sites_per_cell")
        ),
    }
    summary = f"{counted(len(table), 'site')} in {counted(int((areas > 0).sum()), 'cell')}"
    if len(table):
        summary += f", with {table['nascent'].mean():.1f} nascent RNA on average"
    values = counts.per_cell({"sites": number, "nascent": nascent, "mature": mature})
    return CellValues(values, label="Transcription", summary=summary, extras=extras).noting(
        counts.remark
    )


def _groups(spots: pd.DataFrame, areas: np.ndarray, radius: float, depth: float) -> pd.DataFrame:
    """One gene's groups of two or more molecules, each as its brightest spot.

    ``size`` is a group's molecules, and ``rows`` how many rows of the table those are.
    ``by_chance`` is how many groups as large and as tight its nucleus, or its cytoplasm, would
    hold if the other molecules there were scattered at random: a scan statistic.
    """
    cell, rows = spots["cell"].to_numpy(), spots["size"].to_numpy()
    light, spread = _light(spots)
    points = spots[["x", "y", "z"]].to_numpy() / (1, 1, depth)
    # A fourth axis keeps cells apart, and so samples, which share coordinates.
    tree = kd_tree(np.c_[points, cell * (2.0 * radius)])
    close = tree.query_pairs(radius, output_type="ndarray")
    ends = np.r_[close, close[:, ::-1]]
    ends = ends[np.argsort(ends[:, 0], kind="stable")]
    around = light + np.bincount(ends[:, 0], light[ends[:, 1]], len(rows))
    starts = np.searchsorted(ends[:, 0], np.arange(len(rows) + 1))
    seed = _claim(np.lexsort((-around, -np.rint(light))), starts, ends[:, 1].copy())

    # Each group grows from its seed outwards.
    distance = np.linalg.norm(points - points[seed], axis=1)
    order = np.lexsort((distance, seed))
    grown = pd.DataFrame({"rows": rows, "light": light}).iloc[order].groupby(seed[order]).cumsum()
    count, summed = grown.sort_index().to_numpy().T
    is_brighter = summed > count * np.exp(_BRIGHTER * spread / np.sqrt(count))
    # A finder may split the light of two molecules among three spots.
    held = np.minimum(count, np.rint(summed))
    size = np.where(is_brighter, np.rint(summed), held)
    surely = np.maximum(held, np.rint(summed - spread * np.sqrt(summed)) * is_brighter)

    # Spots nearer than the closest that were told apart have merged into one.
    nearest = tree.query(tree.data[:: len(rows) // 20_000 + 1], [2])[0].clip(max=radius)
    resolution = max(np.quantile(nearest, 0.02), _RESOLVED * radius) if len(rows) else radius
    # Other sites are no part of the scattered molecules, so a bright spot counts as two at most.
    over, scattered = spots["over"].to_numpy(), np.minimum(rows, 2)
    part = 2 * cell + over
    others = np.bincount(part, scattered)[part[seed]] - np.bincount(seed, scattered)[seed]
    extent = 2 * np.pi * spots.groupby("cell")[["x", "y"]].transform("var").sum(axis=1).to_numpy()
    area = np.where(over[seed], areas[cell], np.maximum(extent - areas[cell], areas[cell]))
    reach = np.maximum(distance, resolution)
    mean = (others.clip(0) + 1) / area * np.pi * reach**2
    mean *= 4 / 3 * reach / np.maximum(_thickness(spots) / depth, 4 / 3 * reach)  # a ball's share
    expected = (others / 2 + 1) * pdtrc(np.maximum(surely - 2, 0), mean)
    groups = (
        pd.DataFrame({"size": size, "rows": count, "by_chance": np.where(surely > 1, expected, 1)})
        .iloc[order]
        .groupby(seed[order])
        .agg({"size": "last", "rows": "last", "by_chance": "min"})
        .query("size > 1")
    )
    return spots.iloc[groups.index].assign(**{name: groups[name].to_numpy() for name in groups})


def _thickness(spots: pd.DataFrame) -> float:
    """Of the slab whose depths vary as those of the spots over a nucleus do; 0 in flat data."""
    depths = spots[spots["over"]].groupby("cell")["z"]
    weights = depths.size() - 1
    return float(np.sqrt(12 * (depths.var() * weights).sum() / max(weights.sum(), 1)))


def _light(spots: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
    """Each spot's light in molecules, and the spread of the logarithm of its sample's single ones.

    A cluster has the count that its finder gave it.
    """
    height = spots["intensity"] if "intensity" in spots else spots["x"] * np.nan
    log = np.log(height.astype(float).where((spots["size"] == 1) & (height > 0)))
    samples = samples_of(spots).codes
    log -= log.groupby(samples).transform("median")
    spread = 1.4826 * log.abs().groupby(samples).transform("median")
    known = log.groupby(samples).transform("count") >= _LEAST_SINGLE
    light = np.exp(log.where(known)).fillna(spots["size"])
    return light.to_numpy(float), spread.fillna(0).to_numpy().clip(0.1)


@kernel
def _claim(order: np.ndarray, starts: np.ndarray, neighbours: np.ndarray) -> np.ndarray:
    """Each spot's seed: in this order, a free spot takes its free neighbours."""
    seed = np.full(len(order), -1)
    for i in order:
        if seed[i] < 0:
            seed[i] = i
            for j in neighbours[starts[i] : starts[i + 1]]:
                if seed[j] < 0:
                    seed[j] = i
    return seed


def _beyond_chance(groups: pd.DataFrame, least: int, nuclei: int) -> pd.DataFrame:
    """Benjamini and Hochberg's rule, with a test for each nucleus of the whole study."""
    groups = groups[groups["size"] >= least].sort_values("by_chance", kind="stable")
    false = groups["by_chance"].to_numpy() * nuclei / np.arange(1, len(groups) + 1)
    return groups.iloc[: np.flatnonzero(false <= _FALSE_SITES).max(initial=-1) + 1]


def _above_foci(spots: pd.DataFrame, foci: pd.Series, sites: pd.DataFrame) -> int:
    """The least size at which few sites can be the cytoplasm's foci, seen over a nucleus.

    It concerns only those that no mask in 3D shows to be inside.
    """
    beside = ~spots["over"]
    if not beside.any():
        return _LEAST
    over_nuclei = (spots["nuclear"] & ~spots["certain"]).sum() / beside.sum()
    sites = sites[~sites["certain"]]
    for least in range(_LEAST, int(sites["size"].to_numpy().max(initial=0)) + 1):
        if (foci >= least).sum() * over_nuclei <= 2 * _FALSE_SITES * (sites["size"] >= least).sum():
            return least
    return int(sites["size"].to_numpy().max(initial=_LEAST - 1)) + 1
