import json

import numpy as np
import pytest
from io_folders import fill, findings, opened, plain, roles, write
from numpy.testing import assert_array_equal

from napari_stx.io.raw.codebook import read_codebook
from napari_stx.model.errors import InputError

CHANNELS = [[0, 1, 2], [2, 0, 0], [1, 1, 0]]
CODES = np.eye(3)[CHANNELS]
GENES = ("Actb", "Gad1", "Blank-1")
BITS = CODES.reshape(3, -1).astype(int)


def table(header, codes, separator=","):
    rows = [[gene, *map(str, code)] for gene, code in zip(GENES, codes, strict=True)]
    return "".join(separator.join(row) + "\n" for row in ([header] if header else []) + rows)


def strings(symbols):
    return [["".join(symbols[c] for c in code)] for code in CHANNELS]


SLOTS = list(np.ndindex(3, 3))
DIALECTS = {
    "bits": table(["name", *(f"bit{i + 1}" for i in range(9))], BITS),
    "bits backwards": table(["name", *(f"bit{9 - i}" for i in range(9))], BITS[:, ::-1]),
    "readouts and ids": table(
        ["name", "id", *(f"RS00{90 - i}" for i in range(9))], [["ENST1", *b] for b in BITS]
    ),
    "bits with no header": table(None, BITS.astype(float)),
    "r0c0": table(["", *(f"r{r}c{c}" for r, c in SLOTS)], BITS),
    "channel by channel": table(
        ["Gene", *(f"round{r + 1}_ch{c + 1}" for c, r in SLOTS)],
        CODES.transpose(0, 2, 1).reshape(3, -1).astype(int),
        ";",
    ),
    "older MERFISH": "version, 1\ncodebook_name, x\nbit_names, "
    + ", ".join(f"RS{i}" for i in range(9))
    + "\n"
    + table(["name", "id", "barcode"], [["", "".join(map(str, b))] for b in BITS], ", "),
    "letters": table(["gene", "code"], strings("ACG")),
    "small letters, no header": table(None, strings("acg"), "\t"),
    "letters first": "".join(f"{c} {g}\n" for g, (c,) in zip(GENES, strings("ACG"), strict=True)),
    "digits from 0": "\ufeff" + table(None, strings("012")),
    "digits from 1": "Panel of May\n\n" + table(["Gene", "Barcode"], strings("123"), ";"),
    "column per round from 0": table(["gene", "1", "2", "3"], CHANNELS),
    "rounds out of order": table(["gene", "r3", "r1", "r2"], np.roll(CHANNELS, 1, axis=1)),
    "channel names by round": table(
        ["gene", "round1", "round2", "round3"], [[f"ch{c + 1}" for c in code] for code in CHANNELS]
    ),
    "a row for each image": "Gene,Round,Channel\n"
    + "".join(
        f"{gene},{r + 1},ch{c + 1}\n"
        for gene, code in zip(GENES, CHANNELS, strict=True)
        for r, c in enumerate(code)
    ),
    "colours for drawing": table(
        ["gene", "r1", "r2", "r3", "color"], [[*code, "red"] for code in CHANNELS]
    ),
    "digits as decimals": table(["gene", "code"], [[f"{s}.0"] for (s,) in strings("123")]),
    "digits as formulas": table(["gene", "code"], [[f'="{s}"'] for (s,) in strings("012")]),
    "header repeated": table(["gene", "code"], strings("012")).replace("Gad1", "gene,code\nGad1"),
    "column per round from 1": table(None, np.add(CHANNELS, 1)),
}


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    return plain(tmp_path_factory.mktemp("images"), channels=3)


@pytest.mark.parametrize("dialect", DIALECTS)
def test_every_dialect_gives_the_same_codes(images, tmp_path, dialect):
    path = write(tmp_path / "genes.csv", DIALECTS[dialect])
    channels = "ch1=A,ch2=C,ch3=G" if "letters" in dialect else None
    book = opened(images, codebook=path, channels=channels)[0].codebook
    assert book.names == GENES
    assert_array_equal(book.codes, CODES)


def test_spacetx_json(images, tmp_path):
    words = [[{"r": r, "c": c} for r, c in enumerate(code)] for code in CHANNELS]
    mappings = [{"target": g, "codeword": w} for g, w in zip(GENES, words, strict=True)]
    path = write(tmp_path / "genes.json", json.dumps({"mappings": mappings}))
    assert_array_equal(opened(images, codebook=path)[0].codebook.codes, CODES)


@pytest.mark.parametrize("text", ["A,103\nB,020\n", "A,032\nB,310\nC,223\nD,113\n"])
def test_a_spare_digit_is_a_dark_round(images, tmp_path, text):
    codes = opened(images, codebook=write(tmp_path / "c.csv", text))[0].codebook.codes
    assert np.flatnonzero(codes[0]).tolist() == [0, 8]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("gene,code\nA,012\nB,120\n\nC,012\n", "Rows 2 and 5 .* A and C the same code"),
        ("A,012\nB,12\nC,210\n", "Row 2 .* a code of 2, .*leading zeros"),
        ("A,ACX\nB,ACG\nC,GCA\nD,CCA\n", "uses .*X"),
        ("A,0121\nB,1200\n", "codes of 4 rounds, but the images have 3 rounds"),
        ("A,015\nB,120\n", "digits 0 to 5"),
        ("A,121\nB,212\n", "count from 0 or 1"),
        ("A,ACG\nB,GCA\n", "--channels 'ch1=\\?"),
        ("gene,b1,b2,b3,b4\nA,1,0,0,1\nB,0,1,1,0\n", "has 4 bits"),
        ("gene,r1c1,r1c2,r2c1,r2c2\nA,1,0,0,1\nB,0,1,1,0\n", "2 rounds of 2 channels"),
        ("gene,b1,b2,b3\nA,1,0,1\nB,0,,1\nC,1,1,0\n", "Row 3 .* an empty cell"),
        ("A,1,?,2\nB,2,3,1\nC,1,1,3\n", "Row 1 .* '\\?'"),
        ("b1,b2,b3\n1,0,1\n0,1,1\n", "no names"),
        ("gene,code\n", "no codes"),
        ("", "is empty"),
    ],
)
def test_a_faulty_or_unfit_codebook_is_refused(images, tmp_path, text, message):
    with pytest.raises(InputError, match=message) as refused:
        opened(images, codebook=write(tmp_path / "genes.csv", text))
    assert "genes.csv" in str(refused.value)


def test_orders_of_channels_and_rounds(images, tmp_path):
    for dialect in ("bits", "channel by channel", "digits from 0"):
        path = write(tmp_path / "genes.csv", DIALECTS[dialect])
        dataset, _ = opened(images, codebook=path, channels="ch3,ch1,ch2", rounds="2,3,1")
        assert dataset.images.signal[:2] == (("2", "ch3", "signal"), ("2", "ch1", "signal"))
        assert_array_equal(dataset.codebook.codes, CODES)
    dataset, _ = opened(images, codebook=path, rounds="1,-,3")
    assert_array_equal(dataset.codebook.codes, CODES[:, ::2])
    assert len(dataset.images.images) == 6


def test_a_table_of_single_genes_may_leave_images_out(images, tmp_path):
    text = "gene,round,channel\nActb,1,ch2\nDIC1,3,ch1\nDAPI,1,ch4\n"
    table = write(tmp_path / "genes.csv", text)
    dataset, checks = findings(images, "unused_images", codebook=table)
    assert dataset.codebook.names == ("Actb", "DIC1")
    assert np.argwhere(dataset.codebook.codes).tolist() == [[0, 0, 1], [1, 2, 0]]
    assert "no gene for round 1 ch1; round 1 ch3" in checks[0].message


def test_genes_named_like_a_header_are_kept(tmp_path):
    path = write(tmp_path / "genes.csv", "Actb,ACG\nseq,GCA\nVim,TAG\nSst,CCA\n")
    assert read_codebook(path).names == ("Actb", "seq", "Vim", "Sst")


def test_barcoded_rounds_beside_rounds_of_single_genes(tmp_path):
    write(plain(tmp_path, rounds=4, channels=3) / "codebook.csv", DIALECTS["letters"])
    book = opened(tmp_path, channels="round4/ch3=Sst,ch1=A,ch2=C,ch3=G")[0].codebook
    assert book.names == (*GENES, "Sst")
    assert_array_equal(book.codes[:3, :3], CODES)
    assert np.argwhere(book.codes[:, 3]).tolist() == [[3, 2]]


def test_genes_for_single_images(images):
    book = opened(images, channels="round2/ch1=Actb,ch2=ignore,ch3=ignore")[0].codebook
    assert book.names == ("round 1 ch1", "Actb", "round 3 ch1")
    assert not book.is_barcoded
    with pytest.raises(InputError, match="'Cy9', which the images lack: use ch1, ch2, ch3"):
        opened(images, channels="Cy9=A")
    with pytest.raises(InputError, match="no codebook was found"):
        opened(images, channels="A,C,G")


@pytest.mark.parametrize(
    "text",
    [
        "nCycles,nChannel,DAPI,Cy5,AF488,Cy3,Cy7\n3,5,nuclei,A,C,G,anchor\n",
        "Dyes\n\nBase;Dye\nnuclei;dapi\nA;CY5\nC;Alexa 488\nG;Cy3\nanchor;Cy7\n",
    ],
)
def test_a_channel_table_is_found(tmp_path, text):
    dyes = ["Cy5", "Alexa_488", "Cy3", "Cy7", "DAPI"]
    fill(tmp_path, lambda t, r, c, z: f"c0{r + 1}_{dyes[c]}.tif", channels=5)
    write(tmp_path / "taglist.csv", DIALECTS["letters"])
    write(tmp_path / "channel_info.csv", text)
    dataset, _ = opened(tmp_path)
    assert roles(dataset)["Cy7"] == "anchor"
    order = [dataset.images.channels.index(dye) for dye in dyes[:3]]
    assert_array_equal(dataset.codebook.codes[..., order], CODES)


def test_a_codebook_is_found_by_its_content_and_two_are_asked_about(tmp_path):
    write(plain(tmp_path, channels=3) / "panel.txt", DIALECTS["bits"])
    assert opened(tmp_path)[0].codebook.names == GENES
    write(tmp_path / "other.txt", DIALECTS["bits"].replace("Actb", "Vim"))
    with pytest.raises(InputError, match="both fit"):
        opened(tmp_path)


REAL = {
    "barseq-zador/HTNA24.codebook_geneseq.tsv": ("Calb1", (111, 7)),
    "barseq-zador/HTNA24.codebook_hyb.tsv": ("Slc17a7", (3, 1)),
    "barseq-znamlab/codebook_83gene_pool.csv": ("Aldoc", (83, 7)),
    "barseq-znamlab/codebook_88_20230216.csv": ("Aldoc", (88, 7)),
    "coppafish/codebook_73g.txt": ("Aldoc", (73, 7)),
    "dartfish/HLK2021_kidney_codebook.json": ("PDGFRB_0000112", (840, 7, 3)),
    "dartfish/HLK21_barcodes+15empty.txt": ("A2M", (315, 7)),
    "merlin-mop/M1_codebook.csv": ("1700022I11Rik", (252, 22)),
    "merlin-mop/human_M1_codebook.csv": ("Blank-1", (270, 22)),
    "moldia-iss2025/codebook_organoid_mock.csv": ("AAAAA", (3125, 5)),
    "moldia-taglist/ID_NatMeth.csv": ("HER2", (39, 4)),
    "ops-feldman/barcodes.csv": ("CAAGGAGGACGGCAACATCC", (40, 12)),
    "spacetx-issnf/codebook.json": ("Adra1b", (60, 4, 4)),
    "spacetx-starfish/codebook.json": ("SCUBE2", (3, 2, 2)),
    "spacetx-starfish/codebook_diagonal.json": ("SCUBE2", (3, 1, 3)),
    "spacetx-starfish/codebook_diagonal_inferred_value.json": ("SCUBE2", (3, 1, 3)),
}


def test_real_codebooks(real_data):
    found = {name: read_codebook(real_data / "codebooks" / name) for name in REAL}
    assert {name: (one.names[0], one.values.shape) for name, one in found.items()} == REAL
    with pytest.raises(InputError, match="is a data organization table"):
        read_codebook(real_data / "codebooks/merlin-mop/20220203-M1_22bits.csv")
    with pytest.raises(InputError, match="not a SpaceTx codebook"):
        read_codebook(real_data / "codebooks/spacetx-issnf/experiment_metadata.json")


def test_an_unfit_codebook_is_refused_whatever_it_is_called(tmp_path):
    write(plain(tmp_path) / "panel.txt", DIALECTS["bits"])
    with pytest.raises(InputError, match=r"panel\.txt has 9 bits"):
        opened(tmp_path)
