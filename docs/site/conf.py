"""The Sphinx configuration. The source directory is the repository's root, so that the same
relative links work in the site and on a git host.
"""

import posixpath
import re
import sys
from pathlib import Path

from pygments.lexers.special import TextLexer

ROOT = Path(__file__).resolve().parents[2]
sys.path.insert(0, str(ROOT))

import polars_bag  # noqa: E402

project = "polars_bag"
release = polars_bag.__version__
extensions = ["myst_nb", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]

root_doc = "README"
include_patterns = ["*.md", "docs/**.md", "notebooks/*", "examples/**.md", "benchmarks/*.md"]
exclude_patterns = [".*", "**/.*", "build"]
myst_heading_anchors = 4
nb_execution_mode = "off"  # the tests execute the notebooks
smartquotes_action = "D"  # dashes only, since quotes in docstrings delimit strings

default_role = "code"  # docstrings quote code with single backticks
add_module_names = False
autodoc_member_order = "bysource"
autodoc_preserve_defaults = True
# These would expand to NumPy's private types.
autodoc_type_aliases = {name: name for name in ("ArrayLike", "GivenTimes", "PerRowInput")}
maximum_signature_line_length = 80
napoleon_attr_annotations = False
napoleon_google_docstring = False
napoleon_use_param = False
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_title = f"polars_bag {release}"
html_static_path = ["static"]
html_css_files = ["site.css"]
html_show_copyright = False
html_show_sourcelink = False
html_theme_options = {"top_of_page_buttons": []}


def format_toctree(entries, caption=""):
    options = [":hidden:", f":caption: {caption}"] if caption else [":hidden:"]
    return "\n".join(["", "```{toctree}", *options, *entries, "```", ""])


def find_list_links(markdown, directory):
    """Return a toctree entry for each list item of `markdown` that starts with a link."""
    return [
        f"{title} </{posixpath.normpath(f'{directory}/{path}')}>"
        for title, path in re.findall(r"^- \[(.+?)\]\((.+?)\)", markdown, re.M)
    ]


def append_navigation(app, page_name, source):
    """Build the sidebar from the lists of links in docs/index.md and notebooks/README.md."""
    if page_name == "notebooks/README":
        source[0] += format_toctree(find_list_links(source[0], "notebooks"))
    elif page_name == root_doc:
        source[0] += format_toctree(["Home <self>", "docs/index"])
        contents = (ROOT / "docs" / "index.md").read_text(encoding="utf-8")
        for section in re.split(r"^## ", contents, flags=re.M)[1:]:
            source[0] += format_toctree(find_list_links(section, "docs"), section.splitlines()[0])


def link_manual_pages(app, object_type, name, python_object, options, lines):
    """Convert each path of a manual page in a docstring to a link."""
    lines[:] = [re.sub(r"\b(docs/[\w-]+)\.md", r":doc:`/\1`", line) for line in lines]


def unwrap_type_aliases(app, object_type, name, python_object, options, signature, return_type):
    """Replace the repr that Sphinx prints for an alias within a union by the alias's name."""
    pattern = r"(?:TypeAlias)?ForwardRef\('(\w+)'\)"
    return tuple(text and re.sub(pattern, r"\1", text) for text in (signature, return_type))


def setup(app):
    app.connect("autodoc-process-signature", unwrap_type_aliases)
    app.add_lexer("txt", TextLexer)  # blocks that tests/test_manual.py does not compare with output
    app.connect("source-read", append_navigation)
    app.connect("autodoc-process-docstring", link_manual_pages)
