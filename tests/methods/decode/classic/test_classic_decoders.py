from dataclasses import replace
from functools import partial
from itertools import pairwise

import networkx as nx
import numpy as np
import pytest

from napari_stx import simulate
from napari_stx.methods.decode.classic.base_calling import call_bases
from napari_stx.methods.decode.classic.graph_iss import link_spots, min_cost_paths
from napari_stx.methods.decode.classic.merlin import decode_pixels, nearest_words
from napari_stx.methods.decode.classic.per_round_maximum import per_round_maximum
from napari_stx.model.codebook import Codebook
from napari_stx.model.errors import InputError
from napari_stx.model.molecules import COLUMNS, passing
from napari_stx.model.work import Work

DECODERS = [per_round_maximum, link_spots, decode_pixels]


def sparse(size=160, **options):
    return simulate.experiment(size, molecules_per_cell=20, granules=3, hot_pixels=3, **options)


@pytest.fixture(scope="module")
def iss():
    return sparse(rounds=5, crosstalk=0.25, drift_px=1)


@pytest.mark.parametrize("filter", ["band_pass", "top_hat", "richardson_lucy"])
@pytest.mark.parametrize("decoder", DECODERS)
def test_sparse_iss_is_decoded_with_every_filter(iss, decoder, filter):
    with Work().active() as work:
        found = decoder(iss.aligned, iss.codebook, filter=filter)
    score = iss.score(found)
    assert score.precision > 0.95
    assert score.recall > 0.85
    assert score.error_um < 0.06
    assert work.measured["misidentification_rate"] <= 0.05


@pytest.mark.parametrize(
    ("decoder", "options"),
    [
        (decode_pixels, {"code": "merfish"}),
        (per_round_maximum, {"anchor": True}),
        (partial(link_spots, probability="network"), {"size": 96, "planes": 6}),
        *((decoder, {"size": 96, "planes": 6}) for decoder in DECODERS),
    ],
)
def test_other_experiments_are_decoded(decoder, options):
    sample = sparse(drift_px=1, **options)
    assert sample.score(decoder(sample.aligned, sample.codebook)).f1 > 0.88


def test_the_network_links_as_many_crowded_molecules_as_heights_do():
    sample = simulate.experiment(160, rounds=5, molecules_per_cell=150, crosstalk=0.25)
    plain, learned = (
        sample.score(link_spots(sample.aligned, sample.codebook, probability=one))
        for one in ("height", "network")
    )
    assert learned.precision > 0.95 and learned.recall > plain.recall - 0.02
    assert learned != plain and learned.error_um < 0.1


@pytest.mark.parametrize("decoder", [*DECODERS, partial(link_spots, probability="network")])
def test_a_lost_round_is_missing_and_the_others_decide(iss, decoder):
    (tile,) = iss.aligned.tiles
    stacks = {image: s * (image.round != "3") for image, s in tile.stacks.items()}
    images = replace(iss.aligned, tiles=(replace(tile, stacks=stacks),))
    assert iss.score(decoder(images, iss.codebook)).f1 > 0.85


@pytest.mark.parametrize("level", [0, 100])
@pytest.mark.parametrize("decoder", DECODERS)
def test_zeros_and_pure_noise_give_an_empty_table(iss, decoder, level):
    pixels = np.random.default_rng(0).poisson(level, (5, 4, 64, 64))
    found = passing(decoder(pixels, iss.codebook))
    assert found.empty
    assert tuple(found.columns[: len(COLUMNS)]) == COLUMNS


def test_linking_bears_rounds_that_are_not_aligned():
    sample = sparse(rounds=5, drift_px=1.2, rotation_deg=0, colour_shift_px=0)
    assert sample.score(link_spots(sample.images, sample.codebook)).f1 > 0.85


@pytest.mark.parametrize(
    ("decoder", "code"),
    [(per_round_maximum, "merfish"), (link_spots, "merfish"), (decode_pixels, "smfish")],
)
def test_a_code_that_a_decoder_cannot_read_is_refused(decoder, code):
    sample = simulate.experiment(32, code=code)
    with pytest.raises(InputError, match=r"use (matching_pursuit|predict_spots)"):
        decoder(sample.images, sample.codebook)


def test_a_tied_missing_or_dark_round_leaves_the_call_to_the_rest():
    codes = Codebook.from_letters({"a": "AAC", "b": "ACC", "c": "CCA"}, "AC").codes > 0
    for lost in (1, np.nan, 0):
        readings = codes[[2, 0]].astype(float)
        readings[:, 1] = lost
        calls = call_bases(readings, codes)
        assert calls["word"][0] == 2
        assert calls["reason"].tolist() == [0, 2]
    assert call_bases(np.array([[[1.0, 0]] * 3]), codes)["reason"] == 1


def test_codes_with_dark_rounds_are_read():
    codes = Codebook.from_letters({"a": "A-C", "b": "ACC", "c": "-CA"}, "AC").codes > 0
    calls = call_bases(codes + np.random.default_rng(0).uniform(0, 0.1, codes.shape), codes)
    assert calls["word"].tolist() == [0, 1, 2]
    assert not calls["reason"].any()


def test_one_lost_bit_of_four_lies_at_merlins_threshold():
    codes = np.array([[1, 1, 1, 1, 0, 0], [0, 0, 1, 1, 1, 1]], bool)
    traces = np.array([[0, 0, 0, 5, 5, 5], [np.nan, 2, 2, 2, 0, 0], [0, 0, 1, 1, 0, 0]], "f4")
    word, distance = nearest_words(traces, codes)
    assert word[:2].tolist() == [1, 0]
    np.testing.assert_allclose(distance, [0.5176, 0, np.inf], atol=1e-3)


@pytest.mark.parametrize("seed", range(4))
def test_the_paths_are_the_maximum_flow_of_minimum_cost(seed):
    rng = np.random.default_rng(seed)
    places = [rng.uniform(0, 10, (count, 2)) for count in rng.integers(12, 22, 4)]
    costs = [rng.uniform(0, 2, len(spots)) for spots in places]
    graph = nx.DiGraph()

    def link(start, end, cost=0.0):
        graph.add_edge(start, end, capacity=1, weight=round(1000 * cost))

    for r, spots in enumerate(places):
        for i, spot in enumerate(spots):
            link(("in", r, i), ("out", r, i), costs[r][i])
            if r == 0:
                link("source", ("in", r, i))
            if r == 3:
                link(("out", r, i), "sink")
                continue
            distances = np.linalg.norm(places[r + 1] - spot, axis=1)
            for j in np.flatnonzero(distances <= 2):
                link(("out", r, i), ("in", r + 1, j), np.log1p(distances[j]))
    flow = nx.max_flow_min_cost(graph, "source", "sink")

    paths = min_cost_paths(places, costs, 2)
    assert len(paths) == sum(flow["source"].values()) > 0
    assert all(len(set(spots)) == len(paths) for spots in paths.T)
    track = [spots[chosen] for spots, chosen in zip(places, paths.T, strict=True)]
    total = sum(np.log1p(np.linalg.norm(b - a, axis=1)).sum() for a, b in pairwise(track))
    total += sum(cost[chosen].sum() for cost, chosen in zip(costs, paths.T, strict=True))
    assert total == pytest.approx(nx.cost_of_flow(graph, flow) / 1000, abs=0.03)
