"""Check that an install has every file of the source, and that all outside gui/ can be imported.

Libraries that functions import late are imported too, which the demo alone would not do.
"""

import ast
import importlib
from pathlib import Path

import napari_stx

source = Path(__file__).parents[1] / "src" / "napari_stx"
installed = Path(napari_stx.__file__).parent
EXTRAS = {
    *("cellpose", "czifile", "distributed", "geopandas", "huggingface_hub", "liffile", "nd2"),
    *("onnxscript", "spatialdata", "torch"),
}


def import_libraries(path: Path) -> None:
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import | ast.ImportFrom) and not getattr(node, "level", 0):
            name = node.module if isinstance(node, ast.ImportFrom) else node.names[0].name
            if name.partition(".")[0] not in {*EXTRAS, "napari_stx"}:
                exec(ast.unparse(node), {})


for path in sorted(source.rglob("*.*")):
    file = path.relative_to(source)
    if "__pycache__" in file.parts:
        continue
    assert (installed / file).exists(), f"{file} is not installed"
    if file.suffix == ".py" and file.parts[0] != "gui":
        module = ".".join(["napari_stx", *file.with_suffix("").parts]).removesuffix(".__init__")
        try:
            importlib.import_module(module)
        except ModuleNotFoundError as error:
            if error.name not in EXTRAS:
                raise
        import_libraries(path)
print(f"All of {installed} is there and can be imported")
