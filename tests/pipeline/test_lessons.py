"""Lessons are checked, ordered and drafted, and models enter and leave steps. None needs torch."""

import os
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import tifffile

import napari_stx as stx
from napari_stx.cli import main
from napari_stx.cli.teaching import read_spots
from napari_stx.methods.segment import learned
from napari_stx.pipeline import taught_steps
from napari_stx.pipeline.entries import Step
from napari_stx.pipeline.lessons import Lesson, read_lessons, reconciled

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

REGION = (6.05, 4.05, 30.05, 29.05)
MODEL = Path(learned.__file__).with_name("nuclei.onnx")


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lessons")
    raw = stx.simulate.experiment(160, code="smfish", genes=2, cell_stain=True).write(
        folder / "raw"
    )
    return stx.run(raw, folder / "project", until="assign")


@pytest.fixture
def project(made, tmp_path):
    return stx.open_project(shutil.copytree(made.folder, tmp_path / "copy"))


def strokes(project):
    return project.lesson("cells", marks=1 + (np.array(project.masks.widest) > 0))


def files(project):
    return {path: path.read_bytes() for path in project.folder.glob("lessons/**/*.*")}


def test_a_refused_lesson_changes_nothing_and_a_replaced_one_is_set_aside(project):
    good = strokes(project)
    good.save(project.folder)
    before = files(project)
    for marks, why in ((0, "Nothing is marked"), (38, "label 38"), (1, "too few")):
        with pytest.raises(stx.InputError, match=why):
            project.teach(replace(good, marks=np.full_like(good.marks, marks)))
    with pytest.raises(stx.InputError, match="seed"):
        project.teach(project.lesson("cells", REGION), seed=-1)
    assert files(project) == before
    for _ in range(2):
        replace(good, marks=3 - good.marks).save(project.folder)
    (removed,) = project.folder.glob("lessons/removed/*")
    assert [removed.read_bytes()] == list(before.values())


def test_a_bad_lesson_is_named_and_the_command_removes_it(project, capsys):
    bad = project.lesson("cells", (0, 0, 4, 4), marks=np.full((20, 20), 38))
    bad.save(project.folder)
    with pytest.raises(stx.InputError, match=f"{bad.name}.*label 38"):
        project.teach("cells")
    words = ["teach", str(project.folder), "cells"]
    assert main([*words, "--list"]) == 0 and bad.name in capsys.readouterr().out
    assert main([*words, "--region", "0,0,4,4"]) == 1 and "--marks" in capsys.readouterr().err
    assert main([*words, "--remove", "../recipe.yaml"]) == 1
    assert main([*words, "--remove", bad.name]) == 0 and not project.lessons


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda marks: marks / 0.2, "in pixels"),
        (lambda marks: marks - (0, 16, 2), "from its corner"),
        (lambda marks: marks[:, [0, 2, 1]], "swapped"),
        (lambda marks: np.r_[marks, [[0, 1, 1]]], "1 of the"),
    ],
)
def test_spots_outside_their_region_are_refused_with_the_cause(project, change, cause):
    lesson = project.lesson("spots", (16, 2, 31, 15), image="ch1")
    with pytest.raises(stx.InputError, match=cause):
        project.teach(replace(lesson, marks=change(lesson.marks)))
    assert not project.lessons


@pytest.mark.parametrize(
    "content",
    ["y,x\n1.5,20\n", "\ufeffSpots\r\n\r\nX;Y\r\n20;1,5\r\n;\r\n", "x (px)\ty (px)\n40\t3\n"],
)
def test_a_table_of_spots_is_read_as_people_save_it(content, tmp_path):
    (path := tmp_path / "spots.csv").write_bytes(content.encode())
    assert read_spots(path, (0.5, 0.5)).tolist() == [[0, 1.5, 20]]
    with pytest.raises(stx.InputError, match="z, y, x"):
        read_spots(path, (1, 0.5, 0.5))


def test_the_later_lesson_wins_whatever_the_times_of_the_files(tmp_path):
    first = Lesson("nuclei", (0, 0, 10, 20), np.zeros((10, 20), int))
    first.marks[2:5, 2:5], first.marks[2:5, 8:13], first.marks[6:9, 15:18] = 1, 2, 3
    second = Lesson("nuclei", (0, 10, 10, 30), np.zeros((10, 20), int))
    second.marks[2:5, :4], second.marks[1:3, 6:8] = 1, 2
    for lesson, time in ((first, 2e9), (second, 1e9)):
        lesson.save(tmp_path)
        os.utime(tmp_path / "lessons" / lesson.name, (time, time))
    old, new = reconciled(read_lessons(tmp_path))
    assert np.array_equal(new.marks, second.marks) and np.unique(old.marks).tolist() == [-1, 0, 1]
    assert (old.marks[:, 10:] == -1).all()
    both = first.overlaid([second]).marks
    assert (both[2:5, 8:14] == 2).all() and not both[6:].any() and both[1, 16] > 3


def test_a_draft_has_the_corrections_of_the_lessons_that_it_overlaps(project):
    nuclei, spots = project.lesson("nuclei", REGION), project.lesson("spots", REGION, image="ch1")
    replace(nuclei, marks=0 * nuclei.marks).save(project.folder)
    replace(spots, marks=spots.marks[::2]).save(project.folder)
    wider = project.lesson("nuclei")
    assert nuclei.count and not wider.marks[31:151, 21:146].any()
    assert np.array_equal(wider.marks[:31] > 0, np.array(project.masks.nuclei)[:31] > 0)
    assert spots.holds(project.lesson("spots", image="ch1").marks).sum() == len(spots.marks[::2])


def test_tissue_that_was_never_processed_is_not_drafted_as_background(made, tmp_path):
    part = stx.run(made.recipe.data, tmp_path / "part", region=(0, 0, 32, 14), until="segment")
    assert part.lesson("nuclei").count == made.lesson("nuclei").count > 0
    counts = [one.lesson("spots", image="ch1").count for one in (part, made)]
    assert counts[0] == pytest.approx(counts[1], rel=0.1)


def test_given_masks_are_replaced_only_after_a_warning_and_come_back(made, tmp_path):
    own = np.array(made.masks.nuclei)
    tifffile.imwrite(tmp_path / "masks.tif", own * (own != 1))
    options = {"masks": tmp_path / "masks.tif", "until": "assign"}
    project = stx.run(made.recipe.data, tmp_path / "given", **options)
    assert project.lesson("nuclei").count >= own.max() - 1
    told = []
    project.use_model("nuclei", MODEL, on_step=told.append)
    assert "masks or cells that were given" in told[0].message
    assert project.cells.n_obs == own.max()
    project.use_model("nuclei")
    assert project.status("segment").spared and project.status("assign").state == "done"
    assert project.cells.n_obs == own.max() - 1


def test_teaching_cells_keeps_the_nuclei_s_model_and_the_settings_come_back(project, tmp_path):
    project.apply("watershed_cells", distance_um=4, diameter_um=7)
    before, nuclei = project.recipe.step("segment"), project.use_model("nuclei", MODEL)
    seeded = {"distance_um": 4, "nuclei_model": str(nuclei)}
    assert project.recipe.step("segment") == Step("watershed_cells", seeded)
    with pytest.warns(UserWarning, match="from watershed_cells to classify_pixels"):
        cells = project.teach(strokes(project))
    assert project.recipe.step("segment") == Step("classify_pixels", seeded | {"model": str(cells)})
    moved = stx.open_project(shutil.move(project.folder, tmp_path / "moved"))
    assert moved.status("segment").state == "done"
    moved.use_model("cells")
    assert moved.recipe.step("segment").parameters["nuclei_model"].startswith(str(moved.folder))
    moved.use_model("nuclei")
    assert moved.recipe.step("segment") == before


@pytest.mark.parametrize("start", [Step(), Step("find_nuclei", {"diameter_um": 7, "threshold": 9})])
@pytest.mark.parametrize("teaching", [("nuclei", "cells"), ("cells", "nuclei", "cells", "nuclei")])
@pytest.mark.parametrize("undoing", [("nuclei", "cells"), ("cells", "nuclei")])
def test_any_order_of_teaching_and_undoing_ends_at_the_start(start, teaching, undoing, tmp_path):
    step = start
    for number, subject in enumerate(teaching):
        taught_steps.remember(tmp_path, step, subject, model := Path(f"{subject}{number}"))
        step = taught_steps.with_model(step, subject, model)
    for subject in undoing:
        assert taught_steps.model_in_use(step, subject)
        step = taught_steps.untaught(tmp_path, step, subject)
        assert not taught_steps.model_in_use(step, subject)
    assert step == start


def test_a_damaged_model_is_neither_run_nor_copied(project, made, tmp_path):
    model = project.use_model("nuclei", MODEL)
    content = bytearray(model.read_bytes())
    content[len(content) // 2 : len(content) // 2 + 8192] = bytes(8192)
    model.write_bytes(content)
    with pytest.raises(stx.InputError, match=f"{model.name} is damaged"):
        project.run("assign")
    assert project.status("segment").state != "done"
    with pytest.raises(stx.InputError, match="is damaged"):
        stx.run(made.recipe.data, tmp_path / "next", recipe=project.folder / "recipe.yaml")
    assert not (tmp_path / "next" / "models").exists()
    (tmp_path / "cut.onnx").write_bytes(content[:9999])
    before = sorted(model.parent.iterdir())
    for bad in (model, tmp_path / "cut.onnx"):
        with pytest.raises(stx.InputError, match=bad.name):
            project.use_model("nuclei", bad)
    assert sorted(model.parent.iterdir()) == before
    project.use_model("nuclei")
    assert project.status("segment").state == "done"


def test_a_project_s_lessons_and_model_follow_it_into_a_study(project, tmp_path):
    (lesson := project.lesson("nuclei", REGION)).save(project.folder)
    model = project.use_model("nuclei", MODEL)
    other = stx.simulate.experiment(96, code="smfish", genes=2, seed=1).write(tmp_path / "other")
    stx.run([project.folder, other], tmp_path / "study", until="open")
    shutil.rmtree(project.folder)
    joined, new = stx.open_project(tmp_path / "study").samples.values()
    assert np.array_equal(joined.lessons[0].marks, lesson.marks) and not new.lessons
    assert (tmp_path / "study" / "models" / model.name).is_file()
    assert joined.status("segment").state == "done"
