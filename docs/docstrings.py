"""A Griffe extension, so that the API shows the help that methods share."""

import inspect

import griffe

from napari_stx.methods.registry import all_methods


class CompletedDocstrings(griffe.Extension):
    """Take each method's docstring from the function, since decorators fill in parts of it."""

    def on_package(self, *, pkg, **_):
        if pkg.name == "napari_stx":
            for method in all_methods():
                pkg[method.name].docstring.value = inspect.getdoc(method.function)
