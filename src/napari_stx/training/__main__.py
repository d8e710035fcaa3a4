"""``python -m napari_stx.training MODEL LABELLED OUT``: train a shipped model afresh."""

import argparse
import sys
from pathlib import Path

from tqdm import tqdm

from napari_stx.model.errors import InputError
from napari_stx.model.work import Work
from napari_stx.training.rebuild import STEPS, rebuild


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=STEPS)
    parser.add_argument("labelled", type=Path, help="the folder of labelled sets")
    parser.add_argument("out", type=Path, help="the folder that gets MODEL.onnx")
    parser.add_argument("--steps", type=int, help="by default, as many as the shipped one had")
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    with tqdm(mininterval=2) as bar:

        def show(label: str, done: int, total: int) -> None:
            if not done:
                bar.reset(total)
                bar.set_description(label)
            bar.update(done - bar.n)

        try:
            with Work(workers=1, on_progress=show).active():
                path = rebuild(**vars(given))
        except InputError as error:
            sys.exit(f"Error: {error}")
    print(f"The model is in {path}.")


if __name__ == "__main__":
    main()
