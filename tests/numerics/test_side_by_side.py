import threading

import pytest

from napari_stx.model.errors import Cancelled
from napari_stx.model.work import Work, not_measured, record, warn
from napari_stx.numerics.side_by_side import first_found, side_by_side


def test_closures_run_at_once_in_this_process_and_keep_their_order():
    both, shown = threading.Barrier(2, timeout=60), []

    def meet(item):
        both.wait()
        return [item]

    work = Work(workers=2, scheduler="not used", on_progress=lambda *told: shown.append(told))
    with work.active():
        assert side_by_side(meet, "abcd") == [["a"], ["b"], ["c"], ["d"]]
    assert not shown


@pytest.mark.parametrize("workers", [1, 2])
def test_what_steps_say_is_heard_as_from_a_plain_loop(workers):
    def say(item):
        warn(item)
        not_measured("focus", item)
        record(last=item)

    with Work(workers=workers).active() as work:
        side_by_side(say, "abc")
    assert work.warnings == [check.message for check in work.checks] == ["a", "b", "c"]
    assert work.measured == {"last": "c"}


@pytest.mark.parametrize("workers", [1, 2])
def test_no_step_starts_after_a_cancel(workers):
    work, started = Work(workers=workers), []

    def cancel(item):
        work.cancel.set()
        started.append(item)

    with work.active(), pytest.raises(Cancelled):
        side_by_side(cancel, range(9))
    assert 1 <= len(started) <= workers


def test_the_search_for_the_first_few_goes_no_further_than_it_must():
    items = iter(range(20))
    with Work(workers=2).active():
        assert first_found(lambda n: None if n % 3 else n, items, 3, "Looking") == [0, 3, 6]
    assert next(items) == 7
