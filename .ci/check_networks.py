"""Check that an install without torch holds the shipped models, and that both methods run."""

from importlib.util import find_spec
from pathlib import Path

import numpy as np

import napari_stx as stx
from napari_stx.numerics.networks.runtime import read_network

assert find_spec("torch") is None, "torch is installed, so this would prove nothing"
source = Path(__file__).parents[1] / "src" / "napari_stx"
installed = Path(stx.__file__).parent
assert installed != source, "this is the checkout, and no install"
models = [path.relative_to(source) for path in source.rglob("*.onnx")]
assert models and all(
    (installed / one).read_bytes() == (source / one).read_bytes() for one in models
)

made = stx.simulate.experiment(192, code="smfish", genes=2)
f1 = made.score(stx.predict_spots(made.aligned, made.codebook)).f1
stain = made.images.tiles[0].raw(made.images.with_role("nuclei")[0])[0]
nuclei = np.asarray(stx.predict_nuclei(stain).nuclei).max()
assert f1 > 0.5 and nuclei > 0, (f1, nuclei)

# A user's own model is read with onnx, which the shipped ones do without.
(spots,) = installed.rglob("spots.onnx")
assert read_network(spots, "spots").period
print(f"{len(models)} models run without torch: {nuclei} nuclei, and spots with an F1 of {f1:.2f}")
