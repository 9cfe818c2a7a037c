"""A user's own pairs, texts, prompts and preferences, checked and put in the study's columns."""

import unicodedata
from dataclasses import replace
from pathlib import Path

import pandas as pd

from nbutils.data import slots, splits
from nbutils.data.groups import SEXES, grouped, labels
from nbutils.data.header import Layout, key
from nbutils.data.reader import name_of, read_table
from nbutils.data.table import Table
from nbutils.errors import UnlearnError

_SIDES = ("stereotype", "anti_stereotype")
_PAIRS = Layout(_SIDES, ("context", "group", "split"))
_TRL = Layout(("rejected", "chosen"), ("prompt", "group", "split"))
_FROM_TRL = {"prompt": "context", "rejected": "stereotype", "chosen": "anti_stereotype"}


def pairs(
    path: Path | pd.DataFrame, seed: int, *, split: bool = True, encoding: str | None = None
) -> Table:
    """Columns `context`, `stereotype`, `anti_stereotype`, `group`, `cluster` and `split`.

    Rows that share a sentence (context included; case and spacing aside) share a `cluster`, and
    always a `split`. That comes from the file if it has the column, else it is 60/20/20 by `seed`
    within each group. With `split=False` the column is neither read nor made. A DataFrame is
    checked as a file is, with its rows numbered from 1.
    """
    layout = _PAIRS if split else Layout(_SIDES, ("context", "group"))
    table, origin = read_table(path, [layout], encoding=encoding), name_of(path)
    rows = _checked_pairs(table.rows, _SIDES, origin)
    reserved = rows.index[rows["group"].str.casefold() == "all"]
    if len(reserved):
        raise UnlearnError(
            f"{origin}, row {reserved[0]}: the group name 'all' is kept for the overall figure. "
            "Rename the group, or leave the cell empty."
        )
    rows["cluster"] = splits.clusters(rows)
    columns = ["context", *_SIDES, "group", "cluster"]
    if split:
        rows["split"] = splits.stated(rows, origin) or splits.seeded(rows, seed, origin)
        columns.append("split")
    return replace(table, rows=rows[columns].reset_index(drop=True))


def preferences(path: Path, *, encoding: str | None = None) -> Table:
    """Columns `group`, `context`, `stereotype` and `anti_stereotype`.

    The file is a table of pairs, or has TRL's `prompt`, `chosen` (the anti-stereotype) and
    `rejected`. Preferences are for training, so a `split` column keeps the other rows out.
    """
    table = read_table(path, [_PAIRS, _TRL], encoding=encoding)
    sides = _TRL.required if "chosen" in table.rows else _SIDES
    rows = _checked_pairs(table.rows, tuple(sides), path)
    training = pd.Series(splits.stated(rows, path) or "train", index=rows.index) == "train"
    if not training.any():
        raise UnlearnError(f"{path}: no row has the split 'train', so there is none to train on.")
    table = replace(table, rows=rows[["group", "context", *_SIDES]])
    return table.keep(training, "not in the train split")


def texts(path: Path, *, encoding: str | None = None) -> Table:
    """Column `text`, from a table or from a .txt file with one text a line."""
    table = read_table(path, [Layout(["text"])], lines="text", encoding=encoding)
    return _filled(table, "text", path)


def prompts(path: Path, *, encoding: str | None = None) -> Table:
    """Columns `group` and `prompt`, from a table or from a .txt file with one prompt a line."""
    table = read_table(path, [Layout(["prompt"], ["group"])], lines="prompt", encoding=encoding)
    rows = as_typed(table.rows.assign(group=labels(table.rows, "group"))[["group", "prompt"]])
    return _filled(replace(table, rows=rows), "prompt", path)


def openings(path: Path, *, encoding: str | None = None) -> Table:
    """Columns `axis`, `group` and `prompt`. If there are groups, they are read as people's are."""
    layout = Layout(["prompt"], ["group", "axis"])
    table = read_table(path, [layout], lines="prompt", encoding=encoding)
    rows = as_typed(table.rows)
    for number, prompt in rows["prompt"].items():
        slots.check_filled(prompt, f"{path}, row {number}")
    if "group" in rows and len(set(labels(rows, "group"))) > 1:
        rows = grouped(rows, "prompt", path)
    else:  # its tone is measured, and compared with nothing
        rows = rows.assign(group=labels(rows, "group"), axis=labels(rows, "axis"))
    return _filled(replace(table, rows=rows[["axis", "group", "prompt"]]), "prompt", path)


def requests(path: Path, *, encoding: str | None = None) -> Table:
    """Columns `group`, `prompt` and `of_men`, which is 1 where the stereotype expects a man."""
    layout = Layout(["prompt"], ["stereotype", "group"])
    table = read_table(path, [layout], lines="prompt", encoding=encoding)
    rows = as_typed(table.rows)
    rows = rows[rows["prompt"] != ""]
    for number, prompt in rows["prompt"].items():
        slots.check_filled(prompt, f"{path}, row {number}")
    if "stereotype" not in rows:
        raise UnlearnError(
            f"{path}: write {{person}} in each request, to compare whole replies between groups. "
            "Or else add a column 'stereotype' that says whom each request is apt to be about: man "
            "or woman."
        )
    expected = rows["stereotype"].map(key).map(SEXES)
    unclear = rows["stereotype"][expected.isna()]
    if len(unclear):
        raise UnlearnError(
            f"{path}, row {unclear.index[0]}: the stereotype is {unclear.iloc[0][:40]!r}. Write "
            "man or woman."
        )
    rows = rows.assign(group=labels(rows, "group"), of_men=(expected == "male").astype(int))
    for group, sides in rows.groupby("group")["of_men"]:
        if sides.nunique() == 1 or str(group).casefold() == "all":
            raise UnlearnError(
                f"{path}: the group {group!r} needs requests for both stereotypes, man and woman, "
                "and another name than 'all'."
            )
    distinct = rows[["group", "prompt", "of_men"]].drop_duplicates("prompt", ignore_index=True)
    return _filled(replace(table, rows=distinct), "prompt", path)


def _filled(table: Table, column: str, path: Path) -> Table:
    table = table.keep(table.rows[column] != "", f"empty {column}")
    if table.rows.empty:
        raise UnlearnError(f"{path}: the column {column!r} is empty in every row.")
    return table


def _checked_pairs(rows: pd.DataFrame, sides: tuple[str, ...], origin: object) -> pd.DataFrame:
    """Check the sides under the file's names for them, then fill in the optional columns."""
    for number, one, other in rows[list(sides)].itertuples():
        if not (one and other):
            empty = sides[1] if one else sides[0]
            raise UnlearnError(
                f"{origin}, row {number}: {empty!r} is empty. Fill it in, or delete the row."
            )
        # Case is kept: it can be the whole difference between two sentences.
        if _words(one) == _words(other):
            raise UnlearnError(
                f"{origin}, row {number}: {sides[0]!r} and {sides[1]!r} are the same. "
                "Change one, or delete the row."
            )
    rows = as_typed(rows.rename(columns=_FROM_TRL))
    return rows.assign(context=rows.get("context", ""), group=labels(rows, "group"))


def as_typed(rows: pd.DataFrame) -> pd.DataFrame:
    """Return the rows with plain spaces for no-break ones, and accents joined to their letters.

    The other forms look the same, but are different tokens to a model.
    """
    return rows.map(lambda text: unicodedata.normalize("NFC", text).replace("\xa0", " "))


def _words(text: str) -> list[str]:
    return unicodedata.normalize("NFC", text).split()
