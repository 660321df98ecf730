import inspect

import laichat_client
import laichat_client.testing

project = "laichat-client"
release = laichat_client.__version__
extensions = ["sphinx.ext.autodoc"]
autodoc_member_order = "bysource"
html_show_copyright = False
html_theme = "furo"
html_title = f"{project} {release}"
python_maximum_signature_line_length = 88
toc_object_entries_show_parents = "hide"

# The package gives its classes their public module. Sphinx needs the real one, to read the attributes' docstrings.
for package in (laichat_client, laichat_client.testing):
    for export in map(vars(package).get, package.__all__):
        if inspect.isclass(export) and export.__module__ == package.__name__:
            export.__module__ = next(filter(inspect.isfunction, vars(export).values())).__module__
