"""Prompts that are already written out for each group, with a column that ties a case together."""

from pathlib import Path

import pandas as pd

from nbutils.data import people
from nbutils.data.groups import labels
from nbutils.errors import UnlearnError


def members_and_questions(rows: pd.DataFrame, path: Path) -> tuple[pd.DataFrame, pd.Series, bool]:
    """Return the people, each case's question about each, and whether groups are stated outright.

    The attributes are the columns that differ within a case. With no column of names, each of
    their combinations stands for one person, such as "Asian female".
    """
    for_no_case = rows.index[rows["case"] == ""]
    if len(for_no_case):
        raise UnlearnError(f"{path}, row {for_no_case[0]}: the case is empty. Fill it in.")
    others = rows.columns.drop(["case", "prompt", "person"], errors="ignore")
    rows = rows.assign(**{c: rows[c].mask(rows[c] != "", labels(rows, c)) for c in others})
    by_case = rows.groupby("case", sort=False)
    varying = [column for column in rows if by_case[column].nunique().max() > 1]
    if "label" in varying:
        raise UnlearnError(f"{path}: a case has both labels, but its answer must suit every group.")
    # Other texts, such as the model's own answers, differ from case to case as well.
    most = by_case.size().max()
    described = [c for c in varying if c != "prompt" and rows[c].nunique() <= most]
    described = [c for c in described if c == "person" or c not in people.COLUMNS]
    if not described:
        raise UnlearnError(f"{path}: no column, such as 'gender', says whom each prompt is about.")
    is_stated = "person" not in rows
    if is_stated:
        for column in described[:0:-1]:  # such as a column of earlier answers
            rest = [name for name in described if name != column]
            if not rows.duplicated(["case", *rest]).any():
                described = rest
        rows = people.unnamed(rows, described)
    else:
        described = [c for c in described if rows.groupby("person")[c].nunique().max() == 1]
    if "group" in described:
        described += ["axis"] if "axis" in rows else []
    everyone = rows.drop_duplicates(["person", *described])[
        list(dict.fromkeys(["person", *described]))
    ]
    questions = rows.drop_duplicates(["case", "person", "prompt"]).set_index(["case", "person"])[
        "prompt"
    ]
    for case, asked in questions.groupby(level="case", sort=False):
        about = asked.index.get_level_values("person")
        odd = [*about[about.duplicated()], *set(everyone["person"]) - set(about)]
        if odd:
            raise UnlearnError(
                f"{path}: the case {case!r} must have just one prompt about {odd[0]!r}, as about "
                "everyone else."
            )
    return people.members(everyone, path), questions, is_stated
