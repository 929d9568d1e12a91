"""The site builds without warnings, documents every public name, and is self-contained."""

import inspect
import re
import subprocess
import sys
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest

import polars_bag as pb
import polars_bag.sklearn

pytest.importorskip("myst_nb", reason="requires the `docs` extra")
BeautifulSoup = pytest.importorskip("bs4").BeautifulSoup

ROOT = Path(__file__).parents[1]


@pytest.fixture(scope="module")
def site_directory(tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("site")
    command = [sys.executable, ROOT / "docs" / "site" / "build.py", output_directory]
    process = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=900)
    assert process.returncode == 0, process.stderr
    return output_directory


@pytest.fixture(scope="module")
def pages(site_directory):
    return {
        path: BeautifulSoup(path.read_text(encoding="utf-8"), "html.parser")
        for path in site_directory.rglob("*.html")
    }


def iter_public_names(module):
    """Yield the qualified names of the exports of `module`, and of their methods and properties."""
    for name in module.__all__:
        public_object = getattr(module, name)
        if inspect.ismodule(public_object):
            yield from iter_public_names(public_object)
            continue
        yield f"{module.__name__}.{name}"
        for base in getattr(public_object, "__mro__", ()):
            for member_name, member in vars(base).items():
                defining_function = member.fget if isinstance(member, property) else member
                if (
                    inspect.isfunction(defining_function)
                    and defining_function.__module__.startswith("polars_bag")
                    and (not member_name.startswith("_") or member_name == "__getitem__")
                ):
                    yield f"{module.__name__}.{name}.{member_name}"


def test_reference_documents_every_public_name(pages):
    expected_names = {*iter_public_names(pb), *iter_public_names(polars_bag.sklearn)}
    assert {"polars_bag.Bag.forecast", "polars_bag.Imputer.seed"} <= expected_names
    documented_names = {
        signature["id"]
        for page in pages.values()
        for signature in page.select("dt.sig[id]")
        if signature.find_next_sibling("dd").get_text(strip=True)
    }
    assert expected_names - documented_names == set()


def test_site_loads_nothing_from_other_hosts(site_directory, pages):
    urls = [
        element.get("src") or element["href"]
        for page in pages.values()
        for element in page.select("[src], link[href]")
    ]
    for path in site_directory.rglob("*.css"):
        urls += re.findall(r"(?:url\(|@import )['\"]?([^'\")]+)", path.read_text(encoding="utf-8"))
    assert urls
    assert [url for url in urls if urlsplit(url).netloc] == []


def test_local_link_targets_exist(pages):
    target_paths = {
        (path.parent / unquote(url.path)).resolve()
        for path, page in pages.items()
        for element in page.select("a[href], img[src]")
        if not (url := urlsplit(element.get("href") or element["src"])).scheme and url.path
    }
    assert {".py", ".svg", ".png"} <= {path.suffix for path in target_paths}
    assert [path for path in target_paths if not path.is_file()] == []
