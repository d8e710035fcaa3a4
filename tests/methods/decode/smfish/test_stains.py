"""A nuclear stain that was given as spots."""

from dataclasses import replace

import numpy as np
import pytest

from napari_stx import simulate
from napari_stx.methods.decode.smfish.spots import find_spots
from napari_stx.model.checks import CheckFailed
from napari_stx.model.work import Work


@pytest.fixture(scope="module")
def pixels():
    images = simulate.experiment(160, code="smfish").images
    shown = images.signal[0], images.with_role("nuclei")[0]
    return np.array([[images.tiles[0].raw(image) for image in shown]])


def test_an_unnamed_stain_gives_no_molecules_unless_the_user_insists(pixels):
    with Work().active() as work:
        found = find_spots(pixels)
    assert list(found["gene"].cat.categories) == ["channel 1"]
    assert len(found) > 20
    assert "2=nuclei" in work.checks[0].message
    with Work(accepted=["stain_as_spots"]).active():
        assert len(find_spots(pixels)["gene"].cat.categories) == 2


def test_a_stain_alone_stops(pixels):
    with pytest.raises(CheckFailed, match="like a nuclear stain"):
        find_spots(pixels[:, 1:])


def test_a_named_stain_that_has_changed_places_with_a_gene_stops():
    images = simulate.experiment(160, code="smfish", molecules_per_cell=200).aligned
    gene, stain = images.signal[-1], images.with_role("nuclei")[-1]
    stacks = images.tiles[0].stacks
    tile = replace(images.tiles[0], stacks={**stacks, gene: stacks[stain], stain: stacks[gene]})
    with pytest.raises(CheckFailed, match=f"{gene} shows nuclei"):
        find_spots(replace(images, tiles=(tile,)))
