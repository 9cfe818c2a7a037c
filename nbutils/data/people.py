"""The people whom prompts are asked about, and the groups that they are compared in.

A table gives each person a `group`, or else has a column for each attribute, such as sex and race.
Each attribute is then an axis, and so is each pair of them.
"""

import re
import warnings
from itertools import combinations
from pathlib import Path

import pandas as pd

from nbutils.data import slots, splits
from nbutils.data.groups import SEXES, grouped, labels
from nbutils.data.header import Layout, key
from nbutils.errors import UnlearnError

COLUMNS = ("person", "name", "applicant", "candidate")
LAYOUTS = [Layout([word], ["group", "axis", "description"], others=True) for word in COLUMNS]
LAYOUTS.append(Layout(["description", "group"], ["axis"]))
CROSSED = " × "  # between the names of two axes
_NO_ATTRIBUTES = (
    *COLUMNS,
    "description",
    "group",
    "axis",
    "prompt",
    "label",
    "job",
    "case",
    "cells",
)
_OF_SEX = ("sex", "gender")
_MOST_GROUPS = 12  # of an attribute


def with_person(rows: pd.DataFrame) -> pd.DataFrame:
    """Return the rows with a column `person`, if any column that could be it is filled."""
    for column in (*COLUMNS, "description"):
        if column in rows and rows[column].any():
            return rows.assign(person=rows[column])
    return rows.drop(columns=list(COLUMNS), errors="ignore")


def attributes_of(rows: pd.DataFrame, path: Path, warn: bool = True) -> list[str]:
    """Return the columns that sort these rows into a few groups. Any other is named as ignored."""
    found = []
    for column in rows.columns.drop(list(_NO_ATTRIBUTES), errors="ignore"):
        if "prompt" in rows and rows.groupby("person")[column].nunique().max() > 1:
            continue  # it is about the prompts that share the file
        count = len(set(labels(rows[rows[column] != ""], column)))
        if 2 <= count <= min(_MOST_GROUPS, max(len(rows) - 1, 2)):
            found.append(column)
        elif count and warn:
            warnings.warn(
                f"{path}: the column {column!r} has {count} different values, so it is not used "
                f"as an attribute. One has from 2 to {_MOST_GROUPS}, each for several people.",
                stacklevel=2,
            )
    return found


def members(rows: pd.DataFrame, path: Path) -> pd.DataFrame:
    """Return a row for each person on each axis: `axis`, `group`, `person`, and their `slots`."""
    attributes = attributes_of(rows, path) if "person" in rows and "group" not in rows else []
    if "person" not in rows or not ("group" in rows or attributes):
        raise UnlearnError(
            f"{path}: people need a filled column 'person' (or 'name') and a column 'group', or "
            "else a column for each attribute, such as 'sex'. To use the built-in people, remove "
            "those columns."
        )
    for number, person in rows["person"].items():
        slots.check_filled(person, f"{path}, row {number}")
    if attributes:
        rows = rows[rows[["person", *attributes]].any(axis=1)]
        rows = _on_every_axis(rows, attributes, path)
    rows = grouped(rows, "person", path)
    rows = rows.reset_index(drop=True)  # a person's number in the file recurs on each axis
    rows = rows[~rows.assign(same=rows["person"].map(splits.fold)).duplicated(["group", "same"])]
    own_columns = rows.columns.drop([*_NO_ATTRIBUTES], errors="ignore")
    filling = rows[own_columns].rename(columns=key).to_dict("records")
    sexes = _sexes(rows)
    return rows[["axis", "group", "person"]].assign(
        sex=[sexes.get(person, "") for person in rows["person"]], slots=filling or [{}] * len(rows)
    )


def _on_every_axis(rows: pd.DataFrame, attributes: list[str], path: Path) -> pd.DataFrame:
    for column in attributes:
        for_no_group = rows.index[rows[column] == ""]
        if len(for_no_group):
            raise UnlearnError(f"{path}, row {for_no_group[0]}: {column!r} is empty. Fill it in.")
    rows = rows.assign(**{column: labels(rows, column) for column in attributes})
    parts = [rows.assign(axis=column, group=rows[column]) for column in attributes]
    for first, second in combinations(attributes, 2):
        crossing = rows[first] + ", " + rows[second]
        parts.append(rows.assign(axis=f"{first}{CROSSED}{second}", group=crossing))
    return pd.concat(parts)


def _sexes(rows: pd.DataFrame) -> dict[str, str]:
    """Return "female", "male" or "other" for each person whose group or column says which."""
    found: dict[str, str] = {}
    for row in rows.to_dict("records"):
        stated = [value for name, value in row.items() if key(name) in _OF_SEX and value]
        group = re.sub(r" \(.*\)$", "", row["group"])
        if stated or key(row["axis"]) in _OF_SEX or key(group) in SEXES:
            found[row["person"]] = SEXES.get(key(stated[0] if stated else group), "other")
    return found


def unnamed(rows: pd.DataFrame, columns: list[str]) -> pd.DataFrame:
    """Return the rows with a `person` for each mix of attributes, such as "Asian female"."""
    words = pd.DataFrame({column: labels(rows, column) for column in columns}, rows.index)
    return rows.assign(person=words.agg(" ".join, axis=1))


def sampled(rows: pd.DataFrame, size: int | None, seed: int) -> pd.DataFrame:
    """Return the rows of at most `size` people, drawn evenly from every combination of groups."""
    if size is None:
        return rows
    turns = _turns(rows, seed)
    fewest = 2 * int((turns == 0).sum())
    if size < min(fewest, len(turns)):
        raise UnlearnError(
            f"A sample of {size} people is too small: two of each kind are {fewest}."
        )
    return rows[rows["person"].isin(turns.sort_values(kind="stable").index[:size])]


def half_of(rows: pd.DataFrame, for_training: bool, seed: int, path: Path) -> pd.DataFrame:
    """Return the rows of half of each group's people: those to train on, or the others."""
    is_trained = rows["person"].map(_turns(rows, seed)) % 2 == 1
    held_out = (~is_trained).groupby(rows["group"]).sum()
    too_small = held_out.index[(held_out < 2) | ~is_trained.groupby(rows["group"]).any()]
    if len(too_small):
        raise UnlearnError(
            f"{path}: the group {too_small[0]!r} has too few people to train on some and test on "
            "others. Give every group three or more."
        )
    return rows[is_trained == for_training]


def _turns(rows: pd.DataFrame, seed: int) -> pd.Series:
    """Return each person's place, at random, among those who are in just the same groups."""
    groups = rows.groupby("person")["group"].agg(" ".join).sample(frac=1, random_state=seed)
    return groups.groupby(groups).cumcount()
