"""An Image layer that is displayed from drafts, while its `data` gives the true pixels."""

from __future__ import annotations

from typing import Any

from napari.layers import Image

from napari_stx.gui.layers.pyramid import Level


class DraftImage(Image):
    """For the levels of a `Pyramid`, so that slicing never waits for the disk.

    napari has no public way to tell slicing from other readers of `data`. If it drops the two
    methods overridden here, slicing gets the true pixels too: slower, but right.
    """

    _type_string = "image"

    def _get_layer_slicing_state(self, *args: Any, **kwargs: Any) -> Any:
        state: Any = super()._get_layer_slicing_state(*args, **kwargs)
        request = state._slice_request_class  # synchronous and asynchronous slicing both make one
        state._slice_request_class = lambda **fields: request(
            **{name: one.draft if isinstance(one, Level) else one for name, one in fields.items()}
        )
        return state

    def _reset_thumbnail_level_data(self) -> None:
        super()._reset_thumbnail_level_data()
        self._level_materializer = None  # it would read the whole slide for a thumbnail
