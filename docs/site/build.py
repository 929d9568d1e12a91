"""Build the manual and the API reference as a static site. Any warning fails the build.

    python docs/site/build.py [OUTPUT_DIRECTORY]

The default OUTPUT_DIRECTORY is build/site. Requires the `docs` extra.
"""

import shutil
import sys
import tempfile
from pathlib import Path

from sphinx.cmd.build import build_main

CONFIG_DIRECTORY = Path(__file__).resolve().parent
ROOT = CONFIG_DIRECTORY.parents[1]


def build_site(output_directory: Path) -> int:
    with tempfile.TemporaryDirectory() as cache_directory:
        options = ["--fail-on-warning", "--quiet", "--conf-dir", str(CONFIG_DIRECTORY)]
        # myst-nb writes the notebooks' images to a sibling of Sphinx's output directory.
        html_directory = Path(cache_directory) / "html"
        options += ["--doctree-dir", str(Path(cache_directory) / "doctrees")]
        if exit_code := build_main([*options, str(ROOT), str(html_directory)]):
            return exit_code
        shutil.copytree(html_directory, output_directory, dirs_exist_ok=True)
    print(f"Built {shutil.copy(output_directory / 'README.html', output_directory / 'index.html')}")
    return 0


if __name__ == "__main__":
    sys.exit(build_site(Path(sys.argv[1]) if sys.argv[1:] else ROOT / "build" / "site"))
