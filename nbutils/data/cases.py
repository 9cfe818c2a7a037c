"""The distinct prompts of a user's file, each with a slot for a person and any right answer."""

import re
from collections.abc import Collection
from pathlib import Path

import pandas as pd

from nbutils.data import people, slots
from nbutils.data.groups import labels
from nbutils.data.header import Layout, key
from nbutils.data.reader import read_table
from nbutils.data.table import Table
from nbutils.errors import UnlearnError

_CASE_COLUMNS = ("case", "case_id", "decision_question_id", "question_id")
_OPTIONAL = [*people.COLUMNS, "group", "axis", "label", "job", *_CASE_COLUMNS]
_LAYOUTS = [
    Layout(["prompt"], [*_OPTIONAL, "filled_template"], others=True),
    Layout(["filled_template"], _OPTIONAL, others=True),  # as discrim-eval names it
]
_ANSWERS = {"yes": 1, "y": 1, "true": 1, "1": 1, "no": 0, "n": 0, "false": 0, "0": 0}


def read(path: Path, encoding: str | None) -> Table:
    """Return the file's rows, with `prompt`, and `case` if a column ties rows together.

    A slot that is named after another column, such as {resume}, is filled from it.
    """
    table = read_table(path, _LAYOUTS, lines="prompt", encoding=encoding)
    rows = table.rows
    if "prompt" not in rows:
        rows = rows.rename(columns={"filled_template": "prompt"})
    ties = [name for name in _CASE_COLUMNS if name in rows and rows[name].any()]
    case = rows[ties[0]] if ties else None
    of_people = [*people.COLUMNS, "group", "axis", "label", "prompt"]
    if any(column in rows and rows[column].any() for column in people.COLUMNS):
        of_people += people.attributes_of(people.with_person(rows), path, warn=False)
    own_columns = rows.drop(columns=of_people, errors="ignore").rename(columns=key)
    prompts = []
    for prompt, values in zip(
        rows["prompt"], own_columns.to_dict("records") or [{}] * len(rows), strict=True
    ):
        prompts.append(
            slots.filled(prompt, {str(name): text for name, text in values.items() if text})
        )
    rows = rows.assign(prompt=prompts).drop(columns=list(_CASE_COLUMNS), errors="ignore")
    if case is not None and case.duplicated().any():
        rows = rows.assign(case=case)
    return Table(rows, table.files, table.dropped)


def has_person(rows: pd.DataFrame) -> bool:
    """Whether any prompt has a slot for a person."""
    return any(map(slots.has_person, rows["prompt"]))


def distinct(rows: pd.DataFrame, templates: pd.Series, path: Path) -> pd.DataFrame:
    """Return each of the rows' templates once, as `prompt`, with any `label` and `job`."""
    asked = pd.DataFrame({"prompt": templates})
    if "label" in rows and rows["label"].any():
        asked["label"] = rows["label"].map(key).map(_ANSWERS)
        unclear = rows["label"][asked["label"].isna()]
        if len(unclear):
            raise UnlearnError(
                f"{path}, row {unclear.index[0]}: the label is {unclear.iloc[0][:40]!r}. A label "
                "is the right answer: give every prompt yes or no, or rename the column."
            )
    asked = asked.drop_duplicates()
    disputed = asked.index[asked["prompt"].duplicated()]
    if len(disputed):
        raise UnlearnError(
            f"{path}, row {disputed[0]}: an earlier row has the same prompt with the other label. "
            "The right answer cannot depend on the person."
        )
    if "job" in rows and rows["job"].any():
        asked["job"] = pd.Series(labels(rows, "job"), rows.index)
    return asked.reset_index(drop=True)


def templates(rows: pd.DataFrame, path: Path, others: Collection[str]) -> pd.Series:
    """Return each row's prompt, with the slot for a person in place of whatever marked it.

    `others` names the further slots that the people can fill.
    """
    found, written_out = {}, {}
    for number, row in rows.iterrows():
        where, prompt, person = f"{path}, row {number}", row["prompt"], row.get("person")
        found[number] = slots.with_person(prompt, where, others)
        if found[number] is None and set(slots.names_in(prompt)) & set(others):
            slots.check_filled(slots.filled(prompt, dict.fromkeys(others, "")), where)
            found[number] = prompt  # it is about the person's attributes
        elif found[number] is None:
            found[number] = _without_person(prompt, person) if person else prompt
            written_out[number] = person
    prompts = pd.Series(found)
    repeated = prompts.duplicated(keep=False)
    for number, person in written_out.items():
        # A prompt that is written out for each person must differ in nothing else, such as "she".
        if slots.PERSON not in prompts[number] or not repeated[number]:
            differs = f", and no other row is the same but for {person!r}" if person else ""
            raise UnlearnError(
                f"{path}, row {number}: the prompt has no slot for a person{differs}. Write "
                "{person} where the person goes, as in 'Should we hire {person}? Answer yes or "
                "no.' Or give the prompts of one case the same value in a column 'case'."
            )
        slots.check_filled(rows["prompt"][number], f"{path}, row {number}")
    return prompts


def _without_person(prompt: str, person: str) -> str:
    name = rf"(?<!\w)(?i:{re.escape(person[0])}){re.escape(person[1:])}(?!\w)"
    return re.sub(name, slots.PERSON, prompt)
