"""Single molecules, found by a small network that comes with the package."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import numpy as np
import pandas as pd
from pydantic import Field

from napari_stx.methods.decode.chunks import find_in_chunks
from napari_stx.methods.decode.smfish.detection import bytes_per_pixel
from napari_stx.methods.decode.smfish.genes import images_of_genes
from napari_stx.methods.decode.smfish.learned.calibration import measure_molecules
from napari_stx.methods.decode.smfish.learned.detection import Detector, detect
from napari_stx.methods.decode.smfish.learned.molecule import Molecule
from napari_stx.methods.decode.smfish.learned.reference import judged
from napari_stx.methods.decode.smfish.min_intensity import MinIntensity, thresholded
from napari_stx.methods.decode.smfish.table import by_image, record_spots, spot_table
from napari_stx.methods.registry import method
from napari_stx.model.codebook import Codebook
from napari_stx.model.experiment import Experiment, as_experiment
from napari_stx.model.molecule_table import MoleculeTable, in_parts
from napari_stx.model.parameters import Advanced
from napari_stx.model.raster import Array
from napari_stx.model.work import record
from napari_stx.numerics.networks.runtime import Network, read_network, shipped


@method(recommended=True, version=3)
@in_parts
def predict_spots(
    images: Experiment | Array,
    codebook: Codebook | None = None,
    *,
    model: Path | None = None,
    min_snr: Annotated[float, Field(ge=2)] | None = None,
    min_intensity: MinIntensity = None,
    count_clusters: bool = True,
    reject_autofluorescence: bool = True,
    remove_crosstalk: Advanced[bool] = True,
    spot_sigma_px: Advanced[Annotated[float, Field(ge=0.5, le=20)] | None] = None,
    spot_sigma_planes: Advanced[Annotated[float, Field(ge=0.3, le=20)] | None] = None,
    reference_molecules: Advanced[dict[str, Molecule] | None] = None,
) -> MoleculeTable:
    """U-Net: find single molecules in images that each show one gene, with no threshold to set.

    The network tells molecules from edges, fibres, blobs and faint clutter, and gives each its
    probability. Gaussian fits give their places and heights.

    Parameters
    ----------
    images
        Aligned images, flat or in 3D.
    codebook
        The gene of each image. Without one, genes are named after their channel and round.
    model
        A model that was taught your spots, in place of the one that comes with napari-stx.
    min_snr
        Keep the network's candidates that reach this many times the local noise. By default, those
        are kept that are more likely molecules than not.
    min_intensity
        By gene, the peak height above the background from which a spot counts, in camera units.
        It takes the place of the automatic test of faint spots, and changing it reads no pixels.
    count_clusters
        Count clusters, and cells that are too crowded for single spots, by their summed light.
    reject_autofluorescence
        Reject spots that show in several rounds, or in every channel and unlike molecules.
    remove_crosstalk
        Subtract the measured share of each image from the other channels and from the next round.
    spot_sigma_px
        The standard deviation of a spot across the image, in pixels.
    spot_sigma_planes
        The standard deviation of a spot along z, in planes.
    reference_molecules
        By gene, what a molecule looks like in other samples, for an image that has too few of its
        own to tell. A study fills this in.

    Returns
    -------
    DataFrame
        A row for each molecule, with its ``quality``, ``intensity`` (peak height), ``snr`` and
        ``cluster_size``.

    References
    ----------
    Eichenberger et al. (2021). deepBlink: threshold-independent detection and localization of
    diffraction-limited spots. Nucleic Acids Research 49, 7292-7297.

    Examples
    --------
    >>> import napari_stx as stx
    >>> sample = stx.simulate.experiment(96, code="smfish")
    >>> sample.score(stx.predict_spots(sample.aligned, sample.codebook)).f1 > 0.8
    True
    """
    network = spot_network(model)
    experiment, names, gene_of = images_of_genes(as_experiment(images), codebook)
    widths = spot_sigma_px, spot_sigma_planes
    molecules, crosstalk = measure_molecules(experiment, network, widths, remove_crosstalk)
    genes = [names[gene] if gene >= 0 else "" for gene in gene_of]
    keys = [
        gene if gene and genes.count(gene) == 1 else f"{gene} ({image})".strip()
        for gene, image in zip(genes, experiment.signal, strict=True)
    ]
    own = dict(zip(keys, molecules, strict=True))
    molecules, dark = judged(own, reference_molecules or {}, by_eye=min_snr is not None)
    detector = Detector(network, experiment.signal, molecules, crosstalk, count_clusters)
    record_spots(
        experiment, [m.filter for m in molecules], [m.single for m in molecules], crosstalk
    )
    record(clutter_snr_by_image=by_image(experiment, [m.clutter_snr for m in molecules]))
    found = find_in_chunks(
        experiment,
        detect,
        (detector,),
        halo=int(max(20, 14 * max(molecule.sigma for molecule in molecules))),
        label="Finding spots",
        bytes_per_pixel=bytes_per_pixel(len(gene_of), experiment.planes),
    )

    def rated(spots: pd.DataFrame) -> pd.DataFrame:
        spots = spots[gene_of[spots["word"]] >= 0]
        faint = spots["snr"] < min_snr if min_snr else spots["quality"] <= 0.5
        faint |= spots["word"].isin([keys.index(gene) for gene in dark])
        rejected = spots["debris"] & reject_autofluorescence
        reason = np.where(rejected, 2, faint)
        size = np.where(reason == 0, spots["cluster_size"], 1)
        quality = np.minimum(spots["quality"].to_numpy(), np.where(rejected, 0.5, 1))
        gene = pd.Categorical.from_codes(gene_of[spots["word"]], names)
        return spot_table(spots, gene, quality, reason, size)

    table = MoleculeTable.collect(map(rated, found.parts())).numbered()
    return thresholded(table, min_intensity)


def spot_network(model: Path | None = None) -> Network:
    """The user's model, or else the shipped one."""
    return read_network(Path(model), "spots") if model else shipped(Path(__file__).parent, "spots")
