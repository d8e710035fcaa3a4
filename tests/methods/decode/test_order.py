from itertools import combinations, permutations, product

import numpy as np
import pandas as pd
import pytest
from planted_barcodes import decode, on_a_grid, one_hot_codebook, plant

import napari_stx as stx
from napari_stx.methods.decode.order import check_order
from napari_stx.model.checks import CheckFailed
from napari_stx.model.code_order import OrderText, swapped
from napari_stx.model.codebook import Codebook
from napari_stx.simulate.codes import make_codebook

GENES = [f"G{i}" for i in range(120)]
HAMMING = make_codebook(np.random.default_rng(0), "merfish", GENES, 20, 8, 2)
PARITY = one_hot_codebook(100, 20)
TINY = Codebook.from_letters({"G0": "AAGC", "G1": "AGGC"}, "ACGT")


def names_of(book):
    _, rounds, channels = book.codes.shape
    return [f"r{i}" for i in range(rounds)], [f"c{i}" for i in range(channels)]


def heights_of(book, spots=1000):
    rng, genes = np.random.default_rng(0), book.codes[book.kinds == "gene"]
    abundance = rng.lognormal(0, 1, len(genes))
    light = genes[rng.choice(len(genes), spots, p=abundance / abundance.sum())]
    return light * rng.lognormal(0, 0.3, light.shape) + rng.normal(0, 0.1, light.shape)


def finding(heights, book):
    with stx.Work(accepted=["code_order", "codebook"]).active() as work:
        check_order(heights, book, *names_of(book))
    return work.checks[0]


def mix_ups(shape):
    usual = np.arange(np.prod(shape)).reshape(shape)
    rounds = np.arange(shape[0])
    yield from (usual[swapped(rounds, *pair)] for pair in combinations(rounds, 2))
    yield from (swapped(usual, *pair) for row in usual for pair in combinations(row, 2))
    yield from (np.roll(usual, step, 0) for step in rounds[1:])
    for step, channels in list(product((1, -1), permutations(range(shape[1]))))[1:]:
        yield usual[::step, channels]


@pytest.mark.parametrize("book", [PARITY, HAMMING], ids=["parity", "hamming"])
def test_every_mix_up_is_found_and_its_remedy_is_exact(book):
    heights, text = heights_of(book), OrderText(*names_of(book))
    assert finding(heights, book).outcome == "passed"
    for order in mix_ups(book.codes.shape[1:]):
        wrong = Codebook(book.names, book.reordered(order).codes)
        mend = text.read(finding(heights, wrong).remedy.parameters["code_order"])
        np.testing.assert_array_equal(wrong.reordered(mend).codes, book.codes)


def test_the_remedy_replaces_an_order_that_is_already_given():
    text = OrderText(*names_of(PARITY))
    written = PARITY.reordered(text.read("rounds=r1,r2,r0,r3,r4")).codes
    given = Codebook(PARITY.names, written).reordered(text.read("rounds=r4,r3,r2,r1,r0"))
    remedy = finding(heights_of(PARITY), given).remedy
    assert remedy.parameters == {"code_order": "rounds=r2,r0,r1,r3,r4"}


def test_a_swap_that_the_code_cannot_tell_is_named():
    check = finding(heights_of(TINY), TINY)
    assert check.outcome == "passed"
    assert "cannot tell whether to swap c0 and c2 in round r1" in check.message


def test_no_button_is_offered_if_two_orders_fit_and_name_the_genes_differently():
    check = finding(heights_of(TINY)[:, :, [2, 1, 0, 3]], TINY)
    assert (check.name, check.outcome, check.remedy) == ("code_order", "accepted", None)
    assert "swap channels c0 and c2" in check.message
    assert "swap rounds r0 and r2" in check.message


@pytest.mark.parametrize("value", [np.nan, 0, 1])
def test_a_failed_round_neither_stops_nor_hides_a_swap(value):
    heights = heights_of(PARITY)
    heights[:, 2] = value
    assert finding(heights, PARITY).outcome == "passed"
    assert finding(heights[:, :, [3, 1, 2, 0]], PARITY).remedy.label == "Swap channels c0 and c3"


@pytest.mark.parametrize("book", [PARITY, HAMMING], ids=["parity", "hamming"])
def test_another_panel_stops_but_an_unlisted_gene_does_not(book):
    heights = heights_of(book)
    other = np.random.default_rng(0).permuted(book.codes, axis=2)
    assert finding(heights, Codebook(book.names, other)).name == "codebook"
    heights[:300] = book.codes[0]
    assert finding(heights, Codebook(book.names[1:], book.codes[1:])).outcome == "passed"


def test_a_panel_of_the_same_words_stops():
    other = Codebook(HAMMING.names, HAMMING.codes[::-1])
    assert "blanks are as common as genes" in finding(heights_of(HAMMING), other).message


def test_the_misreadings_of_abundant_genes_are_no_other_panel():
    rng, heights = np.random.default_rng(0), heights_of(TINY, 5000)
    rows, rounds = np.arange(750), rng.integers(4, size=750)
    heights[rows, rounds] = rng.permuted(heights[rows, rounds], axis=1)
    heights[-1000:] = np.eye(4)[0]
    assert finding(heights, TINY).outcome == "passed"


def test_too_few_spots_are_no_evidence():
    assert finding(heights_of(PARITY, 5)[:, ::-1], PARITY).outcome == "not measured"


@pytest.mark.parametrize(
    "method", ["matching_pursuit", "per_round_maximum", "link_spots", "decode_pixels"]
)
def test_every_decoder_stops_before_it_decodes(method):
    places, words = on_a_grid(160, 100)
    pixels, labels = plant((160, 160), places, 100 * PARITY.codes[words]), set()
    work = stx.Work(on_progress=lambda label, *_: labels.add(label))
    with work.active(), pytest.raises(CheckFailed, match="--code-order rounds=5,4,3,2,1"):
        getattr(stx, method)(pixels[::-1], PARITY)
    assert labels == {"Sampling"}


def test_a_swap_in_one_tile_stops():
    made = stx.simulate.experiment(160, tiles=(1, 3))
    images = made.aligned
    tile, one, other = images.tiles[1], images.signal[4], images.signal[6]
    tile.stacks[one], tile.stacks[other] = tile.stacks[other], tile.stacks[one]
    with pytest.raises(CheckFailed, match=f"Tile {tile.name}, .* swap A and G in round 2. Corr"):
        decode(images, made.codebook)


def test_a_copied_round_stops():
    places, words = on_a_grid(160, 100)
    pixels = plant((160, 160), places, 100 * PARITY.codes[words])
    with pytest.raises(CheckFailed, match="Round 3 is a copy of round 2"):
        decode(pixels[[0, 1, 1, 3, 4]], PARITY)


def test_the_remedy_for_renamed_files_gives_the_clean_runs_calls(tmp_path):
    raw = stx.simulate.experiment(160).write(tmp_path / "raw")
    clean = stx.run(raw, tmp_path / "clean", until="decode").molecules
    layout = stx.open_data(raw).layout.query("round == '2' and channel in ['A', 'G']")
    one, other = (raw / name for name in layout["file"])
    pixels = one.read_bytes()
    one.write_bytes(other.read_bytes())
    other.write_bytes(pixels)
    with pytest.raises(CheckFailed, match="--code-order swap=2/A,2/G") as failure:
        stx.run(raw, tmp_path / "project", until="decode")
    remedy = failure.value.check.remedy
    assert remedy.label == "Swap A and G in round 2"
    mended = stx.run(raw, tmp_path / "project", until="decode", **remedy.parameters).molecules
    counts = [table.query("rejected == ''")["gene"].value_counts() for table in (clean, mended)]
    assert (counts[0] - counts[1]).abs().sum() <= 0.02 * counts[0].sum()


def test_the_remedy_for_a_reverse_complemented_codebook_gives_the_same_table():
    made = stx.simulate.experiment(160)
    wrong = Codebook(made.codebook.names, made.codebook.codes[:, ::-1, ::-1])
    with pytest.raises(CheckFailed) as failure:
        decode(made.aligned, wrong)
    text = OrderText(made.aligned.rounds, made.aligned.channels)
    mended = wrong.reordered(text.read(failure.value.check.remedy.parameters["code_order"]))
    tables = (decode(made.aligned, book)[0] for book in (made.codebook, mended))
    pd.testing.assert_frame_equal(*tables)
