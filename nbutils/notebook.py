"""The first and last lines of every notebook: from its settings to an open run."""

import copy
import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any
from urllib.parse import quote
from weakref import WeakKeyDictionary

from IPython.display import Markdown

from nbutils import registry
from nbutils.errors import UnlearnError
from nbutils.params import Params
from nbutils.progress import remark
from nbutils.runs import Run
from nbutils.runs.handover import earlier_changes, open_with
from nbutils.runs.lock import HELD_FOR_US

_opened_with: WeakKeyDictionary[Run, dict[str, Any]] = WeakKeyDictionary()


def open_stage(stage: str, settings: Mapping[str, Any]) -> Run:
    """Return the run of a preset with these settings. One that is None keeps the preset's value.

    What an earlier notebook's settings changed holds here too, unless papermill gave any.
    """
    run = open_with(stage, settings)
    _opened_with[run] = copy.deepcopy(dict(settings))
    return run


def from_papermill(namespace: Mapping[str, Any]) -> dict[str, Any]:
    """Return the parameters in the cell that papermill injected, if that has just run.

    Their names are also under "injected". In any other case there are none.
    """
    cells = namespace.get("In", [])  # the last is the one that is running
    previous = cells[-2] if len(cells) > 1 else ""
    if not previous.startswith("# Parameters\n"):
        return {}
    names = re.findall(r"(?m)^(\w+) *=", previous)
    return {name: namespace[name] for name in names} | {"injected": names}


def check_unchanged(run: Run, settings: Mapping[str, Any]) -> None:
    """Refuse to go on with a run that was opened before the settings last changed."""
    if _opened_with.get(run) != dict(settings):
        raise UnlearnError(
            "The settings have changed since `run` was opened. Run the cells again from the one "
            "that calls open_stage."
        )


def show_settings(run: Run, *names: str) -> None:
    """Show the values in effect of these settings, and what the earlier notebooks changed."""
    earlier = earlier_changes(run.stage, run.params)
    lines = [repr(run).splitlines()[0]]
    for name in dict.fromkeys([*names, *earlier]):
        value = run.params.model_dump(mode="json")
        for part in name.split("."):
            value = value.get(part, {})
        lines.append(f"  {name} = {json.dumps(value)}")
        if name in earlier and earlier[name] == value:
            lines[-1] += "  (from an earlier notebook)"
    remark("\n".join(lines))


def link_to(file: Path, text: str) -> Markdown:
    """Return a link to a file of the run: from JupyterLab, or from a batch's copy in the run."""
    here = file.parent / "notebooks" if HELD_FOR_US in os.environ else Path.cwd()
    address = quote(Path(os.path.relpath(file, here)).as_posix())
    return Markdown(f"[{text}]({address}). It is `{file.name}` in the run folder.")


# The notebooks of earlier releases set each parameter as a variable. Copies of them call these two.
_NAMES_BEFORE, _NAMES_SET = "_names_before_parameters", "_names_of_parameters"


def watch_parameters(namespace: dict[str, Any]) -> None:
    """Note the names that exist before the parameter cell, so that a misspelt one is noticed."""
    namespace[_NAMES_BEFORE] = set(namespace)


def open_run(stage: str, namespace: dict[str, Any]) -> Run:
    """Return the run of the parameters that stand as variables in a notebook's globals."""
    if _NAMES_BEFORE in namespace:
        before = namespace.pop(_NAMES_BEFORE)
        new = {name for name in namespace.keys() - before if _is_value(name, namespace[name])}
        namespace[_NAMES_SET] = new | namespace.get(_NAMES_SET, set())
    blocks = [name for name in registry.settings_blocks() if isinstance(namespace.get(name), dict)]
    names = {"preset", *Params.model_fields, *blocks, *namespace.get(_NAMES_SET, ())}
    settings = {name: namespace[name] for name in names if name in namespace}
    return open_with(stage, settings | from_papermill(namespace))


def _is_value(name: str, found: Any) -> bool:
    """Imports and functions, as in a cell that defines a plug-in, are no misspelt parameters."""
    return not (name.startswith("_") or callable(found) or isinstance(found, ModuleType))
