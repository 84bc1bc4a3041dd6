"""Sphinx's settings. The source is the whole repository, so that the pages' links also work where git shows them."""

import importlib.metadata

from pygments.lexers import JsonLexer, TextLexer
from sphinx.highlighting import lexers

lexers.update(csv=TextLexer(), jsonl=JsonLexer())

project = "jaxrl_lm"
release = importlib.metadata.version("jaxrl-lm")
root_doc = "docs/index"
include_patterns = ["README.md", "CHANGELOG.md", "docs/*", "docs/tutorials/*", "experiments/*/README.md"]
exclude_patterns = [".*", "build", "runs"]
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
myst_heading_anchors = 3
default_role = "code"
highlight_language = "python"
autodoc_typehints = "none"
autodoc_default_options = {"members": True}
html_theme = "furo"
html_show_copyright = False
