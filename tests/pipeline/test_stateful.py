"""Whatever is done in whichever order, no correction or name lands on other tissue.

Cells are known by the simulator's truth: a place is compared with the true nuclei, in the frame of
the first run.
"""

import os
import random
import shutil

import anndata
import numpy as np
import pytest
import shapely

import napari_stx as stx

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
SEEDS = range(int(os.environ.get("NAPARI_STX_WALKS", 3)))
NEAR_UM = 2.5


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    """Two finished slides, whose cells lie at nearly the same coordinates."""
    folder = tmp_path_factory.mktemp("walks")
    for seed, name in enumerate("ab"):
        options = {"tiles": (1, 2), "genes": 16, "rounds": 4, "molecules_per_cell": 40}
        raw = stx.simulate.experiment(224, seed=seed, **options).write(folder / name)
        stx.run(raw, folder / f"{name}-stx")
    return folder


def near(places, others):
    apart = np.linalg.norm(np.reshape(places, (-1, 1, 2)) - np.reshape(others, (1, -1, 2)), axis=2)
    return apart.min(1, initial=np.inf) < NEAR_UM


class Walk:
    """A user's session, beside a record of what they said of which tissue."""

    def __init__(self, first, folder, seed):
        self.rng, self.folder, self.copies = random.Random(seed), folder, 0
        self.raw = {name: shutil.copytree(first / name, folder / name) for name in "ab"}
        self.project = stx.run(self.raw["a"], shutil.copytree(first / "a-stx", folder / "project"))
        self.b = stx.run(self.raw["b"], shutil.copytree(first / "b-stx", folder / "b-stx")).folder
        self.cells = {n: stx.open_project(first / f"{n}-stx").cells.obsm["spatial"] for n in "ab"}
        self.edits = {"a": [], "b": []}
        self.names, self.archived = {}, False

    def own(self):
        """Each tissue's project."""
        projects = self.project.samples or {"": self.project}
        return {one.recipe.data[0].name[0]: one for one in projects.values()}

    def tissues(self, cells):
        by_sample = {k: v.recipe.data[0].name[0] for k, v in self.project.samples.items()}
        return (
            cells.obs["sample"].map(by_sample).to_numpy()
            if by_sample
            else np.full(cells.n_obs, "a")
        )

    def pick(self):
        return self.rng.choice(sorted(self.own().items()))

    def delete(self):
        tissue, own = self.pick()
        places = own.cells.obsm["spatial"]
        if len(places) > 8:
            x, y = self.rng.choice(list(places[near(places, self.cells[tissue])]))
            own.edit(stx.Edit("delete", [(y, x)]))
            self.edits[tissue].append((x, y))

    def draw_region(self):
        (tissue, own), left = self.pick(), self.rng.uniform(0, 60)
        own.edit(stx.Edit("name", area=(box := shapely.box(left, -9, left + 25, 99)), name="Drawn"))
        self.edits[tissue].append(box)

    def undo(self):
        tissue, own = self.pick()
        own.undo()
        self.edits[tissue] = self.edits[tissue][:-1]

    def name(self):
        self.project.apply("rename_labels", "cell_types", names="1=Alpha")
        cells = self.project.cells
        first = (cells.obs["leiden"] == "1").to_numpy()
        self.names = {
            t: cells.obsm["spatial"][first & (self.tissues(cells) == t)] for t in self.own()
        }

    def recluster(self):
        self.project.apply(
            "leiden", resolution=self.rng.uniform(0.5, 3), seed=self.rng.randrange(9)
        )

    def reassign(self):
        self.project.apply("expand", distance_um=self.rng.uniform(1, 3))

    def exclude(self):
        if not self.archived and not self.project.samples:
            tiles = self.rng.choice([["tile1_*"], ["tile2_*"], None])
            self.project = stx.run(self.raw["a"], self.project.folder, exclude=tiles)

    def add_sample(self):
        if not self.project.samples:
            self.project = stx.run([self.b, self.raw["a"]], self.project.folder)

    def copy_project(self):
        self.copies += 1
        copy = shutil.copytree(
            self.project.folder, self.folder / f"copy{self.copies}", copy_function=shutil.copyfile
        )
        shutil.rmtree(self.project.folder)
        self.project = stx.open_project(copy)

    def move_raw_data(self):
        if not self.archived:
            self.copies += 1
            moved = self.folder / f"a{self.copies}"
            shutil.copytree(self.raw["a"], moved, copy_function=shutil.copyfile)
            shutil.rmtree(self.raw["a"])
            self.project.relink(moved)
            self.raw["a"] = moved

    def archive(self):
        """Or bring back."""
        (shelf := self.folder / "archive").mkdir(exist_ok=True)
        source, target = (shelf, self.raw["a"]) if self.archived else (self.raw["a"], shelf)
        for file in list(
            source.glob("*" if self.archived else self.rng.choice(["tile2_*", "*DAPI*", "*"]))
        ):
            file.rename(target / file.name)
        self.archived = not self.archived

    def run(self):
        self.project.run()

    def check(self):
        self.project.export(self.folder / "out")
        cells = anndata.read_h5ad(self.folder / "out/cells.h5ad")
        for tissue, own in self.own().items():
            here = cells[self.tissues(cells) == tissue]
            places, expected = here.obsm["spatial"], self.cells[tissue]
            # Cells at the seam are cut differently once a tile is excluded.
            excluded = own.recipe.step("open").parameters.get("exclude") or [""]
            low, high = {"tile1_*": (48, 999), "tile2_*": (-999, 36), "": (-999, 999)}[excluded[0]]
            inside = (low < places[:, 0]) & (places[:, 0] < high)
            expected = expected[(low + 3 < expected[:, 0]) & (expected[:, 0] < high - 3)]
            gone = [one for one in self.edits[tissue] if isinstance(one, tuple)]
            assert not near(places[inside], gone).any()
            assert near(expected[~near(expected, gone)], places).all()
            assert near(places[inside], self.cells[tissue]).all()
            drawn = shapely.union_all(
                [one for one in self.edits[tissue] if not isinstance(one, tuple)]
            )
            in_region = (
                here.obs["region"] == "Drawn" if "region" in here.obs else [False] * here.n_obs
            )
            assert list(in_region) == list(shapely.contains_xy(drawn, *places.T))
            alpha = here.obs["cell_types"] == "Alpha" if self.names else np.zeros(here.n_obs, bool)
            assert list(alpha[inside]) == list(near(places[inside], self.names.get(tissue, [])))


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_session(first, tmp_path, seed):
    walk = Walk(first, tmp_path, seed)
    actions = (
        "delete delete draw_region undo name name recluster reassign exclude exclude add_sample"
    )
    actions = f"{actions} copy_project move_raw_data archive run".split()
    for action in walk.rng.sample(actions, len(actions)):
        print(action)
        getattr(walk, action)()
        walk.check()
