import gqda

project = "gqda"
release = gqda.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
myst_heading_anchors = 3
default_role = "literal"
autodoc_member_order = "bysource"
autodoc_typehints = "none"  # the docstrings give the shapes too
napoleon_use_ivar = True
html_theme = "furo"
html_show_copyright = False
