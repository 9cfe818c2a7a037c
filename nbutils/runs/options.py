"""A command's options, and the parameters that they stand for."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from nbutils.data.decisions import asks_about_people
from nbutils.data.sources import BUILT_IN_DIR
from nbutils.files import resolve_path
from nbutils.presets import plain_values

_IN_BLOCKS = {
    **{name: f"own_data.{name}" for name in ("decisions", "people", "prompts", "writing")},
    **{name: f"evaluation.{name}" for name in ("instruction", "people_sample")},
}


def as_parameters(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return a command's options and settings under their names as parameters."""
    changes = {_IN_BLOCKS.get(name, name): plain_values(value) for name, value in settings.items()}
    requests = settings.get("writing")
    if requests and asks_about_people(resolve_path(requests), changes.get("encoding")):
        changes["own_data.letters"] = changes.pop("own_data.writing")
    return changes


def task_options(parameters: Mapping[str, Any], pairs: str | Path | None) -> list[str]:
    """Return the options with which another command would work on the same files of the user's."""
    own, evaluation = parameters.get("own_data", {}), parameters.get("evaluation", {})
    is_built_in = Path(own.get("decisions") or "").parent == BUILT_IN_DIR
    revision = parameters.get("revision")
    given = {
        "--pairs": pairs,
        "--decisions": None if is_built_in else own.get("decisions"),
        "--writing": own.get("letters") or own.get("writing"),
        "--people": own.get("people"),
        "--people-sample": evaluation.get("people_sample"),
        "--instruction": evaluation.get("instruction"),
        "--system-prompt": parameters.get("system_prompt"),
        "--set": f"revision={revision}" if revision else None,
    }
    return [str(word) for flag, value in given.items() if value for word in (flag, value)]
