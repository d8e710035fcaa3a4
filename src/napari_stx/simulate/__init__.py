"""Simulated tissues and experiments, with their truth, for the demo, tests and benchmarks."""

from napari_stx.simulate.anatomy import Tissue, tissue
from napari_stx.simulate.scoring import Score, score
from napari_stx.simulate.simulation import Simulation, demo, experiment

__all__ = ["Score", "Simulation", "Tissue", "demo", "experiment", "score", "tissue"]
