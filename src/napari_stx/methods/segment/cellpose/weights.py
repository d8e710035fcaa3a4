"""Finding, fetching and checking Cellpose's weights before Cellpose sees them.

Left to itself, Cellpose replaces a model that it cannot find with its default, and its downloader
turns off certificate checks for the whole process. So it is only ever given a checked file.
"""

from __future__ import annotations

import shutil
import urllib.request
from http.client import HTTPException
from importlib.metadata import version
from pathlib import Path

from napari_stx.model.atomic import replacing
from napari_stx.model.errors import InputError
from napari_stx.model.work import progress

VERSION_3_URL = "https://www.cellpose.org/models"
VERSION_4_REPOSITORY = "mouseland/cellpose-sam"


def major_version() -> int:
    """That of the installed Cellpose."""
    return int(version("cellpose").split(".")[0])


def find_weights(model: str) -> Path:
    """The file of a model, given by one of Cellpose's names or by its path."""
    from cellpose import models

    if model in models.MODEL_NAMES:
        name = f"{model}torch_0" if model in ("cyto", "cyto2", "nuclei") else model
        path = models.MODEL_DIR / name
        return path if path.is_file() else _download(name, path)
    for path in (Path(model).expanduser(), models.MODEL_DIR / model):
        if path.is_file():
            return path.resolve()
    raise InputError(
        f"There is no Cellpose model {model}: give a model's file, or one of "
        f"{', '.join(dict.fromkeys(models.MODEL_NAMES))}."
    )


def check_weights(path: Path) -> None:
    """Refuse a file that holds anything but weights for the installed Cellpose."""
    import torch

    # Before 2.6, a crafted file could run code even when only weights were asked for.
    if torch.__version__ < "2.6":
        raise InputError(
            f"PyTorch {torch.__version__} cannot load {path} safely: "
            'upgrade it with `pip install "torch>=2.6"`.'
        )
    try:
        weights = torch.load(path, map_location="meta", weights_only=True)
    except Exception:  # each kind of damage raises its own kind of error
        weights = None
    names = weights if isinstance(weights, dict) else {}
    made_for = 4 if "W2" in names else 3 if "output.2.weight" in names else None
    if made_for is None:
        raise InputError(
            f"{path} is not plain Cellpose weights, so it was not loaded: "
            "give the model file that Cellpose's training wrote."
        )
    if made_for != major_version():
        raise InputError(
            f"{path} is a Cellpose {made_for} model, but version {major_version()} is installed: "
            f'change to it with `pip install "cellpose=={made_for}.*"`.'
        )


def _download(name: str, path: Path) -> Path:
    progress(f"Downloading the Cellpose model {name}")
    source = f"{VERSION_3_URL}/{name}"
    try:
        if major_version() >= 4:
            source = f"https://huggingface.co/{VERSION_4_REPOSITORY}"
            from huggingface_hub import hf_hub_download

            return Path(hf_hub_download(VERSION_4_REPOSITORY, name))
        with (
            urllib.request.urlopen(source, timeout=60) as response,
            replacing(path) as target,
            target.open("wb") as file,
        ):
            shutil.copyfileobj(response, file)
            if response.length:
                raise HTTPException("the download was cut short")
        return path
    except ImportError:
        raise InputError(
            f"Downloading {name} needs huggingface_hub: run `pip install huggingface_hub`."
        ) from None
    except (OSError, HTTPException) as error:
        raise InputError(
            f"The Cellpose model {name} could not be downloaded from {source}: "
            f"check the connection, or fetch it yourself and save it as {path}."
        ) from error
