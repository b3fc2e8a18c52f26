"""Imports a package's heavier names on first use, which keeps `import streamtap` quick."""

import sys
from collections.abc import Callable, Mapping
from importlib import import_module


def lazy_exports(package: str, homes: Mapping[str, str]) -> Callable[[str], object]:
    """A module `__getattr__` that finds each name in the module that `homes` gives for it."""

    def load(name: str) -> object:
        if name not in homes:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        home = import_module(homes[name], package)
        value = home if homes[name] == f".{name}" else getattr(home, name)
        setattr(sys.modules[package], name, value)
        return value

    return load
