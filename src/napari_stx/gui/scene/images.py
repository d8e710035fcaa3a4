"""Putting pictures on the shelf, and fetching their pixels in the background."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial

from napari.layers import Layer
from qtpy.QtCore import QObject, QTimer

from napari_stx.gui.layers.pictures import Picture
from napari_stx.gui.layers.pyramid import Key, Level, Pyramid
from napari_stx.gui.scene.manager import LayerManager
from napari_stx.gui.worker import SerialWorker


class PictureLayers:
    """Groups of pictures, such as the raw images or the maps, each replaced as a whole."""

    def __init__(
        self, manager: LayerManager, parent: QObject, on_error: Callable[[BaseException], None]
    ) -> None:
        self._manager, self._on_error = manager, on_error
        self._groups: dict[str, list[str]] = {}
        self._pyramids: dict[str, Pyramid] = {}
        self._unreadable: set[tuple[Pyramid, Key]] = set()
        self._arrived: set[str] = set()
        self._worker = SerialWorker(on_error)
        self._fetch, self._redraw = QTimer(parent), QTimer(parent)
        for timer, slot, wait in ((self._fetch, self._next, 0), (self._redraw, self._refresh, 150)):
            timer.setSingleShot(True)
            timer.setInterval(wait)
            timer.timeout.connect(slot)

    @property
    def is_idle(self) -> bool:
        return not (self._worker.pending or self._fetch.isActive() or self._redraw.isActive())

    def names(self, group: str) -> list[str]:
        return self._groups.get(group, [])

    def show(self, group: str, pictures: Iterable[Picture]) -> None:
        """Make a group's layers those of these pictures."""
        wanted = {picture.name: picture for picture in pictures}
        gone = set(self.names(group)) - set(wanted)
        self._manager.remove(*gone)
        for name in gone:
            self._pyramids.pop(name, None)
        self._groups[group] = list(wanted)
        for name, picture in wanted.items():
            data = picture.options["data"]
            finest = data[0] if isinstance(data, list) else data
            if isinstance(finest, Level):
                self._pyramids[name] = finest.pyramid
                finest.pyramid.on_want = self._fetch.start
            self._manager.put(name, picture.kind, picture.role, picture.options)

    def close(self) -> None:
        """Stop fetching. Layers that are left read their own pixels from now on."""
        for pyramid in self._pyramids.values():
            pyramid.on_want = None
        self._groups, self._pyramids, self._unreadable = {}, {}, set()

    def _shown(self) -> list[tuple[str, Layer, Pyramid]]:
        layers = self._manager.layers()
        return [
            (name, layers[name], pyramid)
            for name, pyramid in self._pyramids.items()
            if name in layers and layers[name].visible
        ]

    def _next(self) -> None:
        if self._worker.pending:
            return
        shown = self._shown()
        queues = [(n, p, p.wanted.get(layer.data_level, [])) for n, layer, p in shown]
        queues += [(n, p, p.wanted.get(p.count - 1, [])) for n, _, p in shown]
        queues += [("", p, p.ahead) for _, _, p in shown]
        for name, pyramid, keys in queues:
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
        if not self._pyramids:
            return
        if name:
            self._arrived.add(name)
            if not self._redraw.isActive():
                self._redraw.start()
        self._next()

    def _failed(self, pyramid: Pyramid, key: Key, error: BaseException) -> None:
        if pyramid in self._pyramids.values():
            self._unreadable.add((pyramid, key))
            self._on_error(error)
            self._next()

    def _refresh(self) -> None:
        arrived, self._arrived = self._arrived, set()
        for name, layer in self._manager.layers().items():
            pyramid = self._pyramids.get(name)
            if name not in arrived or pyramid is None:
                continue
            # napari keeps the coarsest level of a flat image until it is given data anew.
            if layer.ndim == 2 and layer.multiscale and pyramid.was_drafted:
                pyramid.was_drafted = False
                layer.data = list(layer.data)
            else:
                layer.refresh(extent=False)
