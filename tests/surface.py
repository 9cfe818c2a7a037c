"""The package's public surface as plain data, to compare a release with today's code."""

import argparse
import dataclasses
import importlib
import inspect
from pathlib import Path
from typing import get_args
from unittest.mock import patch

import pydantic

from nbutils import cli


def parameters(function):
    """Name, kind and default of each parameter. A private one keeps its place but not its name."""
    return [
        [
            None if parameter.name.startswith("_") else parameter.name,
            parameter.kind.name,
            None if parameter.default is parameter.empty else repr(parameter.default),
        ]
        for parameter in inspect.signature(function).parameters.values()
    ]


def describe(dotted):
    module, _, name = dotted.rpartition(".")
    value = getattr(importlib.import_module(f"nbutils.{module}".rstrip(".")), name)
    if inspect.isfunction(value):
        return {"call": parameters(value)}
    if inspect.isclass(value):
        return _describe_class(value)
    if get_args(value):
        return {"choices": list(get_args(value))}
    if dataclasses.is_dataclass(value) or isinstance(value, Path):
        return {"value": value.name}
    return {"value": repr(value)}


def _describe_class(kind):
    ours = [parent for parent in kind.__mro__ if parent.__module__.startswith("nbutils")]
    names = sorted({name for parent in ours for name in vars(parent) if name[0] != "_"})
    members = {name: getattr(kind, name) for name in names}
    found = {"members": {n: parameters(m) for n, m in members.items() if inspect.isfunction(m)}}
    found["attributes"] = [name for name in names if name not in found["members"]]
    if issubclass(kind, pydantic.BaseModel):
        return found | {"defaults": kind().model_dump(mode="json")}
    return found if issubclass(kind, Exception) else found | {"call": parameters(kind)}


def commands():
    """Each command's positional arguments in order, and its options by flag."""
    parsers = []

    def note(parser, *_):
        parsers.append(parser)
        raise SystemExit

    with patch.object(argparse.ArgumentParser, "parse_args", note):
        try:
            cli.main([])
        except SystemExit:
            (top,) = parsers
    (chooser,) = [action for action in top._actions if isinstance(action.choices, dict)]
    return {
        name: {
            "positional": [a.nargs for a in parser._actions if not a.option_strings],
            "options": {
                flag: [type(a).__name__, a.nargs, a.required, repr(a.default)]
                for a in parser._actions
                for flag in a.option_strings
            },
        }
        for name, parser in {"": top, **chooser.choices}.items()
    }
