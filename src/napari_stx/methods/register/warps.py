"""Turning a tile's fit into a `Warp` for each of its images."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from napari_stx.methods.register.affine_model import AffineModel
from napari_stx.methods.register.deformation import WORTHWHILE_PX, grid, shifts_at
from napari_stx.methods.register.features import SPOTTED
from napari_stx.methods.register.point_sets import move, rigid
from napari_stx.model.experiment import Image, Tile
from napari_stx.model.tasks import Arrays
from napari_stx.model.warp import Warp

UNMATCHED = "nothing in it matches the other rounds"
FAR = "it covers less than three quarters of the field"
LOST = "part of its tissue is lost, folded or hidden"
ASTRAY = "in part of it, spots lie pixels away from their partners"
LOOSE = "some of its spots still lie apart from their partners"

_SETTLED_PX = 0.05  # the next step of an inversion is shorter by the strain, a few percent


class TileTransforms:
    """The maps from each image's raw pixels to the frame in which a tile was fitted."""

    def __init__(self, fit: Arrays, model: AffineModel, values: np.ndarray) -> None:
        self.fit, self.model, self.matrices = fit, model, model.matrices(values)
        self._colours = model.colour_matrices(values)
        self.step, self.nodes = grid(model.shape)
        rounds = np.flatnonzero(fit["deformed"]).tolist()
        self._fields = dict(zip(rounds, fit["deformations"], strict=True))

    def to_raw(self, index: int, points: np.ndarray) -> np.ndarray:
        """Where fitted points lie in one image. Image 0 is the tile's own frame."""
        inverse = np.linalg.inv(self.matrices[index])
        raw = move(inverse, points)
        for _ in range(4 * bool(self._fields)):
            before, raw = raw, move(inverse, points - self._deformation(index, raw))
            if np.abs(raw - before).max(initial=0) < _SETTLED_PX:
                break
        return raw

    def to_fitted(self, points: np.ndarray) -> np.ndarray:
        """Where points of the tile's own frame lie in the fitted one."""
        return move(self.matrices[0], points) + self._deformation(0, points)

    def warps(self, tile: Tile, fraction: np.ndarray, unit: float) -> dict[Image, Warp]:
        """The warps of a tile that starts `fraction` of a pixel after its origin."""
        found, nodes = {}, np.indices(self.nodes).reshape(2, -1).T * self.step
        fitted = self.to_fitted(nodes - fraction)
        for index, image in enumerate(self.model.images):
            if image in tile.stacks:
                warp = self._warp(int(self.fit["original"][index]), fraction, nodes, fitted)
                found[image] = replace(warp, flag=self._flag(index, warp, unit))
        return found

    def _deformation(self, index: int, points: np.ndarray) -> np.ndarray:
        shifts = self._fields.get(self.model.round_of[index])
        if shifts is None:
            return np.zeros(2)
        return shifts_at(shifts, self.step, move(self._colours[index], points))

    def _warp(
        self, index: int, fraction: np.ndarray, nodes: np.ndarray, fitted: np.ndarray
    ) -> Warp:
        matrix = np.linalg.solve(self.matrices[index], self.matrices[0] @ rigid(-fraction))
        deformation = None
        if self._fields:
            raw, basis = self.to_raw(index, fitted), np.c_[nodes, np.ones(len(nodes))]
            matrix[:2] = np.linalg.solve(basis.T @ basis, basis.T @ raw).T
            rest = raw - move(matrix, nodes)
            if np.sqrt(2 * np.mean(rest**2)) > WORTHWHILE_PX:
                deformation = rest.T.reshape(2, *self.nodes).astype(np.float32)
        # Rounding lets an image that has not moved be read without resampling.
        still = np.abs(matrix - np.eye(3)) @ (*self.model.shape, 1) < 1e-3
        arrows = self.fit["arrows"][self.fit["arrows"][:, 0] == index, 1:]
        arrows[:, :2] = self.to_raw(0, arrows[:, :2]) + fraction
        corners = move(self.matrices[0], np.array([[0, 0], [1, 0], [0, 1]]) - fraction)
        dz, down, across = (self.model.basis(corners) @ self.fit["focus"][index]).tolist()
        return Warp(
            np.eye(2, 3) if still.all() else matrix[:2],
            round(dz, 3),
            deformation,
            float(self.step),
            float(self.fit["residuals"][index]),
            arrows,
            tilt=(down - dz, across - dz),
        )

    def _flag(self, index: int, warp: Warp, unit: float) -> str:
        aligned = self.fit["aligned"]
        if not aligned[self.model.round_of[self.fit["original"][index]]]:
            return UNMATCHED
        centre = np.array(self.model.shape) / 2
        shift = warp.matrix @ (*centre, 1) - centre
        if np.prod(np.clip(1 - np.abs(shift) / self.model.shape, 0, 1)) < 0.75:
            return FAR
        if self.fit["lost"][self.model.round_of[index]].any():
            return LOST
        if self.fit["astray"][index].any():
            return ASTRAY
        role = self.model.images[index].role
        if role == "beads" and self.fit["on_signal"][self.model.round_of[index]]:
            return ""  # the tissue has moved over the glass, and the warp follows the tissue
        # Nuclei change shape from round to round, and need not be as exact as spots.
        limit = unit * (0.5 if role in SPOTTED else 2)
        return LOOSE if warp.residual_px > limit else ""
