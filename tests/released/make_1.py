"""Write the archive with the release 253e26a: ``python make_1.py EMPTY_FOLDER format-1.zip``.

The archive holds a project with corrections, names and every analysis; a study of two samples with
corrections; their exports; and the files that the analyses read. The raw data is left out.
"""

import os
import shutil
import sys
from pathlib import Path

import shapely

import napari_stx as stx
from napari_stx.io.export import write_h5ad
from napari_stx.methods.registry import REQUIRED, methods_of
from napari_stx.model.parameters import Hint


def correct(project):
    (x, y), (u, v) = project.cells.obsm["spatial"][[3, 7], :2]
    call = project.molecules.iloc[10]
    project.edit(
        stx.Edit("delete", [(y, x)]),
        stx.Edit("reject", [(call.y, call.x)], name=call.gene),
        stx.Edit("name", area=shapely.box(0, 0, 30, 200), name="Cortex"),
        stx.Edit("delete", [(v, u)]),
    )
    project.undo()


def main(folder, archive):
    os.chdir(folder)
    options = {"genes": 16, "rounds": 4, "types": 3, "molecules_per_cell": 50}
    made = stx.simulate.experiment(512, **options)
    made.write("raw/slide")
    reference = made.tissue.to_anndata()
    reference.obs["cell_type"] = reference.obs["type"]
    write_h5ad(reference, Path("reference.h5ad"))
    project = stx.run("raw/slide", "project", until="assign")
    correct(project)
    project.run()
    project.apply("rename_labels", "cell_types", names="1=Astrocyte, 2=Neuron")
    genes = list(project.cells.var_names)
    Path("pairs.csv").write_text("ligand,receptor\n{},{}\n{},{}\n".format(*genes))
    values = {"reference": "reference.h5ad", "pairs": "pairs.csv", "names": "1=A"}
    values |= {Hint.GENE: genes[0], Hint.LABELS: "leiden", Hint.PATH: [(5, 5), (95, 95)]}
    values[Hint.RESULT] = "pca"
    project.apply("pca")
    for method in methods_of("analyse"):
        given = {name: values[name] for name in values if method.inputs.get(name)}
        for name, parameter in method.parameters.items():
            if parameter.default is REQUIRED:
                given[name] = next(values[k] for k in (name, *parameter.hints) if k in values)
        if method.name != "umap":
            project.apply(method.name, **given)
    project.export("project-export")

    for seed, name in enumerate(("control", "treated")):
        stx.simulate.experiment(320, seed=seed, **options).write(f"raw/{name}")
    recipe = stx.Recipe(stages={"assign": stx.Step("ssam")})
    maps = stx.run("raw/control", "maps", recipe=recipe, until="assign")
    stx.run("raw/control", "colours", until="decode").apply("neighbourhood_vectors")
    maps.export("maps-export")
    study = stx.run(["raw/control", "raw/treated"], "study", until="assign")
    correct(study.samples["treated"])
    study.run()
    study.apply("rename_labels", "cell_types", names="1=Astrocyte, 2=Neuron")
    study.apply("neighbourhood_enrichment")
    study.apply("find_domains")
    study.export("study-export")

    for spare in [Path("raw"), *Path().rglob("checkpoints")]:
        shutil.rmtree(spare)
    shutil.make_archive(str(archive.with_suffix("")), "zip")


if __name__ == "__main__":
    main(*(Path(path).resolve() for path in sys.argv[1:]))
