"""Lessons and taught models belong to the project, wherever it goes."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tifffile

import napari_stx as stx
from napari_stx.cli import main
from napari_stx.model.errors import Cancelled
from napari_stx.numerics.networks.runtime import read_network

pytest.importorskip("torch")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

REGION = (3.05, 2.05, 30.05, 29.05)


def slide(folder, seed=0):
    return stx.simulate.experiment(160, code="smfish", genes=2, seed=seed).write(folder)


def model_of(project, stage="segment"):
    return Path(project.status(stage).wanted.parameters["model"])


@pytest.fixture(scope="module", autouse=True)
def one_worker():
    with stx.Work(workers=1).active():
        yield


@pytest.fixture(scope="module")
def taught(tmp_path_factory):
    folder = tmp_path_factory.mktemp("taught")
    project = stx.run(slide(folder / "raw"), folder / "project", until="assign")
    project.teach(project.lesson("nuclei", REGION), steps=2)
    return project


@pytest.fixture
def project(taught, tmp_path):
    return stx.open_project(shutil.copytree(taught.folder, tmp_path / "copy"))


def test_the_step_and_what_follows_it_run_with_the_model(taught):
    (lesson,) = taught.lessons
    assert lesson.count > 0 and lesson.marks.shape == (135, 135)
    assert taught.status("segment").record.parameters["model"] == str(model_of(taught))
    assert model_of(taught).parent == taught.folder / "models"
    assert taught.status("segment").state == taught.status("assign").state == "done"


def test_a_copy_is_current_and_uses_its_own_model(project):
    assert model_of(project).parent == project.folder / "models"
    assert project.status("segment").state == project.status("assign").state == "done"


def test_the_next_slide_keeps_a_copy_of_the_model(project, tmp_path):
    recipe = project.folder / "recipe.yaml"
    stx.run(slide(tmp_path / "raw", 1), tmp_path / "next", recipe=recipe, until="segment")
    shutil.rmtree(project.folder)
    following = stx.open_project(tmp_path / "next")
    assert model_of(following).is_file() and following.status("segment").state == "done"


def test_cancelling_keeps_the_lesson_and_the_model_in_use(project):
    before, lesson = model_of(project), project.lesson("nuclei", (0, 0, 20, 20))
    lesson.marks[40:50, 40:50] = 99
    work = stx.Work(workers=1)
    work.on_progress = lambda label, *_: label == "Training" and work.cancel.set()
    with pytest.raises(Cancelled), work.active():
        project.teach(lesson)
    reopened = stx.open_project(project.folder)
    assert np.array_equal(reopened.lesson("nuclei", (0, 0, 20, 20)).marks, lesson.marks)
    assert len(reopened.lessons) == 2 and [*before.parent.glob("*.onnx")] == [model_of(reopened)]


def test_training_again_starts_over_and_the_shipped_model_comes_back(project):
    before = model_of(project)
    assert project.teach("nuclei", steps=2) == before
    assert main(["teach", str(project.folder), "nuclei", "--undo"]) == 0
    step = stx.open_project(project.folder).status("segment")
    assert (step.state, step.record.parameters["model"]) == ("done", None)
    assert before.is_file() and len(project.lessons) == 1


def test_a_wrong_lesson_or_model_changes_nothing(project, tmp_path):
    (lesson,), before = project.lessons, model_of(project)
    with pytest.raises(stx.InputError, match="region's shape"):
        project.teach(replace(lesson, marks=lesson.marks[:9]))
    with pytest.raises(stx.InputError, match="The seed cannot be -1"):
        project.teach(replace(lesson, marks=lesson.marks[::-1]), seed=-1)
    with pytest.raises(stx.InputError, match="next to nothing"):
        project.lesson("nuclei", (900, 900, 990, 990))
    with pytest.raises(stx.InputError, match="not a model of spots"):
        project.use_model("spots", before)
    assert np.array_equal(project.lessons[0].marks, lesson.marks)
    assert "model" not in stx.open_project(project.folder).recipe.step("decode").parameters
    (project.folder / "lessons" / lesson.name).write_bytes(b"cut short")
    with pytest.raises(stx.InputError, match="is damaged"):
        project.teach("nuclei")


def test_a_lesson_stays_on_its_pixels_when_they_get_another_size(project):
    (before,) = project.lessons
    project = stx.run(out=project.folder, pixel_size=0.4, until="register")
    after = project.lesson("nuclei", np.multiply(REGION, 2))
    assert after.name == before.name and np.array_equal(after.marks, before.marks)


def test_the_command_teaches_spots_from_a_table(project, tmp_path, capsys):
    with pytest.raises(stx.InputError, match="Say which image") as refusal:
        project.lesson("spots", REGION)
    image = str(refusal.value).partition("one of ")[2].split(",")[0]
    marks = project.lesson("spots", REGION, image=image).marks
    assert len(marks) > 10
    pd.DataFrame(marks[1:, 1:], columns=["y", "x"]).to_csv(tmp_path / "spots.csv")
    words = [
        "teach",
        str(project.folder),
        "spots",
        "--image",
        image,
        "--steps",
        "2",
        "--workers",
        "1",
    ]
    words += ["--region", ",".join(map(str, REGION)), "--marks"]
    assert main([*words, str(tmp_path / "absent.csv")]) == 1
    assert main([*words, str(tmp_path / "spots.csv")]) == 0
    project = stx.open_project(project.folder)
    assert read_network(model_of(project, "decode"), "spots").facts["taught"] == "1"
    assert np.allclose(project.lesson("spots", REGION, image=image).marks, marks[1:])
    assert project.status("assign").state == "done"


def test_a_study_learns_from_one_sample_for_all_and_can_be_moved(tmp_path):
    data = [slide(tmp_path / name, seed) for seed, name in enumerate("ab")]
    study = stx.run(data, tmp_path / "study", until="segment")
    with pytest.raises(stx.InputError, match="Name the sample"):
        study.teach("nuclei")
    tifffile.imwrite(tmp_path / "labels.tif", study.lesson("nuclei", sample="b").marks)
    words = ["--sample", "b", "--marks", str(tmp_path / "labels.tif"), "--steps", "2"]
    assert main(["teach", str(study.folder), "nuclei", *words, "--workers", "1"]) == 0
    moved = stx.open_project(shutil.move(study.folder, tmp_path / "moved"))
    assert [len(one.lessons) for one in moved.samples.values()] == [0, 1]
    for name in "ab":
        for sample in (moved.samples[name], stx.open_project(moved.samples[name].folder)):
            assert model_of(sample).parent == moved.folder / "models"
            assert sample.status("segment").state == "done"
    moved.use_model("nuclei")
    for sample in moved.samples.values():
        step = sample.status("segment")
        assert (step.state, step.record.parameters["model"]) == ("done", None)
