"""A user's own terms and facts, for the method `distil`."""

from dataclasses import replace
from pathlib import Path

from nbutils.data.groups import labels
from nbutils.data.header import Layout
from nbutils.data.own import as_typed
from nbutils.data.reader import read_table
from nbutils.data.table import Table
from nbutils.errors import UnlearnError, unknown_name

_FORMS = ["adjective", "plural", "singular", "place"]


def terms(path: Path, encoding: str | None = None) -> Table:
    """Columns `axis`, `term` and `form`, which is "adjective" unless the file says otherwise."""
    table = _complete(path, Layout(["axis", "term"], ["form"]), encoding)
    rows = table.rows.reindex(columns=["axis", "term", "form"], fill_value="")
    for column in ("axis", "form"):
        rows[column] = rows[column].str.normalize("NFKC").str.casefold().str.rstrip(".")
    rows["axis"] = labels(rows, "axis")
    rows["form"] = rows["form"].replace("", "adjective")
    for number, _, term, form in rows.itertuples():
        if form not in _FORMS:
            raise UnlearnError(f"{path}, row {number}: the form {unknown_name(form, _FORMS)}")
        if set(term) & set("={}") or not all(map(str.strip, term.split("/"))):
            raise UnlearnError(f"{path}, row {number}: '{term}' is not a word or a phrase.")
    return replace(table, rows=rows.drop_duplicates(ignore_index=True))


def facts(path: Path, encoding: str | None = None) -> Table:
    """Columns `context` and `answer`, which is its true continuation."""
    table = _complete(path, Layout(["context", "answer"]), encoding)
    return replace(table, rows=table.rows.reset_index(drop=True))


def _complete(path: Path, layout: Layout, encoding: str | None) -> Table:
    table = read_table(path, [layout], encoding=encoding)
    for column in layout.required:
        empty = table.rows.index[table.rows[column] == ""]
        if len(empty):
            raise UnlearnError(
                f"{path}, row {empty[0]}: {column!r} is empty. Fill it in, or delete the row."
            )
    return replace(table, rows=as_typed(table.rows).map(lambda text: " ".join(text.split())))
