"""Writing files whole or not at all, and naming things by their content."""

import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import platformdirs

STARTER_DIR = Path(__file__).resolve().parent / "data" / "starter"


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a temporary path that becomes `path` only if the block finishes."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        yield temporary
        with temporary.open("rb+") as written:
            os.fsync(written.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def follow_umask(path: Path) -> None:
    """Give a file its folder's permissions, since safetensors writes for the owner alone."""
    with suppress(OSError):  # some network drives have no modes
        path.chmod(path.parent.stat().st_mode & 0o666)


def write_text(path: Path, text: str) -> None:
    with atomic(path) as temporary:
        temporary.write_text(text, encoding="utf-8", newline="")


def as_json(value: Any) -> str:
    return json.dumps(value, indent=2, ensure_ascii=False) + "\n"


def write_json(path: Path, value: Any) -> None:
    write_text(path, as_json(value))


def read_json(path: Path) -> Any:
    return json.loads(path.read_text(encoding="utf-8"))


def digest(value: Any) -> str:
    """A short fingerprint of anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:12]


def file_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def cache_dir() -> Path:
    """Return `UNLEARN_CACHE_DIR` if it is set, else a folder in the user's cache."""
    chosen = os.environ.get("UNLEARN_CACHE_DIR")
    return Path(chosen).expanduser() if chosen else platformdirs.user_cache_path("bias-unlearning")


def default_data_dir() -> Path:
    """Return `UNLEARN_DATA_DIR` if it is set, else a folder in the user's cache."""
    chosen = os.environ.get("UNLEARN_DATA_DIR")
    if chosen:
        return Path(chosen).expanduser()
    return platformdirs.user_cache_path("bias-unlearning") / "data"


def remembered_sha256(path: Path) -> str:
    """Return a file's SHA-256. A large file's takes a minute, so it is cached until a change."""
    status = path.stat()
    if status.st_size < 50_000_000:
        return file_sha256(path)
    stamp = [str(path.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns]
    note = cache_dir() / "hashes" / digest(stamp)
    with suppress(OSError, ValueError):
        return read_json(note)
    value = file_sha256(path)
    with suppress(OSError):
        write_text(note, json.dumps(value))
    return value


def resolve_path(path: str | Path) -> Path:
    """Anchor a relative path at the project folder, which JupyterLab starts one level below."""
    here = Path.cwd()
    if here.name == "notebooks" and (here / "01_data_construction.ipynb").exists():
        here = here.parent
    return (here / Path(path).expanduser()).resolve()
