"""The one rule for writing into a folder: only what the same kind of command wrote is replaced.

A marker in the folder lists the files that a command wrote. New files are written beside the old
ones, and take their place only when they are whole.
"""

import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from nbutils.errors import UnlearnError
from nbutils.files import file_sha256, read_json, write_json

MARKER, MANIFEST = "bias_unlearning.json", "manifest.json"
_WORK, _LOCK = ".bias_unlearning.partial", ".bias_unlearning.lock"


@dataclass(frozen=True)
class Kind:
    """A kind of folder that commands write."""

    name: str  # in a sentence, such as "an audit"
    writes: tuple[str, ...]  # patterns of the files that it may write
    # The files that an earlier release wrote there without listing them; none if it wrote none.
    unlisted: Callable[[Path], list[str]] = lambda folder: []
    is_precious: bool = False  # if so, it wants a folder of its own, and replacing takes `force`


RUN = Kind(
    "a run",
    (
        *("report.html", "results.csv", "variants.csv", "examples.csv", "repetition.csv"),
        *("verdict.json", "forecast.json", "generations.csv", "generations.jsonl"),
        *("data/*.jsonl", "edits/*", "scores/*", "figures/*.png", "tables/*"),
        "notebooks/0[1-7]_*[!d].ipynb",  # but not one that is unfinished
    ),
)


def check(folder: Path, kind: Kind, force: bool = False) -> None:
    """Refuse, before any work, a folder that could not be written without loss."""
    nearest = next(path for path in (folder, *folder.parents) if path.exists())
    if not nearest.is_dir():
        raise UnlearnError(f"Cannot write {folder}: {nearest} is a file. Name a folder.")
    try:
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise UnlearnError(f"Cannot write {folder}: {nearest}: {error.strerror}.") from None
    if nearest == folder:
        with _alone_in(folder):
            _replaceable(folder, kind, force)


@contextmanager
def replacing(
    folder: Path,
    kind: Kind,
    record: Mapping[str, Any] | None = None,
    force: bool = False,
    in_the_way: Callable[[Path], list[Path]] = lambda folder: [],
) -> Iterator[Path]:
    """Yield an empty folder, whose files replace the earlier ones only if the block finishes.

    `record` goes into the marker. The user's files that are `in_the_way` are renamed, not lost.
    """
    check(folder, kind, force)
    is_new, new = not folder.exists(), folder / _WORK / "new"
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with _alone_in(folder):
            old = _replaceable(folder, kind, force)  # another command may just have finished
            new.mkdir(parents=True)
            yield new
            names = sorted(p.relative_to(new).as_posix() for p in new.rglob("*") if p.is_file())
            marker = {**(record or {}), "kind": kind.name, "files": names}
            if not kind.is_precious:  # nobody is asked first, so a changed file must be noticed
                marker["sha256"] = {name: file_sha256(new / name) for name in names}
            write_json(new / MARKER, marker)
            moves = [(name, f"{_WORK}/old/{name}") for name in old]
            for path in in_the_way(folder):
                if path.name not in old:
                    print(
                        f"Renaming {path} to end in .kept, or it would be loaded with the export."
                    )
                    moves.append((path.name, f"{path.name}.kept"))
            moves += [(f"{_WORK}/new/{name}", name) for name in [*names, MARKER]]
            _move_all(folder, moves, kind)
    except OSError as error:
        raise UnlearnError(f"Could not write {folder}, which is unchanged: {error}") from error
    finally:
        if is_new:
            with suppress(OSError):
                folder.rmdir()


def _replaceable(folder: Path, kind: Kind, force: bool) -> list[str]:
    """Return the files that this kind of command wrote here. Refuse if others are at risk."""
    marker = _read_marker(folder)
    holds = marker.get("kind")
    if (folder / MANIFEST).exists():
        holds = RUN.name
    if holds not in (None, kind.name):
        advice = "and is not an export" if kind.is_precious else "whose files this would replace"
        raise UnlearnError(f"{folder} holds {holds}, {advice}. Choose another folder.")
    if holds == RUN.name:  # its manifest says which files are whose
        return []
    if kind.is_precious and not holds:
        if any(path.name not in (_WORK, _LOCK) for path in folder.iterdir()):
            raise UnlearnError(f"{folder} exists and is not an export. Choose a new folder.")
        return []
    if kind.is_precious and not force:
        raise UnlearnError(f"{folder} holds an earlier export. Add --force to replace it.")

    listed = [
        name for name in marker.get("files") or kind.unlisted(folder) if _is_inside(folder, name)
    ]
    ours = [name for name in listed if _is_as_written(folder, name, marker)]
    at_risk = {path for pattern in kind.writes for path in folder.glob(pattern)}
    if theirs := sorted(at_risk - {folder / name for name in ours}):
        raise _not_ours(theirs[0], kind)
    return [*ours, MARKER] if marker else ours


def _read_marker(folder: Path) -> dict[str, Any]:
    if not (folder / MARKER).exists():
        return {}
    with suppress(ValueError):
        marker = read_json(folder / MARKER)
        if isinstance(marker, dict) and isinstance(marker.get("files", []), list):
            return {"kind": "an export"} | marker  # the first markers were all exports'
    raise UnlearnError(
        f"{folder / MARKER} is damaged, so it is not an export. Choose a new folder."
    )


def _is_inside(folder: Path, name: object) -> bool:
    """A marker can come with a download, and must not reach beyond its folder."""
    path = folder / str(name)
    return path.is_file() and path.parent.resolve().is_relative_to(folder.resolve())


def _is_as_written(folder: Path, name: str, marker: Mapping[str, Any]) -> bool:
    checksum = marker.get("sha256", {}).get(name)
    return checksum is None or checksum == file_sha256(folder / name)


def _not_ours(path: Path, kind: Kind) -> UnlearnError:
    return UnlearnError(
        f"{path} is not from {kind.name}, or has been changed since, and would be replaced. "
        "Move it out of the way, or choose another folder."
    )


@contextmanager
def _alone_in(folder: Path) -> Iterator[None]:
    """Keep other commands out. Before and after, undo whatever was left half done."""
    lock = FileLock(folder / _LOCK, timeout=0)
    try:
        lock.acquire()
    except Timeout:
        raise UnlearnError(
            f"Another command is writing {folder}. Wait for it to end, or choose another folder."
        ) from None
    try:
        _undo(folder)
        yield
    finally:
        try:
            _undo(folder)
        finally:
            lock.release()
            with suppress(OSError):
                (folder / _LOCK).unlink()


def _move_all(folder: Path, moves: list[tuple[str, str]], kind: Kind) -> None:
    """Make all these renames or none. They are noted first, in case the process is killed."""
    vacated = {source for source, _ in moves}
    for _, target in moves:
        if target not in vacated and (folder / target).exists():
            raise _not_ours(folder / target, kind)
    write_json(folder / _WORK / "moves.json", moves)
    for source, target in moves:
        (folder / target).parent.mkdir(parents=True, exist_ok=True)
        (folder / source).replace(folder / target)
    (folder / _WORK / "moves.json").unlink()


def _undo(folder: Path) -> None:
    if (folder / _WORK / "moves.json").exists():
        for source, target in reversed(read_json(folder / _WORK / "moves.json")):
            stays_inside = (folder / source).resolve().is_relative_to(folder.resolve())
            if stays_inside and _is_inside(folder, target) and not (folder / source).exists():
                (folder / target).replace(folder / source)
                with suppress(OSError):  # a subfolder that was made for it
                    if (folder / target).parent != folder:
                        (folder / target).parent.rmdir()
    shutil.rmtree(folder / _WORK, ignore_errors=True)
