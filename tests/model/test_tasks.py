import threading
import time
from contextlib import ExitStack

import numpy as np
import pytest

from napari_stx.model.atomic import replacing
from napari_stx.model.errors import Cancelled, InputError
from napari_stx.model.tasks import chunk_side, run_tasks
from napari_stx.model.work import Work, record, waiting, warn

CALLS = []


def square(number):
    CALLS.append(number)
    if number < 0:
        raise InputError("negative")
    return {"value": np.array(number**2)}


def thread_of(_):
    time.sleep(0.02)
    return {"thread": np.array(threading.get_ident())}


@pytest.fixture(autouse=True)
def _forget():
    CALLS.clear()


def squares(numbers):
    return [int(one["value"]) for one in run_tasks(square, [(n,) for n in numbers], "Squaring")]


def test_results_keep_the_order_of_the_jobs_and_report_progress():
    seen = []
    with Work(workers=3, on_progress=lambda *step: seen.append(step)).active():
        assert squares(range(20)) == [n**2 for n in range(20)]
    assert seen == [("Squaring", done, 20) for done in range(21)]


def test_only_changed_jobs_run_again(tmp_path):
    with Work(checkpoints=tmp_path).active():
        squares([1, 2, 3])
        CALLS.clear()
        assert squares([1, 5, 3]) == [1, 25, 9]
    assert CALLS == [5]


def test_a_failed_job_loses_no_finished_one(tmp_path):
    with Work(workers=1, checkpoints=tmp_path).active():
        with pytest.raises(InputError):
            squares([1, 2, -1, 3, 4])
        finished = set(CALLS) - {-1}
        CALLS.clear()
        squares([1, 2, 3, 4])
    assert finished
    assert set(CALLS) == {1, 2, 3, 4} - finished


def test_cancelling_stops_the_remaining_jobs():
    work = Work(workers=1)
    work.on_progress = lambda label, done, total: done == 2 and work.cancel.set()
    with work.active(), pytest.raises(Cancelled):
        squares(range(50))
    assert len(CALLS) <= 3


def test_memory_limits_workers_and_chunks_but_workers_do_not_change_chunks():
    with Work(workers=4, memory=2**30).active():
        outputs = run_tasks(thread_of, [(n,) for n in range(6)], "", task_bytes=2**29)
        small = chunk_side(2000)
    assert len({int(one["thread"]) for one in outputs}) == 1
    with Work(workers=1, memory=2**30).active():
        assert chunk_side(2000) == small == 256
    with Work(memory=2**35).active():
        assert chunk_side(2000) == 1024


def test_a_checkpoint_gives_back_every_kind_of_array_in_order(tmp_path):
    arrays = {
        "labels": np.arange(10**5).reshape(100, -1).T,
        "none": np.zeros((0, 3), np.float32),
        "names": np.array(["Sst", "Gad1"]),
        "blank": np.array(""),
        "values": np.linspace(0, 1, 10**5),
        "one": np.array(True),
        "turned": np.arange(6).reshape(2, 3).T,
    }
    with Work(checkpoints=tmp_path).active():
        (stored,) = run_tasks(dict, [(arrays,)], "")
    assert list(stored) == list(arrays)
    for name, array in arrays.items():
        np.testing.assert_array_equal(stored[name], array, strict=name != "blank")


def test_libraries_keep_to_the_workers_and_get_their_threads_back():
    import cv2

    def threads(_):
        waiting("Compiling")
        return {"count": cv2.getNumThreads()}

    usual, heard = cv2.getNumThreads(), []
    cv2.setNumThreads(4)
    try:
        with Work(workers=2, on_wait=heard.append).active():
            assert [int(one["count"]) for one in run_tasks(threads, [(1,), (2,)], "")] == [1, 1]
            assert cv2.getNumThreads() == 2
        assert cv2.getNumThreads() == 4
    finally:
        cv2.setNumThreads(usual)
    assert heard == ["Compiling"] * 2


def test_a_cache_that_napari_registers_skips_no_task():
    from dask.cache import Cache

    pytest.importorskip("cachey")
    with Cache(1e6):
        assert (squares([1, 2]), squares([3, 4])) == ([1, 4], [9, 16])


def test_a_failed_write_leaves_the_old_file_and_no_litter(tmp_path):
    path = tmp_path / "table.csv"
    path.write_text("old")
    with pytest.raises(OSError, match="full"), replacing(path) as target:
        target.write_text("half")
        raise OSError("full")
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("table.csv", "old")]


def test_findings_are_plain_values_and_warnings_are_never_lost():
    with Work().active() as work:
        record(gains=np.ones((1, 2)), count=np.int64(3))
        warn("Look.")
    assert (work.measured, work.warnings) == ({"gains": [[1, 1]], "count": 3}, ["Look."])
    with pytest.warns(UserWarning, match="Look"):
        warn("Look.")


@pytest.mark.parametrize("where", ["threads", "checkpoints", "cluster"])
def test_what_tasks_warn_of_and_record_is_kept(where, tmp_path):
    def remark(number):  # local, so that it travels to a worker whole
        record(square=number**2)
        warn(f"Tile {number % 2} is dim.")
        return {"number": number}

    with ExitStack() as stack:
        options = {"checkpoints": tmp_path if where == "checkpoints" else None}
        if where == "cluster":
            local = {"host": "127.0.0.1", "dashboard_address": None, "n_workers": 1}
            cluster = stack.enter_context(pytest.importorskip("distributed").LocalCluster(**local))
            options["scheduler"] = cluster.scheduler_address
        for _ in range(2):
            with Work(workers=2, **options).active() as work:
                outputs = run_tasks(remark, [(3,), (2,), (1,)], "Remarking")
            assert work.warnings == ["Tile 1 is dim.", "Tile 0 is dim."]
            assert work.measured == {"square": [9, 4, 1]}
            assert [list(one) for one in outputs] == [["number"]] * 3
