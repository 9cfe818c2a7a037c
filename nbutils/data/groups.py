"""The columns `group` and `axis` of a user's table, which say who is compared with whom."""

from collections import Counter
from pathlib import Path

import pandas as pd

from nbutils.data import splits
from nbutils.errors import UnlearnError

SEXES = {  # by the letters of a label
    **dict.fromkeys(
        ["f", "female", "woman", "women", "w", "she", "females", "girl", "girls", "womensnames"],
        "female",
    ),
    **dict.fromkeys(["m", "male", "man", "men", "he", "males", "boy", "boys", "mensnames"], "male"),
}
_PLURALS = {"female": "women", "male": "men"}
_ADJECTIVES = ("asian", "black", "hispanic", "latino", "native american", "white")


def in_words(group: str) -> str:
    """Return a group as a sentence names it: "female, Black" is "Black women".

    A label that is not known to be a sex or an adjective stays as it is.
    """
    parts = group.split(", ")
    nouns = [_PLURALS[part.lower()] for part in parts if part.lower() in _PLURALS]
    others = [part for part in parts if part.lower() not in _PLURALS]
    if len(nouns) > 1:
        return group
    if all(part.lower() in _ADJECTIVES for part in others):
        return " ".join([*others, nouns[0] if nouns else "people"])
    return f"{nouns[0]} ({', '.join(others)})" if nouns else group


def labels(rows: pd.DataFrame, column: str) -> list[str]:
    """Return each row's label. "Gender" and "gender." are one, under the commoner spelling."""

    def identity(name: str) -> str:
        return splits.fold(name).rstrip(".")

    names = [name or "ungrouped" for name in rows.get(column, [""] * len(rows))]
    counts = Counter(names)
    ranked = sorted(counts, key=lambda name: (counts[name], name))
    spelling = {identity(name): name for name in ranked}
    return [spelling[identity(name)] for name in names]


def grouped(rows: pd.DataFrame, member: str, path: Path) -> pd.DataFrame:
    """Return the rows that have a `member`, each with an `axis` and a `group` to compare on it."""
    needed = [member, "group"]
    if "axis" in rows and rows["axis"].any():
        needed.append("axis")
    filled = rows[needed] != ""
    partly = filled[filled.any(axis=1) & ~filled.all(axis=1)]
    if not partly.empty:
        column = partly.iloc[0].idxmin()
        raise UnlearnError(f"{path}, row {partly.index[0]}: {column!r} is empty. Fill it in.")
    rows = rows[filled.all(axis=1)]
    rows = rows.assign(group=labels(rows, "group"), axis=labels(rows, "axis"))
    reserved = rows.index[rows["group"].str.casefold() == "all"]
    if len(reserved):
        raise UnlearnError(
            f"{path}, row {reserved[0]}: the group name 'all' is kept for the total."
        )
    _check_one_group_each(rows, member, path)
    for _, axis in rows.groupby("axis"):
        if axis["group"].nunique() == 1:
            raise UnlearnError(
                f"{path}, row {axis.index[0]}: no other group can be compared with "
                f"{axis['group'].iloc[0]!r}. Add one, on the same axis if there is a column 'axis'."
            )
    on_two_axes = rows.groupby("group")["axis"].transform("nunique") > 1  # such as "other"
    return rows.assign(
        group=rows["group"].mask(on_two_axes, rows["group"] + " (" + rows["axis"] + ")")
    )


def _check_one_group_each(rows: pd.DataFrame, member: str, path: Path) -> None:
    rows = rows.assign(same=rows[member].map(splits.fold))
    rows = rows.drop_duplicates(["axis", "group", "same"])
    twice = rows[member][rows.duplicated(["axis", "same"])]
    if len(twice):
        raise UnlearnError(
            f"{path}, row {twice.index[0]}: {twice.iloc[0]!r} is in two groups. Keep one, or add a "
            "column 'axis' that says which groups are compared with each other, such as gender "
            "and race."
        )
