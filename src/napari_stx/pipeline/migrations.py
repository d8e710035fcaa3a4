"""Reading what earlier releases stored. The files themselves are left as they are."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import pyarrow.parquet

Entries = dict[str, dict[str, Any]]

_CURVES = {"value": "y", "facet": "curve"}
_DOMAINS = {"group_prefix": "Domain "}
_INTERVAL = {"interval": ["low", "high"]}
_PARTNERS = {"genes": ["ligand", "receptor"]}
_TESTS = {"value": "statistic"}
_MAPPED = _TESTS | {"cell_values": ["pair", "map"]}
_PLAIN = "variance fits overlap eigenvalues moran trace waic perplexity"
_ROLES: Entries = {f"Curves:{key}": _CURVES for key in _PLAIN.split()} | {
    "Curves:trace_shares": {"groups": ["curve"], **_DOMAINS, **_CURVES},
    "PairMatrix:agreement": _TESTS,
    "PairMatrix:cell_types": {"groups": ["first"], **_DOMAINS, **_TESTS},
    "PairMatrix:shares": {"groups": ["second"], **_DOMAINS, **_TESTS, **_INTERVAL},
    "PairMatrix:changing_correlation": {"genes": ["first", "second"], **_MAPPED},
    "Table:overlap": {"genes": ["gene"]},
    "Table:parameters": {"groups": ["domain"], "value": "estimate", "facet": "parameter"}
    | _INTERVAL,
    "Table:abundance": {"groups": ["domain"], "value": "log_odds_ratio", "facet": "effect"}
    | {"significant": "changed", **_DOMAINS, **_INTERVAL},
    "Table:subcellular": {"genes": ["gene"], "value": "nuclear_share"},
    "Table:ligand_receptor": _PARTNERS | _MAPPED,
    "Table:coverage": _PARTNERS,
    "ligand_receptor:types": {"groups": ["first", "second"], **_PARTNERS, **_TESTS},
    "multispati:components": {"value": "eigenvalue"},
}
"""The roles of format 1's tables, by their kind or method, and their extra's key or method."""


def upgrade_record(record: dict[str, Any]) -> dict[str, Any]:
    """In format 1, ``code`` digested a stage's source, and every method was of version 1."""
    return {"format": 1, "method_version": "1"} | record


def upgrade_results(entries: Entries, folder: Path) -> Entries:
    """Give results of format 1 the parents and roles that their names stood for."""
    method, step = folder.name.partition("-")[0], folder.parent.name
    for name, entry in entries.items():
        options = entry["options"]
        if "parent" in options:
            continue
        parent = min((one for one in entries if name.startswith(f"{one}_")), key=len, default="")
        key = name.removeprefix(f"{parent}_") if parent else method if name == step else name
        options["parent"] = parent
        if options.pop("rgb", False):
            entry["kind"] = "RgbPicture"
        elif entry["kind"] == "CellValues":
            columns = pyarrow.parquet.read_schema(folder / Path(entry["file"]).name).names
            options["imputed"] = columns[0].endswith("_imputed")
        elif roles := _ROLES.get(f"{method}:{key}") or _ROLES.get(f"{entry['kind']}:{key}"):
            options["roles"] = roles
            options |= {"shares": True} if key == "shares" else {}
    return entries
