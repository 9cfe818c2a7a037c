"""Reading a method's or benchmark's function: what it asks for, its settings and its code."""

import dis
import inspect
import re
import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial, wraps
from pathlib import Path
from types import CodeType
from typing import Any

import pandas as pd

from nbutils.errors import UnlearnError
from nbutils.files import digest, file_sha256

_PLAIN = (type(None), bool, int, float, str, list, tuple, dict)


def is_built_in(function: Callable) -> bool:
    return function.__module__.startswith("nbutils.")


def call(function: Callable, in_turn: Sequence[Any], **by_name: Any) -> Any:
    """Return the function's result, called with just the arguments that it asks for.

    A parameter takes its value from `by_name`, else its default, else the next of `in_turn`.
    """
    waiting, arguments = list(in_turn), {}
    for name, parameter in parameters(function).items():
        if name in by_name:
            arguments[name] = by_name[name]
        elif parameter.default is parameter.empty:
            if not waiting:
                raise UnlearnError(f"The plug-in asks for {name!r}. Give that a default.")
            arguments[name] = waiting.pop(0)
    return function(**arguments)


def takes_in_turn(function: Callable, *offered: str) -> bool:
    """Whether `call` would give the function anything besides what is offered by name."""
    return any(
        parameter.default is parameter.empty and name not in offered
        for name, parameter in parameters(function).items()
    )


def own_settings(function: Callable, *offered: str) -> dict[str, tuple[Any, Any]]:
    """Return the type and default of each setting: each parameter that has a plain default."""
    settings = {}
    for name, parameter in parameters(function).items():
        kind, default = parameter.annotation, parameter.default
        if isinstance(default, _PLAIN) and name not in offered:
            if isinstance(kind, str):
                kind = eval(kind, inspect.unwrap(function).__globals__)
            if kind is parameter.empty:
                kind = _type_of(default)
            if default is None:
                kind = kind | None
            settings[name] = (kind, default)
    return settings


def parameters(function: Callable) -> dict[str, inspect.Parameter]:
    every = inspect.signature(function).parameters
    return {n: p for n, p in every.items() if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}


def _type_of(default: Any) -> Any:
    if isinstance(default, list | tuple):
        kinds = {type(item) for item in default}
        if kinds == {int, float}:
            return list[float]
        item = kinds.pop() if len(kinds) == 1 else Any
        return list[item]  # type: ignore[valid-type]
    # Whoever writes temperature=1 may mean a float.
    return {type(None): Any, int: int | float}.get(type(default), type(default))


class Source:
    """Prints as a digest of a plug-in: its whole file, or in a notebook, all that it refers to."""

    def __init__(self, function: Callable, version: int | str) -> None:
        self._function, self._version = function, version
        self._home = getattr(function, "func", function).__module__
        self._as_before: dict[str, str] = {}
        file = getattr(sys.modules.get(self._home), "__file__", None)
        self._file = file_sha256(Path(file)) if file and self._home != "__main__" else None

    def __str__(self) -> str:
        now = self._file or digest(self._describe(self._function, ()))
        return f"{self._version}-{self._as_before.get(now, now)}"

    def watched(self) -> Callable:
        """Return the function, wrapped so that its own side effects leave its digest unchanged.

        Appending to a notebook's list of losses, for example, does not make it a new version.
        """

        @wraps(self._function)
        def run(*arguments: Any, **named: Any) -> Any:
            before = str(self).rpartition("-")[2]
            try:
                return self._function(*arguments, **named)
            finally:
                self._as_before[digest(self._describe(self._function, ()))] = before

        return self._function if self._file else run

    def _describe(self, value: Any, outer: tuple[int, ...]) -> Any:
        if id(value) in outer:
            return None
        parts = self._parts(value)
        if parts is not None:
            return [self._describe(part, (*outer, id(value))) for part in parts]
        if isinstance(value, pd.DataFrame | pd.Series):
            return value.to_csv()
        if hasattr(value, "tolist") and not isinstance(value, type):  # an array or a tensor
            return str(value.tolist())
        return re.sub(" at 0x[0-9a-fA-F]+", "", repr(value))

    def _parts(self, value: Any) -> Iterable[Any] | None:
        if isinstance(value, list | tuple | dict):
            return value.items() if isinstance(value, dict) else value
        if isinstance(value, set | frozenset):
            return sorted(value, key=repr)
        if isinstance(value, partial):
            return value.func, value.args, value.keywords
        if isinstance(value, CodeType):
            return value.co_code, value.co_names, value.co_consts
        if getattr(value, "__module__", None) != self._home:
            return None
        value = inspect.unwrap(value)
        if not inspect.isfunction(value):  # a cell's class, or an instance
            return type(value), dict(getattr(value, "__dict__", {}))
        used = [value.__globals__.get(name) for name in sorted(_globals(value.__code__))]
        with suppress(ValueError):  # a name that has no value yet
            used += [cell.cell_contents for cell in value.__closure__ or ()]
        return value.__code__, value.__defaults__, value.__kwdefaults__, used


def _globals(code: CodeType) -> set[str]:
    """Return the global names that the code reads, in its nested functions too."""
    names = {step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL"}
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            names |= _globals(constant)
    return names
