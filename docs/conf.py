from importlib import metadata

project = "laichat-client"
release = metadata.version(project)
extensions = ["sphinx.ext.autodoc"]
autodoc_member_order = "bysource"
html_show_copyright = False
html_theme_options = {"page_width": "1150px"}
