"""Squidpy's neighbourhood enrichment on FILE with WORKERS, in its own environment.

See neighbours.py.
"""

import argparse
import json
import time

import anndata


def run(cells, permutations, workers):
    import squidpy as sq

    start = time.perf_counter()
    sq.gr.spatial_neighbors(cells, coord_type="generic", n_neighs=6)
    ready = time.perf_counter()
    sq.gr.nhood_enrichment(
        cells,
        "cell_type",
        n_perms=permutations,
        n_jobs=workers,
        backend="threading",  # the default fails with several jobs
        seed=0,
        show_progress_bar=False,
    )
    end = time.perf_counter()
    found = cells.uns["cell_type_nhood_enrichment"]
    facts = {"seconds": end - start, "test_seconds": end - ready, "version": sq.__version__}
    return facts | {name: found[name].ravel().tolist() for name in ("count", "zscore")}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file")
    parser.add_argument("workers", type=int)
    given = parser.parse_args()
    tissue = anndata.read_h5ad(given.file)
    run(tissue[:5000].copy(), 10, given.workers)  # imports and compiles
    print(json.dumps(run(tissue, 1000, given.workers)))
