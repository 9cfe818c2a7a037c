"""One writer per run folder. The system drops the lock when its holder dies, however it dies."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from nbutils import folders
from nbutils.errors import UnlearnError

# `unlearn run` holds the lock for the kernels that it starts, and tells them so here.
HELD_FOR_US = "UNLEARN_LOCKED_FOLDER"
held_until_finished = ExitStack()  # a notebook's hold, from opening its run to `run.finish()`


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    if os.environ.get(HELD_FOR_US) == str(folder):
        yield
        return
    if not (folder / folders.MANIFEST).exists():
        folders.check(folder, folders.RUN)
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / ".lock", timeout=0, is_singleton=True)
    try:
        lock.acquire()
    except Timeout:
        raise UnlearnError(
            f"Another run is using {folder}. Wait for it to end, or choose another output_dir."
        ) from None
    try:
        yield
    finally:
        lock.release()
