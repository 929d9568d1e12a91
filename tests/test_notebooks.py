"""The notebooks execute without warnings, and their stored outputs are static and publishable."""

import json
import re
import shutil
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

ROOT = Path(__file__).parents[1]
parametrize_notebooks = pytest.mark.parametrize(
    "name", sorted(path.stem for path in (ROOT / "notebooks").glob("*.ipynb"))
)


def read_notebook(name):
    return nbformat.read(ROOT / "notebooks" / f"{name}.ipynb", as_version=4)


def get_outputs(notebook):
    return [output for cell in notebook.cells for output in cell.get("outputs", [])]


def get_images(notebook):
    return [
        output.data["image/png"]
        for output in get_outputs(notebook)
        if "image/png" in output.get("data", {})
    ]


@parametrize_notebooks
def test_notebook_executes_without_warnings_or_new_files(name, tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples" / "data", tmp_path / "examples" / "data")
    working_directory = tmp_path / "notebooks"
    working_directory.mkdir()
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    client = NotebookClient(
        read_notebook(name), timeout=600, resources={"metadata": {"path": working_directory}}
    )
    notebook = client.execute()
    assert len(get_images(notebook)) == len(get_images(read_notebook(name)))
    stderr = "".join(
        output.text for output in get_outputs(notebook) if output.get("name") == "stderr"
    )
    assert [line for line in stderr.splitlines() if "compiling kernels" not in line] == []
    assert not list(working_directory.iterdir())


@parametrize_notebooks
def test_stored_outputs_are_sequential_small_and_static(name):
    notebook = read_notebook(name)
    execution_counts = [cell.execution_count for cell in notebook.cells if cell.cell_type == "code"]
    assert execution_counts == list(range(1, len(execution_counts) + 1))
    assert 0 < sum(map(len, get_images(notebook))) < 500_000
    for output in get_outputs(notebook):
        assert output.output_type == "execute_result" or output.get("name") == "stdout"
        mime_bundle = output.get("data", {})
        assert set(mime_bundle) <= {"text/plain", "text/html", "image/png"}
        output_text = json.dumps(
            [output.get("text"), mime_bundle.get("text/plain"), mime_bundle.get("text/html")]
        )
        assert not re.search(
            r"/(tmp|home|Users)/|site-packages|<script|%\||[Cc]ompiling", output_text
        )
