"""The method in the page on writing one's own, as a package that is really installed."""

import re
import subprocess
import sys
import zipfile
from pathlib import Path

PAGE = (Path(__file__).parents[1] / "docs/own-method.md").read_text("utf-8")


def install(folder, **modules):
    """Build a wheel with these further modules as entry points, and return where it is put."""
    modules = {"methods": re.search(r"```python\n(.*?)```", PAGE, re.S)[1], **modules}
    about = "my_lab-1.0.dist-info"
    entries = "".join(f"{name} = my_lab.{name}\n" for name in modules)
    files = {f"my_lab/{name}.py": code for name, code in {"__init__": "", **modules}.items()} | {
        f"{about}/METADATA": "Metadata-Version: 2.1\nName: my-lab\nVersion: 1.0\n",
        f"{about}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{about}/entry_points.txt": f"[napari_stx.methods]\n{entries}",
        f"{about}/RECORD": "",
    }
    with zipfile.ZipFile(wheel := folder / "my_lab-1.0-py3-none-any.whl", "w") as archive:
        for name, text in files.items():
            archive.writestr(name, text)
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-index", "--no-deps"]
    subprocess.run([*pip, "--target", folder / "site", wheel], check=True)
    return folder / "site"
