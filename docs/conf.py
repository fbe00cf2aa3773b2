"""Sphinx's settings. `scripts/check-docs` builds the site, and fails on any warning."""

from segrely.core import VERSION

project, release = "segrely", VERSION
extensions = ["myst_parser", "sphinx.ext.autodoc", "numpydoc"]
exclude_patterns = ["_build"]
default_role = "code"

# Headings get the anchors that GitHub gives them, so one link serves the site and the repository.
myst_heading_anchors = 4
highlight_language = "none"
# Smart quotes would turn the two hyphens of an option into a dash.
smartquotes = False

autodoc_typehints = "none"
autodoc_preserve_defaults = True
toc_object_entries_show_parents = "hide"
numpydoc_show_class_members = False
# Known sections in order; every parameter described, and no other; and what is returned.
numpydoc_validation_checks = {"GL06", "GL07", "GL08", "PR01", "PR02", "PR07", "RT01", "RT03"}
# These are only ever returned, so they describe attributes in place of parameters.
numpydoc_validation_exclude = {r"\.Phantom$", r"\.Reliability$"}

html_theme = "furo"
html_title = f"segrely {VERSION}"
html_static_path = ["_static"]
html_css_files = ["tables.css"]
html_copy_source = html_show_copyright = html_show_sphinx = False
