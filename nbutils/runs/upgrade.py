"""The one place where a manifest of an earlier release gets what today's code expects of it."""

from pathlib import Path
from typing import Any

from nbutils.files import read_json
from nbutils.records import Manifest
from nbutils.registry import BUILT_IN_BENCHMARKS
from nbutils.runs.checksums import product_of

REVISION = 3
# The first manifests described no methods or benchmarks. This is what they implied.
_FIRST = read_json(Path(__file__).with_name("format1.json"))
FIRST_METHODS: dict[str, dict[str, Any]] = _FIRST["methods"]
# These say what stored figures mean, so they stay as stored. All else about a built-in benchmark
# only says how to speak of it, and is taken from today's.
_AS_STORED = ("role", "unit", "metrics")


def upgraded(stored: Manifest, folder: Path) -> Manifest:
    """Return a manifest with all of today's fields. Nothing is written."""
    manifest: Any = {"stages": {}, "artifacts": {}, "checksums": {}} | stored
    if stored.get("revision") == REVISION:
        return manifest
    for stage, record in manifest["stages"].items():
        for field in "files", "kept", "variants":  # a published run leaves them out
            record.setdefault(field, [])
        if stage in manifest["artifacts"] and "settings" in record:
            record.setdefault("product", product_of(record, folder, manifest))
    if stored.keys() & {"parameters", "model", "data", "benchmarks"}:  # else the folder is new
        manifest["methods"] = FIRST_METHODS | manifest.get("methods", {})
        manifest["benchmarks"] = _descriptions(manifest.get("benchmarks", {}))
    return manifest | {"revision": REVISION}


def _descriptions(stored: dict[str, dict[str, Any]]) -> dict[str, dict[str, Any]]:
    from nbutils.benchmarks.catalogue import find_benchmark  # slow to import

    described = {}
    for name in BUILT_IN_BENCHMARKS:
        then = stored.get(name) or _FIRST["benchmarks"].get(name, {})
        today = find_benchmark(name).info.model_dump(mode="json")
        described[name] = today | {field: then[field] for field in _AS_STORED if field in then}
    return described | {name: info for name, info in stored.items() if name not in described}
