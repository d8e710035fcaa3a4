"""Reading a codebook in another order of rounds and channels than it is written in."""

from dataclasses import replace

from napari_stx.model.code_order import OrderText
from napari_stx.model.dataset import Dataset
from napari_stx.model.errors import InputError
from napari_stx.model.work import put_right


def reordered(dataset: Dataset, order: str | None) -> Dataset:
    """The data with its codebook read as `order` says, in the text of `OrderText`."""
    if not order:
        return dataset
    if dataset.images is None or dataset.codebook is None:
        raise InputError("code_order is for raw images with a codebook: leave it out.")
    text = OrderText(dataset.images.rounds, dataset.images.channels)
    images = text.read(order)
    if steps := text.describe(images):
        put_right("code_order", f"The codebook is matched to the images as given: {steps}.")
    return replace(dataset, codebook=dataset.codebook.reordered(images))
