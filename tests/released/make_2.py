"""Write the archive with the release bda7684: ``python make_2.py EMPTY_FOLDER format-2.zip``.

It holds a barcoded project with corrections, names and a few analyses; an smFISH project; an smFISH
study with corrections; their exports; and a study of which only one sample has been segmented.
Of the raw data, only the smFISH images are kept.
"""

import os
import shutil
import sys
from pathlib import Path

from make_1 import correct

import napari_stx as stx


def main(folder, archive):
    os.chdir(folder)
    options = {"types": 3, "molecules_per_cell": 50}
    stx.simulate.experiment(320, genes=16, rounds=4, **options).write("slide")
    project = stx.run("slide", "project", until="assign")
    correct(project)
    project.run()
    project.apply("rename_labels", "cell_types", names="1=Astrocyte, 2=Neuron")
    project.apply("neighbourhood_enrichment")
    project.apply("localisation")

    for seed, name in enumerate(("single", "control", "treated")):
        made = stx.simulate.experiment(224, code="smfish", genes=3, seed=seed, **options)
        made.write(f"raw/{name}")
    recipe = stx.Recipe(stages={"segment": stx.Step(None, {"diameter_um": 7})}, analyses={})
    stx.run("raw/single", "smfish", recipe=recipe)
    samples = ["raw/control", "raw/treated"]
    study = stx.run(samples, "study", recipe=recipe)
    correct(study.samples["treated"])
    study.run().apply("moran")
    stx.run(samples, "unfinished", recipe=recipe, until="decode").samples["control"].run("segment")
    for name in ("project", "smfish", "study"):
        stx.open_project(name).export(f"{name}-export")

    for spare in [Path("slide"), *Path().rglob("checkpoints")]:
        shutil.rmtree(spare)
    shutil.make_archive(str(archive.with_suffix("")), "zip")


if __name__ == "__main__":
    main(*(Path(path).resolve() for path in sys.argv[1:]))
