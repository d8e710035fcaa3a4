import threading

from napari_stx.model.work import Work
from napari_stx.numerics.side_by_side import side_by_side


def test_closures_run_at_once_in_this_process_and_keep_their_order():
    both, shown = threading.Barrier(2, timeout=60), []

    def meet(item):
        both.wait()
        return [item]

    work = Work(workers=2, scheduler="not used", on_progress=lambda *told: shown.append(told))
    with work.active():
        assert side_by_side(meet, "abcd") == [["a"], ["b"], ["c"], ["d"]]
    assert not shown
