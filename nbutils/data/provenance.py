"""Where a table's rows came from: whose files they are, and whether those are as published."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from nbutils.data import sources
from nbutils.data.table import Table
from nbutils.files import file_sha256, resolve_path
from nbutils.params import Params
from nbutils.records import Source


def source_of(params: Params, table: Table) -> Source:
    """Return "built in", "starter", "public" or "own". Rows from no file at all count as own."""
    if table.files and all(path.is_relative_to(sources.BUILT_IN_DIR) for path in table.files):
        return "built in"
    given = {resolve_path(path) for path in params.own_data.model_dump().values() if path}
    known = [path.is_relative_to(params.data_folder) and path not in given for path in table.files]
    return params.data if known and all(known) else "own"


def _file_name(params: Params, path: Path) -> str:
    """A name that holds on another machine too."""
    folder = params.data_folder
    root = folder if path.is_relative_to(folder) else path.parent.parent
    return path.relative_to(root).as_posix()


def describe_table(params: Params, table: Table) -> dict[str, Any]:
    files = [_file_name(params, path) for path in table.files]
    return {"rows": len(table.rows), "dropped": table.dropped, "files": files}


def describe_files(params: Params, tables: Mapping[str, Table]) -> tuple[dict, list[str]]:
    """Each file's checksum, and notes on the public files that are not their publishers' own."""
    folder = params.data_folder
    described, differing, supplied = {}, [], []
    for path in sorted({path for table in tables.values() for path in table.files}):
        name, matches = _file_name(params, path), None
        if params.data == "public" and path.is_relative_to(folder):
            if not sources.pin_of(path, folder):
                supplied.append(name)
            else:
                matches = sources.matches_upstream(path, folder)
                if matches is False:  # None means that no checksum is pinned
                    differing.append(name)
        described[name] = {"sha256": file_sha256(path), "matches_upstream": matches}
    notes = []
    if differing:
        notes.append(f"These files differ from their publishers' copies: {', '.join(differing)}.")
    if supplied:
        notes.append(
            "These files were supplied in place of their publishers' downloads, and may be subsets "
            f"or stand-ins: {', '.join(supplied)}."
        )
    return described, notes
