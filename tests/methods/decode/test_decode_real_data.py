from itertools import product

import numpy as np
import pytest
from planted_barcodes import decode, gene_calls, troubles
from scipy.spatial import KDTree

from napari_stx.io.open import open_data
from napari_stx.methods.register.align import register_spots
from napari_stx.model.checks import CheckFailed
from napari_stx.model.codebook import Codebook
from napari_stx.model.work import Work


def aligned(folder, **keywords):
    with Work().active():
        data = open_data(folder, **keywords)
        return register_spots(data.images, data.codebook), data.codebook


@pytest.fixture(scope="module")
def breast(real_data):
    return aligned(real_data / "images" / "iss-spacetx-9fov")


def test_each_cell_of_pyiris_holds_one_barcode(real_data):
    folder = real_data / "images" / "iss-pyiris-4cycle"
    molecules, work = decode(*aligned(folder, channels="Y5=A,FAM=T,TXR=C,Y3=G"))
    calls = gene_calls(molecules)
    places, gene = calls[["y", "x"]], calls["gene"].cat.codes.to_numpy()
    neighbours = KDTree(places).query(places, 8)[1][:, 1:]
    assert len(calls) >= 250
    assert (calls["quality"] < 0.6).mean() < 0.05  # twice as many if too few calls calibrate it
    assert ((gene[neighbours] == gene[:, None]).sum(1) >= 4).mean() >= 0.96
    assert not troubles(work)


def test_breast_tissue(breast):
    molecules, work = decode(*breast)
    counts = gene_calls(molecules)["gene"].value_counts()
    assert counts.sum() >= 950
    assert work.measured["misidentification_interval"][1] < 0.1
    assert counts.index[0] == "ACTB"
    assert set(counts.index[1:4]) == {"CTSL2", "GAPDH", "HER2"}
    assert not troubles(work)


def test_swapped_channels_stop_and_the_remedy_gives_the_clean_calls(real_data, breast):
    folder, channels = real_data / "images" / "iss-spacetx-9fov", "c3,c1,c2,c0"
    with pytest.raises(CheckFailed, match="--code-order channels=c0,c1,c2,c3") as failure:
        decode(*aligned(folder, channels=channels))
    remedy = failure.value.check.remedy
    mended, clean = (
        gene_calls(decode(*data)[0])["gene"].value_counts(sort=False)
        for data in (aligned(folder, channels=channels, **remedy.parameters), breast)
    )
    assert (mended - clean).abs().sum() < 0.1 * clean.sum()  # another channel sets the frame


def test_unused_words_named_as_genes_are_called_within_the_reported_interval(breast):
    images, book = breast
    words = np.eye(4)[list(product(range(4), repeat=4))]
    unused = words[~(words[:, None] == book.codes).all((2, 3)).any(1)]
    names = [*book.names, *(f"ZNF{i}" for i in range(40))]
    rng, rates, held = np.random.default_rng(0), [], {10: [], 20: [], 40: []}
    for _ in range(4):  # a few words draw most errors, so one draw says little
        fakes = rng.permutation(unused)[:40]
        molecules, work = decode(images, Codebook(tuple(names), np.r_[book.codes, fakes]))
        counts = gene_calls(molecules)["gene"].value_counts()[names].to_numpy()
        decoys, (low, high) = (
            counts[-40:] / counts.mean(),
            work.measured["misidentification_interval"],
        )
        for size, found in held.items():
            found += [low <= rng.permutation(decoys)[:size].mean() <= high for _ in range(50)]
        rates.append((decoys.mean(), work.measured["misidentification_rate"]))
    assert min(map(np.mean, held.values())) >= 0.9
    called, reported = np.mean(rates, axis=0)
    assert called <= min(1.3 * reported, 0.05)


def test_words_that_look_like_the_tissue_draw_few_calls(breast):
    images, book = breast
    words = np.eye(4)[[(3, 3, 3, 3), (1, 1, 1, 1), (0, 0, 0, 0), (2, 1, 1, 1), (3, 1, 1, 1)]]
    names = [f"ZNF{i}" for i in range(len(words))]
    molecules, _ = decode(images, Codebook((*book.names, *names), np.r_[book.codes, words]))
    counts = gene_calls(molecules)["gene"].value_counts()
    assert counts[names].max() <= 0.015 * counts.sum()


def test_merlin_sample(real_data):
    molecules, _ = decode(*aligned(real_data / "images" / "merfish-merlin-test"))
    genes, passed = len(gene_calls(molecules)), (molecules["rejected"] == "").sum()
    assert genes >= 50
    assert passed - genes < 0.1 * genes
