"""The Python code blocks of README.md and docs/, and examples/, run without warnings."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def get_page_id(page):
    return page.relative_to(ROOT).as_posix()


def extract_code_blocks(page, language="python"):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.M | re.S)


def run_script(script, working_directory):
    command = [sys.executable, "-X", "utf8", script]
    environment = os.environ | {"MLFLOW_DISABLE_TELEMETRY": "true", "MPLBACKEND": "agg"}
    process = subprocess.run(
        command,
        cwd=working_directory,
        env=environment,
        capture_output=True,
        encoding="utf-8",
        timeout=900,
    )
    assert process.returncode == 0, process.stderr
    assert not re.search(r"^.+:\d+: \w*Warning: ", process.stderr, re.M), process.stderr
    return process.stdout


@pytest.mark.parametrize("page", list(filter(extract_code_blocks, PAGES)), ids=get_page_id)
def test_doc_code_blocks_print_documented_output(page, tmp_path):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    (tmp_path / "page.py").write_text("\n".join(extract_code_blocks(page)), encoding="utf-8")
    stdout = run_script("page.py", tmp_path)
    for expected_output in extract_code_blocks(page, "text"):
        assert expected_output in stdout
    for image_name in re.findall(r"\]\(images/(.+?)\)", page.read_text(encoding="utf-8")):
        assert (tmp_path / image_name).exists()


def test_run_script_fails_on_warning(tmp_path):
    (tmp_path / "script.py").write_text("import warnings; warnings.warn('example')")
    with pytest.raises(AssertionError, match="UserWarning: example"):
        run_script("script.py", tmp_path)


@pytest.mark.parametrize("page", [*PAGES, ROOT / "notebooks" / "README.md"], ids=get_page_id)
def test_relative_link_targets_exist(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_penguins_example_has_low_test_error(tmp_path):
    stdout = run_script(ROOT / "examples" / "penguins.py", tmp_path)
    assert float(re.search(r"Test error: ([\d.]+)", stdout)[1]) < 0.06
