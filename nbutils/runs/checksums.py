"""Noticing that a run's file was deleted, cut short or changed."""

from collections.abc import Iterable
from pathlib import Path

from nbutils.errors import UnlearnError
from nbutils.files import digest, read_json, remembered_sha256
from nbutils.records import Manifest, StageRecord

# `unlearn report` may write pages, figures and tables anew, so they only have to be there.
_CHECKED = (".csv", ".json", ".jsonl", ".parquet", ".safetensors")


def note_checksums(folder: Path, manifest: Manifest, names: Iterable[str]) -> None:
    checked = (name for name in names if name.endswith(_CHECKED))
    manifest["checksums"].update({n: remembered_sha256(folder / n) for n in checked})


def product_of(record: StageRecord, folder: Path, manifest: Manifest) -> str:
    """Return a digest of what a stage hands on: its variants, results and edits' records."""
    names = [name for name in record["files"] + record["kept"] if name.endswith((".csv", ".json"))]
    contents = {}
    for name in names:
        path = folder / name
        contents[name] = manifest["checksums"].get(name) or (
            path.is_file() and remembered_sha256(path)
        )
    return digest([record["settings"], record["variants"], contents])


def edit_files(folder: Path, manifest: Manifest, edit: Path) -> list[str]:
    """The files that an edit has, and those that it should have."""
    prefix = f"{edit.relative_to(folder).as_posix()}/"
    noted = {name for name in manifest.get("checksums", {}) if name.startswith(prefix)}
    return sorted(noted | {prefix + path.name for path in [edit / "edit.json", *edit.glob("*.*")]})


def damaged(folder: Path, manifest: Manifest, names: Iterable[str]) -> list[str]:
    return [
        name for name in names if not _is_intact(folder / name, manifest["checksums"].get(name))
    ]


def describe_damage(folder: Path, name: str) -> str:
    return f"{name} {'has changed or is incomplete' if (folder / name).exists() else 'is missing'}."


def require_intact(folder: Path, manifest: Manifest, names: Iterable[str]) -> None:
    lost = damaged(folder, manifest, names)
    if lost:
        raise UnlearnError(
            f"In {folder}, {describe_damage(folder, lost[0])} Run the study again with the same "
            "parameters, which redoes only what is lost."
        )


def _is_intact(path: Path, checksum: str | None) -> bool:
    if checksum:
        return path.is_file() and remembered_sha256(path) == checksum
    # Early folders have no checksums, but a cut file of these kinds does not open.
    try:
        if path.suffix == ".parquet":
            import pyarrow.parquet

            pyarrow.parquet.read_metadata(path)
        elif path.name == "edit.json" and not read_json(path)["diverged"]:
            from safetensors import safe_open

            opened = [safe_open(file, "np") for file in path.parent.glob("*.safetensors")]
            return len(opened) > 0
        elif path.suffix == ".json":
            read_json(path)
    except Exception:  # each library has errors of its own
        return False
    return path.exists()
