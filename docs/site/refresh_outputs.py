"""Execute the notebooks in place, and redraw docs/images/ from the code of docs/plots.md.

    python docs/site/refresh_outputs.py [NAME ...]

NAME is a notebook's name, or "plots". The default is all of them. Requires the `test` extra.
"""

import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import nbformat
from nbclient import NotebookClient

ROOT = Path(__file__).resolve().parents[2]


def execute_notebook(path: Path) -> None:
    notebook = nbformat.read(path, as_version=4)
    # The first run may print a notice that it compiles kernels, which the second loads from cache.
    for _ in range(2):
        resources = {"metadata": {"path": path.parent}}
        NotebookClient(notebook, record_timing=False, resources=resources).execute()
        outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
        if not (messages := [output.text for output in outputs if output.get("name") == "stderr"]):
            nbformat.write(notebook, path)
            return
    sys.exit(f"{path.name} wrote to stderr:\n{''.join(messages)}")


def render_images() -> None:
    page = (ROOT / "docs" / "plots.md").read_text(encoding="utf-8")
    code = "\n".join(re.findall(r"^```python\n(.*?)^```", page, re.M | re.S))
    with tempfile.TemporaryDirectory() as directory:
        shutil.copytree(ROOT / "examples", Path(directory) / "examples")
        subprocess.run([sys.executable, "-c", code], cwd=directory, check=True)
        for path in Path(directory).glob("*.svg"):
            shutil.copy(path, ROOT / "docs" / "images")


if __name__ == "__main__":
    notebook_names = sorted(path.stem for path in (ROOT / "notebooks").glob("*.ipynb"))
    for name in sys.argv[1:] or [*notebook_names, "plots"]:
        print(name, flush=True)
        if name == "plots":
            render_images()
        else:
            execute_notebook(ROOT / "notebooks" / f"{name}.ipynb")
