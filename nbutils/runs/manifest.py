"""manifest.json: what a run folder holds, and whether each stage's files are still current.

A stage records the parameters it ran with, and a digest of each thing it read and made. It stays
current while its parameters are unchanged and everything it read is what is there now,
and while its own files have the checksums that they were written with.
"""

import platform
import sys
import time
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path
from typing import Any

import psutil

from nbutils.errors import UnlearnError
from nbutils.files import read_json
from nbutils.params import Params
from nbutils.records import Manifest
from nbutils.runs.checksums import damaged
from nbutils.runs.upgrade import upgraded
from nbutils.stages import STAGES, settings_digest, watched

FORMAT_VERSION = 1
_PACKAGES = ("bias-unlearning", "torch", "transformers", "peft", "trl", "accelerate", "lm-eval")


def read_manifest(folder: Path) -> Manifest:
    path = folder / "manifest.json"
    if not path.exists():
        return upgraded({"format_version": FORMAT_VERSION}, folder)
    try:
        manifest = read_json(path)
        version = int(manifest["format_version"])
    except (ValueError, KeyError, TypeError):
        raise UnlearnError(
            f"{path} is damaged, or is not a run's manifest. Use another folder."
        ) from None
    if version > FORMAT_VERSION:
        raise UnlearnError(f"{folder} has the newer format {version}: upgrade bias-unlearning.")
    try:
        return upgraded(manifest, folder)
    except (ValueError, KeyError, TypeError, AttributeError):
        raise UnlearnError(f"{path} is damaged, and cannot be read. Use another folder.") from None


def describe_machine() -> dict[str, Any]:
    hardware = {
        "system": f"{platform.system()} {platform.machine()}",
        "cpu_cores": psutil.cpu_count(),
        "memory_gb": round(psutil.virtual_memory().total / 1e9),
    }
    if (torch := sys.modules.get("torch")) and torch.cuda.is_available():
        hardware["gpus"] = f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}"
    versions = {name: metadata.version(name) for name in _PACKAGES}
    return {"packages": {"python": platform.python_version()} | versions, "hardware": hardware}


def stale_stages(manifest: Manifest, folder: Path, params: Params) -> dict[str, str | None]:
    """The stages that are out of date, each with the lost or changed file to blame, if any."""
    stale: dict[str, str | None] = {}
    artifacts = dict(manifest["artifacts"])
    for stage in STAGES:
        record = manifest["stages"].get(stage)
        if not record:
            continue
        read = dict.fromkeys(watched(stage)) | record["read"]
        inputs_changed = any(artifacts.get(key) != was for key, was in read.items())
        if record["settings"] != settings_digest(stage, params) or inputs_changed:
            stale[stage] = None
        elif lost := damaged(folder, manifest, record["files"] + record["kept"]):
            stale[stage] = lost[0]
        if stage in stale and stage != "data":
            artifacts.pop(stage, None)
    return stale


def retire_stale_stages(manifest: Manifest, folder: Path, params: Params) -> None:
    """Forget stages that are out of date, and move their results to superseded/."""
    names = []
    for stage in stale_stages(manifest, folder, params):
        record = manifest["stages"].pop(stage)
        names += [*record["files"], f"notebooks/{STAGES[stage].notebook}.ipynb"]
        if stage != "data":  # tables keep their digests until they are rebuilt: most stay the same
            manifest["artifacts"].pop(stage, None)
    move_aside(folder, manifest, names)


def note_parameters(manifest: Manifest, params: Params) -> None:
    # A launch command is the cluster's business, not the study's.
    manifest["parameters"] = params.model_dump(mode="json", exclude={"launch"})


def move_aside(
    folder: Path, manifest: Manifest, names: Iterable[str], why: str = "Out of date"
) -> None:
    attic, moved = folder / "superseded" / time.strftime("%Y%m%d-%H%M%S"), []
    for name in names:
        manifest["checksums"].pop(name, None)
        if (folder / name).exists():
            destination = attic / name
            while destination.exists():
                destination = destination.with_stem(destination.stem + "_")
            destination.parent.mkdir(parents=True, exist_ok=True)
            (folder / name).replace(destination)
            moved.append(name)
    if moved:
        named = [name for name in ("report.html", "results.csv") if name in moved] or moved[:1]
        more = f" and {len(moved) - len(named)} more" if len(moved) > len(named) else ""
        print(f"{why}, so moved to superseded/{attic.name}: {', '.join(named)}{more}.")
