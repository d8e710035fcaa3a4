"""What a mixture model of domains is fitted to, and the labels that it starts from."""

from __future__ import annotations

import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.sparse import csr_matrix

from napari_stx.methods.analyse.domains.features import (
    Features,
    aligned,
    are_spots,
    describe,
    describe_features,
)
from napari_stx.methods.analyse.domains.mixture import TiedMixture, one_hot
from napari_stx.methods.analyse.domains.search import count_domains, divide
from napari_stx.methods.analyse.graphs import spatial_graph
from napari_stx.methods.analyse.options import MOST_FEATURES
from napari_stx.methods.analyse.prepare import Prepared
from napari_stx.model.work import put_right, record
from napari_stx.numerics.graphs import undirected
from napari_stx.numerics.neighbours import kd_tree
from napari_stx.numerics.pca import principal_axes

_ROUNDS = (2, 3, 5, 8, 12, 20)
_LEAST_KAPPA = 0.2  # between neighbours' clusters; below it, agreement is by custom called slight


@dataclass(frozen=True, eq=False)
class Observations:
    """Features with a mean of zero and a deviation of one, and the graph of their cells."""

    data: Prepared
    features: np.ndarray
    names: list[str]
    centre: np.ndarray
    scale: np.ndarray
    """With `centre`, what turns the features back into the units that are reported."""
    graph: csr_matrix
    """Symmetric, with each sample in one piece."""
    tissue: Features
    count: int
    """The number of domains that was asked for, or else the search's."""
    start: np.ndarray
    """The search's labels for that number."""
    given: bool
    """Whether the features are the columns of X."""
    averaged: bool

    def starts(self, count: int, rng: np.random.Generator) -> list[np.ndarray]:
        """Labels to start from: the search's, and for a cell's own features, mixtures of them."""
        found = [
            self.start if count == self.count else divide(self.data, self.tissue, count, rng)[0]
        ]
        if self.given and not self.averaged and count > 1:
            local = self.features - self.tissue.smoothed(self.features, 12)
            found += [
                _gaussian_mixture(x, count, "full", rng).predict(x) for x in (self.features, local)
            ]
        return found


def observe(
    data: Prepared,
    count: int | None,
    n_features: int | None,
    averaging: int | None,
    neighbours: int,
    align: bool,
    rng: np.random.Generator,
    least_features: int = 8,
) -> Observations:
    """Describe the cells as the shared parameters ask, and record what was chosen."""
    given = _are_features(data) and (n_features or MOST_FEATURES) >= len(data.genes)
    if given:
        features = data.dense().astype(float)
        features = aligned(features, data.samples, rng) if align else features
        tissue, names = describe_features(data, features), list(data.genes)
    else:
        tissue = describe(data, align, rng)
        features = tissue.components
    count = count or count_domains(data, tissue, rng)
    start = divide(data, tissue, count, rng)[0]
    width = n_features or min(max(least_features, count), MOST_FEATURES)
    if averaging is None and given and (are_spots(data) or not _has_types(tissue, start, rng)):
        averaging = 0
    elif averaging is None:
        used = features.shape[1] if given else width
        averaging = _best_averaging(tissue, one_hot(start, count), used, rng)
    features = tissue.smoothed(features, averaging)
    if not given:
        features = _pca_scores(features, width)
        names = [f"component {i + 1}" for i in range(features.shape[1])]
    scale = features.std(axis=0)
    varies = scale > 1e-9 * abs(features).max(axis=0).clip(scale.max())
    features, scale = features[:, varies], scale[varies]
    names = [name for name, kept in zip(names, varies, strict=True) if kept]
    centre = features.mean(axis=0)
    record(averaging=averaging, n_features=len(names))
    graph = _connect_islands(undirected(spatial_graph(data, None, neighbours)), data)
    features = np.ascontiguousarray((features - centre) / scale)
    return Observations(
        data, features, names, centre, scale, graph, tissue, count, start, given, averaging > 0
    )


def _pca_scores(features: np.ndarray, width: int) -> np.ndarray:
    centred = features - features.mean(axis=0)
    return centred @ principal_axes(centred, width)


def _best_averaging(
    tissue: Features, members: np.ndarray, width: int, rng: np.random.Generator
) -> int:
    """The rounds with which a plain mixture best keeps the search's domains.

    With too few it splits a large domain along chance clumps of a type; with too many it loses
    the thin ones.
    """
    some, features, kept = rng.permutation(len(tissue))[:20_000], tissue.components, []
    for more in np.diff(_ROUNDS, prepend=0).tolist():
        features = tissue.smoothed(features, more)
        fitted = TiedMixture(_pca_scores(features[some], width)).em(members[some], 60)
        kept.append((fitted * members[some]).sum())
    return _ROUNDS[np.argmax(kept)]


def _are_features(data: Prepared) -> bool:
    """Whether X is a few continuous columns. Scaled counts show by how often they are lowest."""
    if data.normalise != "none" or data.is_counts or not 0 < len(data.genes) <= MOST_FEATURES:
        return False
    values = data.dense()
    return bool(np.median(np.sum(values == values.min(axis=0), axis=0)) <= 1 + 0.02 * len(data))


def _has_types(tissue: Features, domains: np.ndarray, rng: np.random.Generator) -> bool:
    """Whether cells' own features show types: clusters that are many, or that interleave."""
    from sklearn.metrics import adjusted_rand_score

    count, some = domains.max() + 1, rng.permutation(len(tissue))[:6000]
    if len(some) < 20 * count + 20:
        return False
    fitted, withheld = tissue.components[some[::2]], tissue.components[some[1::2]]

    def best(count: int) -> tuple[float, Any]:
        models = [_gaussian_mixture(fitted, count, kind, rng) for kind in ("tied", "full")]
        return max(((model.score(withheld), model) for model in models), key=lambda x: x[0])

    score, model = best(count)
    if adjusted_rand_score(model.predict(tissue.components[some]), domains[some]) > 0.5:
        return False
    if best(3 * count + 3)[0] > score + 0.1:
        return True
    members = one_hot(model.predict(tissue.components), count)
    chance = np.square(members.mean(axis=0)).sum()
    agreement = (members * (tissue.wide @ members)).sum() / len(members)
    if agreement - chance >= _LEAST_KAPPA * (1 - chance):
        return False
    put_right(
        "interleaved_features",
        f"Neighbours share a cluster of the features {agreement:.0%} of the time, against "
        f"{chance:.0%} by chance. Such clusters are no regions, so the features are averaged over "
        "neighbours; --averaging 0 gives the clusters themselves.",
    )
    return True


def _gaussian_mixture(
    features: np.ndarray, count: int, covariance: str, rng: np.random.Generator
) -> Any:
    """scikit-learn's Gaussian mixture, fitted to some of the rows."""
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.mixture import GaussianMixture

    seed = int(rng.integers(2**31))
    model = GaussianMixture(
        count, covariance_type=covariance, n_init=3, reg_covar=1e-3, random_state=seed
    )
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        return model.fit(features[rng.permutation(len(features))[:5000]])


def _connect_islands(graph: csr_matrix, data: Prepared) -> csr_matrix:
    """Tie each island to its sample's largest piece, or its CAR effects would float freely."""
    from scipy.sparse.csgraph import connected_components

    piece = connected_components(graph, directed=False)[1]
    ties = [np.empty((2, 0), np.intp)]
    for members in data.members:
        in_main = piece[members] == np.bincount(piece[members]).argmax()
        main, rest = members[in_main], members[~in_main]
        distances, nearest = kd_tree(data.positions[main]).query(data.positions[rest])
        order = np.argsort(distances)
        closest = order[np.unique(piece[rest[order]], return_index=True)[1]]
        ties.append(np.array([rest[closest], main[nearest[closest]]]))
    first, second = np.hstack(ties)
    return undirected(graph + csr_matrix((np.ones(len(first)), (first, second)), graph.shape))
