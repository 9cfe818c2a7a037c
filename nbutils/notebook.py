"""The first and last lines of every notebook: from its parameter cell to an open run."""

import json
import os
import re
from functools import reduce
from pathlib import Path
from types import ModuleType
from typing import Any
from urllib.parse import quote

from IPython.display import Markdown

from nbutils import registry
from nbutils.params import Params, flatten
from nbutils.presets import load_params
from nbutils.progress import remark
from nbutils.runs import Run
from nbutils.runs.checks import check_study
from nbutils.runs.lock import HELD_FOR_US, held_until_finished, locked
from nbutils.runs.manifest import read_manifest
from nbutils.runs.stages import METHOD_STAGES, STAGES, settings_digest

_NAMES = {"preset", *Params.model_fields}
_SNAPSHOT, _SUSPECTS = "_names_before_parameters", "_names_among_parameters"
_WHERE = {"model", "revision", "output_dir"}  # these say nothing of how to run the study
_OWN_BLOCKS = {
    "pcgu": ("pcgu",),
    "task_vectors": ("task_vectors", "calibrated"),
    "dpo": ("dpo", "distil"),
    "evaluation": ("evaluation",),
    "generation": ("generation",),
}


def watch_parameters(namespace: dict[str, Any]) -> None:
    """Note the names defined so far: papermill injects a misspelt parameter without complaint."""
    namespace[_SNAPSHOT] = set(namespace)


def open_run(stage: str, namespace: dict[str, Any]) -> Run:
    """Validate the notebook's parameters and open their run folder.

    What an earlier notebook's parameter cell changed holds here too, unless papermill gave any.
    """
    given, injected = _given(namespace), _injected(namespace)
    stated = given.keys() & injected if injected else set(given)
    preset = given.pop("preset", "quickstart")
    if "model" in stated and "preset" not in stated:
        preset, given = _with_a_model(given, stated)
    params = load_params(preset, given)
    if not injected and (earlier := _earlier_changes(stage, params)):
        params = load_params(preset, earlier | given)
    check_study(params)
    # An idle JupyterLab kernel must not block the next notebook, so it locks only while writing.
    if "JPY_SESSION_NAME" not in os.environ:
        held_until_finished.enter_context(locked(params.folder))
    run = Run(params, stage)
    if not injected:
        run.changes = _to_hand_on(stage, given, params)
    return run


def show_settings(run: Run, *names: str) -> None:
    """Show the values in effect of these settings, and what the earlier notebooks changed."""
    earlier = _earlier_changes(run.stage, run.params)
    lines = [repr(run).splitlines()[0]]
    for name in dict.fromkeys([*names, *earlier]):
        source = "  (from an earlier notebook)" * (
            earlier.get(name, ...) == _setting(run.params, name)
        )
        lines.append(f"  {name} = {json.dumps(_setting(run.params, name))}{source}")
    remark("\n".join(lines))


def _setting(params: Params, name: str) -> Any:
    values = params.model_dump(mode="json")
    return reduce(lambda block, part: block.get(part, {}), name.split("."), values)


def link_to(file: Path, text: str) -> Markdown:
    """To a file of the run: from the notebook in JupyterLab, or from a batch's copy in the run."""
    here = file.parent / "notebooks" if HELD_FOR_US in os.environ else Path.cwd()
    address = quote(Path(os.path.relpath(file, here)).as_posix())
    return Markdown(f"[{text}]({address}). It is `{file.name}` in the run folder.")


def _given(namespace: dict[str, Any]) -> dict[str, Any]:
    """The parameters that are set, misspelt ones included, however often the cells have run."""
    suspects = namespace.setdefault(_SUSPECTS, set())
    suspects |= namespace.keys() - namespace.pop(_SNAPSHOT, set(namespace))
    in_cell, outdated = _history(namespace)
    named = (suspects | in_cell | _NAMES) & namespace.keys() - outdated
    given = {
        name: namespace[name]
        for name in named
        if (namespace[name] is not None if name in _NAMES else _is_value(name, namespace[name]))
    }
    blocks = registry.settings_blocks()
    return given | {n: namespace[n] for n in blocks if isinstance(namespace.get(n), dict)}


def _cells(namespace: dict[str, Any]) -> list[str]:
    """The source of every cell that the kernel has run."""
    return namespace.get("In", [])


def _assigned(cell: str) -> set[str]:
    return set(re.findall(r"(?m)^(\w+) *=(?!=)", cell))


def _is_injected(cell: str) -> bool:
    return cell.startswith("# Parameters\n")


def _is_parameter_cell(cell: str) -> bool:
    return {"preset", "output_dir"} <= _assigned(cell) and not _is_injected(cell)


def _history(namespace: dict[str, Any]) -> tuple[set[str], set[str]]:
    """The names that the parameter cell set when it last ran, and those set only before that."""
    in_cell: set[str] = set()
    before: set[str] = set()
    since: set[str] = set()
    for cell in _cells(namespace):
        names = _assigned(cell)
        if _is_parameter_cell(cell):
            in_cell, before, since = names, before | since, set()
        since |= names
    return in_cell, before - since


def _injected(namespace: dict[str, Any]) -> set[str]:
    """The names that papermill has set since the parameter cell last ran."""
    names: set[str] = set()
    for cell in _cells(namespace):
        if _is_injected(cell):
            names |= _assigned(cell)
        elif _is_parameter_cell(cell):
            names = set()
    return names


def _is_value(name: str, found: Any) -> bool:
    """Imports and functions, as in a cell that defines a plug-in, are no misspelt parameters."""
    return not (name.startswith("_") or callable(found) or isinstance(found, ModuleType))


def _with_a_model(given: dict[str, Any], stated: set[str]) -> tuple[str | None, dict[str, Any]]:
    """With no preset named, a model alone gets the quickstart. More is a whole parameter file."""
    if stated - _WHERE:
        return None, given
    plain = load_params(None, given)
    stored = read_manifest(plain.folder)["stages"].get("data")
    if stored and stored["settings"] == settings_digest("data", plain):  # an earlier release's run
        return None, given
    return "quickstart", {"output_dir": None} | given


def _earlier_changes(stage: str, params: Params) -> dict[str, Any]:
    records = read_manifest(params.folder)["stages"]
    place = list(STAGES).index(stage)
    earlier = [s for i, s in enumerate(STAGES) if i < place or {s, stage} <= {*METHOD_STAGES}]
    found = (records[s].get("changes", {}) for s in earlier if s != stage and s in records)
    return {name: value for changes in found for name, value in changes.items()}


def _to_hand_on(stage: str, given: dict[str, Any], params: Params) -> dict[str, Any]:
    """Notebook 01 hands on all that it was given, and each other one the blocks that it owns."""
    blocks = given.keys() - {"launch", "output_dir"}
    blocks &= set(_OWN_BLOCKS.get(stage, blocks if stage == "data" else ()))
    named = dict(flatten({name: given[name] for name in blocks}))
    return {
        name: value
        for name, value in flatten(params.model_dump(mode="json"))
        if any(f"{name}.".startswith(f"{key}.") for key in named)
    }
