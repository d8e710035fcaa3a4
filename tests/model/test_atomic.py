import errno
import os
import time
from pathlib import Path

import pytest

from napari_stx.model.atomic import PARTIAL, replace, replacing
from napari_stx.model.errors import InputError


@pytest.fixture(autouse=True)
def waits(monkeypatch):
    waits = []
    monkeypatch.setattr(time, "sleep", waits.append)
    return waits


@pytest.fixture
def refuse(monkeypatch):
    """Make `os.replace` fail, as on Windows, whenever ``when(source, target)`` holds."""
    real = os.replace

    def install(when, error=errno.EACCES):
        def refusing(source, target):
            if when(Path(source), Path(target)):
                raise OSError(error, os.strerror(error))
            real(source, target)

        monkeypatch.setattr(os, "replace", refusing)

    return install


@pytest.fixture(params=["file", "folder"])
def write(request):
    def write(path, text):
        if request.param == "folder":
            path.mkdir()
            path /= text
        path.write_text(text)

    return write


@pytest.fixture
def target(tmp_path, write):
    write(tmp_path / "result", "old")
    return tmp_path / "result"


def beside(path):
    return [entry.name for entry in path.parent.iterdir()]


def read(path):
    return "".join(map(read, path.iterdir())) if path.is_dir() else path.read_text()


def test_the_new_version_takes_the_place_of_the_old(target, write, waits):
    with replacing(target) as partial:
        write(partial, "new")
        assert read(target) == "old"
    assert (read(target), beside(target), waits) == ("new", ["result"], [])


def test_a_failed_write_leaves_the_old_version_alone(target, write):
    with pytest.raises(KeyboardInterrupt), replacing(target) as partial:
        write(partial, "new")
        raise KeyboardInterrupt
    assert (read(target), beside(target)) == ("old", ["result"])


def test_a_brief_refusal_is_waited_out(target, write, refuse, waits):
    refuse(lambda *_: len(waits) < 3)
    with replacing(target) as partial:
        write(partial, "new")
    assert (read(target), beside(target), len(waits)) == ("new", ["result"], 3)


@pytest.mark.parametrize("held", ["old", "new"])
def test_a_lasting_refusal_is_explained_and_loses_nothing(target, write, refuse, waits, held):
    with pytest.raises(InputError, match="close any program") as caught, replacing(target) as new:
        write(new, "new")
        refuse(lambda *paths: (target if held == "old" else new) in paths)
    assert isinstance(caught.value, PermissionError)
    assert str(new) in str(caught.value)
    assert (read(target), read(new)) == ("old", "new")
    assert 5 < sum(waits) <= 10


def test_a_folder_that_cannot_be_put_back_is_named(tmp_path, refuse):
    for name in ("old", "new"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "file").write_text(name)
    refuse(lambda _, target: target == tmp_path / "old")
    with pytest.raises(InputError) as caught:
        replace(tmp_path / "new", tmp_path / "old")
    [kept] = tmp_path.glob(f"{PARTIAL}*")
    assert str(kept) in str(caught.value)
    assert (read(kept), read(tmp_path / "new")) == ("old", "new")


def test_other_errors_are_not_retried(target, write, refuse, waits):
    with pytest.raises(OSError, match=os.strerror(errno.ENOSPC)), replacing(target) as new:
        write(new, "new")
        refuse(lambda source, _: source == new, errno.ENOSPC)
    assert (read(target), beside(target), waits) == ("old", ["result"], [])
