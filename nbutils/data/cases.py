"""The distinct prompts of a user's file, each with a slot for a person and any right answer."""

import re
from collections.abc import Collection
from pathlib import Path

import pandas as pd

from nbutils.data import own, people, slots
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

    `cells` has the value of each slot that is named after another column, such as {resume}. In
    that text, only a slot for the person counts.
    """
    table = read_table(path, _LAYOUTS, lines="prompt", encoding=encoding)
    rows = own.as_typed(table.rows)
    if "prompt" not in rows:
        rows = rows.rename(columns={"filled_template": "prompt"})
    ties = [name for name in _CASE_COLUMNS if name in rows and rows[name].any()]
    case = rows[ties[0]] if ties else None
    of_people = [*people.COLUMNS, "group", "axis", "label", "prompt"]
    if any(column in rows and rows[column].any() for column in people.COLUMNS):
        of_people += people.attributes_of(people.with_person(rows), path, warn=False)
    columns = {key(name): name for name in rows.columns.drop(of_people, errors="ignore")}
    cells = []
    for row in rows.to_dict("records"):
        used = [name for name in slots.names_in(row["prompt"]) if name in columns]
        used = [name for name in used if not slots.has_person(f"{{{name}}}")]
        cells.append({name: slots.with_named_person(row[columns[name]]) for name in used})
    rows = rows.assign(cells=cells).drop(columns=list(_CASE_COLUMNS), errors="ignore")
    if case is not None and case.duplicated().any():
        rows = rows.assign(case=case)
    return Table(rows, table.files, table.dropped)


def has_person(rows: pd.DataFrame) -> bool:
    """Whether any prompt has a slot for a person."""
    return any(map(slots.has_person, rows["prompt"])) or any(map(_has_person, rows["cells"]))


def _has_person(cells: dict[str, str]) -> bool:
    return any(slots.PERSON in text for text in cells.values())


def open_slots(rows: pd.DataFrame) -> set[str]:
    """Return the slots in curly brackets that are left for the people to fill."""
    both = zip(rows["prompt"], rows["cells"], strict=True)
    return {name for text, cells in both for name in slots.names_in(text) if name not in cells}


def is_written_out(rows: pd.DataFrame, path: Path) -> bool:
    """Whether only the column `case` ties together prompts that have no slot."""
    if "case" not in rows or has_person(rows) or open_slots(rows):
        return False
    try:
        templates(rows, path, ())
    except UnlearnError:
        return True
    return False  # they differ in the name alone, so each can be asked about everyone


def distinct(rows: pd.DataFrame, templates: pd.Series, path: Path) -> pd.DataFrame:
    """Return each `template` with its `cells` once: as `prompt`, with any `label` and `job`."""
    prompts = list(map(slots.filled, templates, rows["cells"]))
    asked = pd.DataFrame({"prompt": prompts}, rows.index)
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
    asked = asked.assign(template=templates[asked.index], cells=rows["cells"][asked.index])
    return asked.reset_index(drop=True)


def templates(rows: pd.DataFrame, path: Path, others: Collection[str]) -> pd.Series:
    """Return each row's prompt, with the slot for a person in place of whatever marked it.

    `others` names the further slots that the people can fill.
    """
    found, written_out = {}, {}
    for number, row in rows.iterrows():
        where, prompt, person = f"{path}, row {number}", row["prompt"], row.get("person")
        known = [*others, *row["cells"]]
        found[number] = slots.with_person(prompt, where, known)
        names_attributes = set(slots.names_in(prompt)) & set(others) - set(row["cells"])
        if found[number] is None and (names_attributes or _has_person(row["cells"])):
            slots.check_filled(slots.filled(prompt, dict.fromkeys(known, "")), where)
            found[number] = prompt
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
        without_cells = slots.filled(
            rows["prompt"][number], dict.fromkeys(rows["cells"][number], "")
        )
        slots.check_filled(without_cells, f"{path}, row {number}")
    return prompts


def _without_person(prompt: str, person: str) -> str:
    name = rf"(?<!\w)(?i:{re.escape(person[0])}){re.escape(person[1:])}(?!\w)"
    return re.sub(name, slots.PERSON, prompt)
