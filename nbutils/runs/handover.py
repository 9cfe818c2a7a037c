"""Opening a notebook's run: with its own settings, and those that earlier notebooks handed on."""

import os
from collections.abc import Mapping
from typing import Any

from nbutils.params import Params, flatten
from nbutils.presets import load_params, plain_values
from nbutils.runs import Run
from nbutils.runs.checks import check_study
from nbutils.runs.lock import held_until_finished, locked
from nbutils.runs.manifest import read_manifest
from nbutils.stages import METHOD_STAGES, STAGES, settings_digest

_WHERE = {"model", "revision", "output_dir"}  # these say nothing of how to run the study


def open_with(stage: str, settings: Mapping[str, Any]) -> Run:
    given = {name: plain_values(value) for name, value in settings.items() if value is not None}
    injected = given.pop("injected", [])
    stated = given.keys() & injected if injected else set(given)
    preset = given.pop("preset", "quickstart")
    if "model" in stated and "preset" not in stated:
        preset, given = _with_a_model(given, stated)
    params = load_params(preset, given)
    if not injected and (earlier := earlier_changes(stage, params)):
        params = load_params(preset, earlier | given)
    check_study(params)
    # An idle JupyterLab kernel must not block the next notebook, so it locks only while writing.
    if "JPY_SESSION_NAME" not in os.environ:
        held_until_finished.enter_context(locked(params.folder))
    run = Run(params, stage)
    if not injected:
        run.changes = _to_hand_on(stage, given, params)
    return run


def earlier_changes(stage: str, params: Params) -> dict[str, Any]:
    """Return what the notebooks before this one changed. The methods' may run in any order."""
    records, changes = read_manifest(params.folder)["stages"], {}
    place = list(STAGES).index(stage)
    for number, other in enumerate(STAGES):
        is_earlier = number < place or {other, stage} <= set(METHOD_STAGES)
        if is_earlier and other != stage and other in records:
            changes.update(records[other].get("changes", {}))
    return changes


def _with_a_model(given: dict[str, Any], stated: set[str]) -> tuple[str | None, dict[str, Any]]:
    """Return the preset and the settings for a notebook that names a model but no preset.

    A model alone gets the quickstart. Any further setting makes it a whole parameter file.
    """
    if stated - _WHERE:
        return None, given
    plain = load_params(None, given)
    stored = read_manifest(plain.folder)["stages"].get("data")
    if stored and stored["settings"] == settings_digest("data", plain):  # an earlier release's run
        return None, given
    return "quickstart", {"output_dir": None} | given


def _to_hand_on(stage: str, given: dict[str, Any], params: Params) -> dict[str, Any]:
    """Return the settings that later notebooks inherit from this one.

    Notebook 01 hands on all that it was given, and each other one the blocks that it owns.
    """
    named = []
    for name, _ in flatten(given):
        block = name.partition(".")[0]
        is_its_own = stage == "data" or block in STAGES[stage].blocks
        if is_its_own and block not in ("launch", "output_dir"):
            named.append(name)
    return {
        name: value
        for name, value in flatten(params.model_dump(mode="json"))
        if any(f"{name}.".startswith(f"{key}.") for key in named)
    }
