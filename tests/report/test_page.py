import shutil
from dataclasses import replace
from html.parser import HTMLParser

import cv2
import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import napari_stx
from napari_stx.model.molecule_table import MoleculeTable
from napari_stx.model.results import Curves, FittedModel, GeneTable, Graph, PairMatrix, Roles, Table
from napari_stx.report.figures import dots
from napari_stx.report.figures.canvas import new_axes
from napari_stx.report.figures.png import as_png
from napari_stx.report.figures.quality import passing_counts, seams_figure
from napari_stx.report.figures.results import result_figure
from napari_stx.report.page import _verdicts, write_report
from napari_stx.report.palette import DISTINCT, colours, gene_colours


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.text = [], [], ""
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def test_the_report_is_complete_and_self_contained(small_project):
    page = Page(write_report(small_project))
    for words in ("Registration", "Error rate", "seams", "Cells", "leiden", "moran", "numpy"):
        assert words in page.text
    assert len(page.links) >= 10
    assert all(link.startswith(("data:image/png", "#")) for link in page.links)


def test_a_studys_report_starts_with_its_samples_and_its_comparison(tmp_path):
    raw = napari_stx.simulate.study(1, 1, size=160, planes=1).write(tmp_path / "raw")
    project = napari_stx.run(raw, tmp_path / "project")
    project.set_min_intensity({"Cy3": 123}, sample="control-dish1")
    text = Page(write_report(project)).text
    order = ("Cy3 threshold", "123", "QC summary", "Compare conditions", "counted", "Recipe")
    assert sorted(order, key=text.index) == list(order)
    assert "Controls should trail" not in text and "Skipped" not in text


def test_gene_names_stay_text(small_raw, small_experiment, tmp_path):
    raw = shutil.copytree(small_raw, tmp_path / "raw")
    names = ["<b>x", "=A1", "$\\bad{$", "<script>go()</script>"]
    text = (raw / "codebook.csv").read_text()
    for old, new in zip(small_experiment.molecules.gene.value_counts().index, names, strict=False):
        text = text.replace(f"{old},", f"{new},")
    (raw / "codebook.csv").write_text(text)
    page = Page(write_report(napari_stx.run(raw, tmp_path / "project")))
    assert "<b>x" in page.text and "=A1" in page.text
    assert not {"b", "script"} & set(page.tags)


def test_the_seam_plot_shows_lost_calls(small_project):
    images, rng = small_project.images, np.random.default_rng(0)
    width = (images.tiles[1].origin[1] + 256) * 0.2
    calls = pd.DataFrame({"x": rng.uniform(0, width, 50_000), "y": rng.uniform(0, 51.2, 50_000)})
    calls = calls[abs(calls.x - width / 2) > 1.5].assign(gene="A")
    density = seams_figure(calls, images).axes[0].lines[0].get_ydata()
    assert density[0] < 0.5 * density[-1]
    assert abs(density[-1] * width * 51.2 / 50_000 - 1) < 0.15


def test_undefined_pairs_are_labelled():
    table = pd.DataFrame(
        {"first": list("aabb"), "second": list("abab"), "statistic": [1, -1, -1, np.nan]}
    )
    figure = result_figure(PairMatrix(table, label="z"))
    assert figure.axes[0].collections[0].get_offsets().tolist() == [[1, 1]]
    assert "undefined" in figure.axes[1].get_ylabel()


def test_intervals_are_drawn_with_a_panel_for_each_effect():
    table = pd.DataFrame({"domain": list("1212"), "effect": ["sex", "sex", "age", "age"]})
    table = table.assign(odds=[1.0, 0, 2, 3], low=[0.5, -1, 1, 2], high=[2.0, 1, 4, 5])
    roles = Roles(groups=["domain"], interval=("low", "high"), significant="sure", facet="effect")
    sex, age = result_figure(Table(table.assign(sure=table["low"] > 0), roles=roles)).axes
    assert (sex.get_title(), age.get_title()) == ("sex", "age")
    assert [line[:, 0].tolist() for line in age.collections[0].get_segments()] == [[1, 4], [2, 5]]
    assert age.yaxis.get_major_formatter()(1) == "Domain 2"
    assert np.allclose(sex.collections[0].get_colors(), colours(2))
    assert sex.collections[1].get_facecolors()[:, 3].tolist() == [1, 0]


def test_shares_are_stacked_in_the_colours_of_their_domains():
    table = pd.DataFrame({"first": list("aabb"), "second": ["Domain 1", "Domain 2"] * 2})
    shares = PairMatrix(table.assign(statistic=[0.25, 0.75, 0.5, 0.5]), shares=True)
    bars = result_figure(shares).axes[0].patches
    assert result_figure(replace(shares, shares=False)).axes[0].images
    assert [(bar.get_x(), bar.get_width()) for bar in bars[2:]] == [(0.25, 0.75), (0.5, 0.5)]
    assert np.allclose(bars[2].get_facecolor(), colours(2)[1])


@pytest.mark.parametrize("kind", [Table, GeneTable, PairMatrix, Curves])
def test_any_kind_of_table_is_drawn_by_its_roles(kind):
    table = pd.DataFrame({"noise": [9.0, 9], "lift": [2, 1], "target": ["ACTB", "GAPDH"]})
    axes = result_figure(kind(table, roles=Roles(genes=("target",), value="lift"))).axes[0]
    assert [bar.get_width() for bar in axes.patches] == [2, 1]
    names = axes.yaxis.get_major_formatter()
    assert "GAPDH" in names(1) and names.key_at(1)["target"] == "GAPDH"


def test_a_graph_is_drawn_with_each_edge_once_and_a_large_one_is_thinned():
    cells = napari_stx.simulate.tissue(cells=400).to_anndata()
    count, names = cells.n_obs, cells.obs_names
    chain = sparse.diags([1.0, 1.0], [1, -1], (count, count), "csr")
    lines = result_figure(Graph(chain, names[::-1]), cells).axes[0].collections[0].get_segments()
    assert len(lines) == count - 1 and np.allclose(lines[0], cells.obsm["spatial"][:2])
    complete = result_figure(Graph(sparse.csr_matrix(np.ones((count, count))), names), cells)
    assert len(complete.axes[0].collections[0].get_segments()) <= 50_000
    assert f"of {count * (count - 1) // 2:,} edges" in complete.axes[0].get_title()
    assert result_figure(Graph(chain, names)).axes[0].get_xlabel() == "neighbours"
    model = result_figure(FittedModel({"w": np.ones(3)}))
    assert model.axes[0].texts[0].get_text() == "A model of 3 parameters"


def test_colours_are_stable_and_stay_apart_without_red_or_green_cones():
    from skimage.color import deltaE_cie76, rgb2lab

    assert np.array_equal(colours(300)[:20], colours(20))
    assert np.array_equal(gene_colours(["a", "Blank-1", "b"])[[2, 0]], gene_colours(["b", "a"]))
    # Machado, Oliveira and Fernandes (2009), at full severity, on linear RGB.
    protan = [[0.152, 1.053, -0.205], [0.115, 0.786, 0.099], [-0.004, -0.048, 1.052]]
    deutan = [[0.367, 0.861, -0.228], [0.280, 0.673, 0.047], [-0.012, 0.043, 0.969]]
    for cones in (np.eye(3), protan, deutan):
        seen = np.clip(colours(len(DISTINCT))[:, :3] ** 2.2 @ np.transpose(cones), 0, 1) ** (
            1 / 2.2
        )
        lab = rgb2lab(seen)
        assert deltaE_cie76(lab[:, None], lab[None])[np.triu_indices(len(lab), 1)].min() > 10


@pytest.mark.parametrize("area", [0.6, 12])
def test_many_dots_look_as_matplotlib_would_draw_them(area, monkeypatch):
    rng = np.random.default_rng(0)
    places = rng.normal(size=(3000, 2))

    def drawn():
        figure, (axes,) = new_axes()
        dots.scatter(axes, places, area, array=places[:, 1])
        axes.invert_yaxis()
        pixels = cv2.imdecode(np.frombuffer(as_png(figure), np.uint8), cv2.IMREAD_COLOR)
        return 255 - cv2.GaussianBlur(pixels.astype(float), (0, 0), 2)

    ours = drawn()
    monkeypatch.setattr(dots, "_FEW", np.inf)
    assert np.abs(ours - (theirs := drawn())).sum() < 0.12 * theirs.sum()


def test_molecules_are_counted_over_all_parts(small_project, monkeypatch):
    monkeypatch.setattr("napari_stx.model.molecule_table.PART_ROWS", 100)
    calls = MoleculeTable.of(small_project.calls)
    assert _verdicts(calls)["calls"].sum() == len(calls) > 200
    wanted = small_project.molecules["gene"].value_counts().to_dict()
    assert passing_counts(calls).to_dict() == wanted
    spots = small_project.calls.assign(intensity=1.0, snr=1.0, cluster_size=1)
    counted = _verdicts(MoleculeTable.of(spots)).set_index("gene")["counted"]
    assert counted[counted > 0].to_dict() == {gene: n for gene, n in wanted.items() if n}


def test_quick_axes_draw_what_matplotlibs_do(monkeypatch):
    table = pd.DataFrame({"first": ["a", "$\\bad{$"] * 2, "second": list("ccdd")})
    result = PairMatrix(table.assign(statistic=[1, -1, -1, 2.0]), label="z")
    quick = as_png(result_figure(result))
    monkeypatch.setattr("napari_stx.report.figures.png.use_quick_axes", lambda figure: None)
    assert as_png(result_figure(result)) == quick
