"""Looking methods up by name. A built-in one's file is imported when it is first needed."""

from importlib import import_module

from nbutils import registry
from nbutils.errors import UnlearnError
from nbutils.methods import Method


def find_method(name: str) -> Method:
    if name in registry.BUILT_IN_METHODS:
        import_module(f"nbutils.methods.{registry.BUILT_IN_METHODS[name]}")
    if name not in registry.methods:
        raise UnlearnError(registry.unknown("method", name))
    return registry.methods[name]
