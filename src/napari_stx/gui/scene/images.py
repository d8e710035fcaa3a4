"""The layers of pictures, whose pixels are fetched in the background."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial

from psygnal import Signal
from qtpy.QtCore import QObject

from napari_stx.gui.layers.pictures import Picture
from napari_stx.gui.layers.pyramid import Key, Pyramid, pyramid_of
from napari_stx.gui.scene.manager import LayerManager
from napari_stx.gui.widgets import debounce
from napari_stx.gui.worker import SerialWorker
from napari_stx.report.contrast import Limits


class PictureLayers:
    """Groups of pictures, such as the raw images or the maps, each replaced as a whole."""

    projected = Signal()
    """`is_projected` has changed, or which stacks there are."""

    def __init__(
        self, manager: LayerManager, parent: QObject, on_error: Callable[[BaseException], None]
    ) -> None:
        self._manager, self._on_error = manager, on_error
        self._groups: dict[str, list[str]] = {}
        self._pyramids: dict[str, Pyramid] = {}
        self._unreadable: set[tuple[Pyramid, Key]] = set()
        self._arrived: set[str] = set()
        self.is_projected = False
        """Whether stacks of raw images are shown as maximum projections."""
        self._stacks: dict[str, Picture] = {}
        self._contrasts: dict[tuple[str, bool], Limits] = {}
        """Those that a stack's layer had as a projection, or as planes."""
        self._worker = SerialWorker(on_error)
        self._redraw = debounce(parent, self._refresh, 150)

    @property
    def is_idle(self) -> bool:
        wanted = any(keys for _, _, keys in self._queues())
        return not (wanted or self._worker.pending or self._redraw.isActive())

    @property
    def has_stacks(self) -> bool:
        return bool(self._stacks)

    def names(self, group: str) -> list[str]:
        return self._groups.get(group, [])

    def show(self, group: str, pictures: Iterable[Picture]) -> None:
        """Make a group's layers those of these pictures."""
        wanted = {picture.name: picture for picture in pictures}
        gone = set(self.names(group)) - set(wanted)
        self._manager.remove(*gone)
        for name in gone:
            self._pyramids.pop(name, None)
        for name in self.names(group):
            self._stacks.pop(name, None)
        self._groups[group] = list(wanted)
        for name, picture in wanted.items():
            if pyramid := pyramid_of(picture.options["data"]):
                self._pyramids[name] = pyramid
                # With asynchronous slicing, drafts are made on a thread of napari's.
                pyramid.on_want = self._worker.on_gui_thread(self._fetch_next)
                if picture.projected_contrast:
                    self._stacks[name], pyramid.is_projected = picture, self.is_projected
            before = self._manager.get(name)
            layer = self._manager.put(name, picture.kind, picture.role, picture.options)
            if layer is not before and name in self._stacks and self.is_projected:
                self._swap_contrast(name)
        self.projected.emit()

    def project(self, projected: bool) -> None:
        """Show stacks as maximum projections or as single planes, each in its own contrast."""
        if projected != self.is_projected:
            self.is_projected = projected
            for name in self._stacks:
                self._pyramids[name].is_projected = projected
                self._swap_contrast(name)
                self._manager.redraw(name)
            self.projected.emit()

    def after_contrast(self, then: Callable[[], None]) -> None:
        """Call something once the contrasts that are being measured have been set."""

        def done(_: None) -> None:
            then()
            self._fetch_next()

        self._worker.submit(lambda: None, done)

    def _swap_contrast(self, name: str) -> None:
        layer, projected = self._manager.get(name), self.is_projected
        picture = self._stacks[name]
        if layer is None or picture.projected_contrast is None:
            return
        self._contrasts[name, not projected] = tuple(layer.contrast_limits)

        def take(limits: Limits) -> None:
            now = self._manager.get(name)
            if now is not None and now is layer and projected == self.is_projected:
                now.contrast_limits = limits
            self._fetch_next()

        if (name, projected) in self._contrasts:
            take(self._contrasts[name, projected])
        elif projected:
            self._worker.submit(picture.projected_contrast, take)
        else:
            take(picture.options["contrast_limits"])

    def close(self) -> None:
        """Stop fetching. Layers that are left read their own pixels from now on."""
        for pyramid in self._pyramids.values():
            pyramid.on_want, pyramid.is_projected = None, False
        self._groups, self._pyramids, self._unreadable = {}, {}, set()
        self._stacks, self._contrasts, self.is_projected = {}, {}, False

    def _queues(self) -> list[tuple[str, Pyramid, list[Key]]]:
        """The blocks that visible layers want: the view, then thumbnails, then other rounds.

        A thumbnail that comes from kept overviews goes first, and stands in for the view.
        """
        layers = self._manager.layers() if self._pyramids else {}
        shown = [(n, p) for n, p in self._pyramids.items() if n in layers and layers[n].visible]
        thumbnails = [(name, p, p.wanted.get(p.count - 1, [])) for name, p in shown]
        return [
            *(one for one in thumbnails if one[1].overview and one[1].overview.is_quick),
            *((name, p, p.wanted.get(layers[name].data_level, [])) for name, p in shown),
            *thumbnails,
            *(("", p, p.ahead) for _, p in shown),
        ]

    def _fetch_next(self) -> None:
        if self._worker.pending:
            return
        for name, pyramid, keys in self._queues():
            while keys:
                key = keys.pop(0)
                if (pyramid, key) not in self._unreadable:
                    self._worker.submit(
                        partial(pyramid.fetch, key),
                        partial(self._fetched, name),
                        failed=partial(self._failed, pyramid, key),
                    )
                    return

    def _fetched(self, name: str, _: None) -> None:
        if name in self._pyramids:
            self._arrived.add(name)
            if not self._redraw.isActive():
                self._redraw.start()
        self._fetch_next()

    def _failed(self, pyramid: Pyramid, key: Key, error: BaseException) -> None:
        if pyramid in self._pyramids.values():
            self._unreadable.add((pyramid, key))
            self._on_error(error)
        self._fetch_next()

    def _refresh(self) -> None:
        arrived, self._arrived = self._arrived, set()
        for name in arrived:
            if (layer := self._manager.get(name)) is not None:
                layer.refresh(extent=False)
