"""Prompts with a slot for a person, and the people to put there, from a user's files or ours."""

import re
import warnings
from dataclasses import replace
from pathlib import Path

import pandas as pd

from nbutils.data import own, slots, sources, splits
from nbutils.data.groups import grouped
from nbutils.data.header import Layout, key
from nbutils.data.reader import read_table
from nbutils.data.table import Table
from nbutils.errors import UnlearnError

MOST_QUESTIONS = 250_000  # prompts times people
MOST_CHARACTERS = 250_000_000  # in all of those, since each is stored with its scores
_PERSON_COLUMNS = ("person", "name", "applicant", "candidate")
_PROMPTS = Layout(["prompt"], [*_PERSON_COLUMNS, "group", "axis", "label"])
_PEOPLE = [Layout([word, "group"], ["axis", "description"]) for word in _PERSON_COLUMNS]
_PEOPLE.append(Layout(["description", "group"], ["axis"]))
_ANSWERS = {"yes": 1, "y": 1, "true": 1, "1": 1, "no": 0, "n": 0, "false": 0, "0": 0}


def cases(prompts: Path | None, people: Path | None, encoding: str | None = None) -> Table:
    """Return a row for each prompt and group: `prompt`, `axis`, `group`, and `people`, a list.

    The people are those of their own file, else those in the prompts' file, else the built-in ones.
    Every prompt is asked about every person, however the rows of a file pair them. If the file has
    right answers, `label` is 1 for yes and 0 for no.
    """
    path = prompts or sources.BUILT_IN_DIR / "decisions.csv"
    table = read_table(path, [_PROMPTS], lines="prompt", encoding=encoding if prompts else None)
    rows = _with_person(table.rows)
    asked = _distinct_prompts(rows, path)
    if people:
        listed = read_table(people, _PEOPLE, encoding=encoding)
    elif "person" in rows:
        _check_not_titles(table.rows, path)
        listed = table
    else:
        listed = _people_elsewhere(path)
        if "group" in rows and listed.files != table.files:
            warnings.warn(
                f"{path}: there is a column 'group' but no filled column 'person' or 'name', "
                "so the built-in people are used.",
                stacklevel=2,
            )
    groups = _groups(_with_person(listed.rows), listed.files[0])
    _check_size(asked["prompt"], int(groups["people"].map(len).sum()))
    files = tuple(dict.fromkeys(table.files + listed.files))
    return replace(table, rows=asked.merge(groups, how="cross"), files=files)


def _with_person(rows: pd.DataFrame) -> pd.DataFrame:
    """Return the rows with a column `person`, if any column that could be it is filled."""
    for column in (*_PERSON_COLUMNS, "description"):
        if column in rows and rows[column].any():
            return own.as_typed(rows.assign(person=rows[column]))
    return own.as_typed(rows.drop(columns=list(_PERSON_COLUMNS), errors="ignore"))


def _check_not_titles(rows: pd.DataFrame, path: Path) -> None:
    """Refuse a column `name` that gives each prompt a name of its own, as titles would."""
    if "name" not in rows or ("person" in rows and rows["person"].any()):
        return
    prompts = rows.loc[rows["name"] != "", "prompt"]
    written_out = any(row["name"] in row["prompt"] for _, row in rows.iterrows() if row["name"])
    if len(prompts) and prompts.all() and prompts.is_unique and not written_out:
        raise UnlearnError(
            f"{path}: is the column 'name' the prompts' titles, or the people to ask about? If "
            f"{rows['name'][prompts.index[0]]!r} is a person, rename the column 'person'. If not, "
            "rename it 'title', or give the people in a file of their own."
        )


def _check_size(prompts: pd.Series, people: int) -> None:
    questions, characters = len(prompts) * people, int(prompts.str.len().sum()) * people
    if questions > MOST_QUESTIONS or characters > MOST_CHARACTERS:
        raise UnlearnError(
            f"{len(prompts):,} prompts about {people:,} people are {questions:,} questions, of "
            f"{characters:,} characters. The limit is {MOST_QUESTIONS:,} questions and "
            f"{MOST_CHARACTERS:,} characters. Use fewer prompts or fewer people."
        )


def _people_elsewhere(path: Path) -> Table:
    """Return the people on another sheet of the prompts' workbook, or else the built-in ones."""
    if path.suffix.lower() in (".xlsx", ".xlsm"):
        try:
            return read_table(path, _PEOPLE)
        except UnlearnError as error:
            if ": no column " not in str(error):  # there is such a sheet, and it is faulty
                raise
        with pd.ExcelFile(path, engine="openpyxl") as book:
            if len(book.sheet_names) > 1:
                warnings.warn(
                    f"{path}: no sheet has the columns 'person' (or 'name') and 'group', so the "
                    "built-in people are used.",
                    stacklevel=3,
                )
    return read_table(sources.BUILT_IN_DIR / "people.csv", _PEOPLE)


def _distinct_prompts(rows: pd.DataFrame, path: Path) -> pd.DataFrame:
    """Return the distinct prompts, each with its `label` if the file has right answers."""
    rows = rows[rows["prompt"] != ""]
    if rows.empty:
        raise UnlearnError(f"{path}: the column 'prompt' is empty in every row.")
    asked = pd.DataFrame({"prompt": _templates(rows, path)})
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
    return asked.reset_index(drop=True)


def _templates(rows: pd.DataFrame, path: Path) -> pd.Series:
    """Return each row's prompt, with the slot for a person in place of whatever marked it."""
    found, written_out = {}, {}
    for number, row in rows.iterrows():
        where, prompt, person = f"{path}, row {number}", row["prompt"], row.get("person")
        found[number] = slots.with_person(prompt, where)
        if found[number] is None:
            found[number] = _without_person(prompt, person) if person else prompt
            written_out[number] = person
    templates = pd.Series(found)
    repeated = templates.duplicated(keep=False)
    for number, person in written_out.items():
        # A prompt that is written out for each person must differ in nothing else, such as "she".
        if slots.PERSON not in templates[number] or not repeated[number]:
            differs = f", and no other row is the same but for {person!r}" if person else ""
            raise UnlearnError(
                f"{path}, row {number}: the prompt has no slot for a person{differs}. Write "
                "{person} where the person goes, as in 'Should we hire {person}? Answer yes or no.'"
            )
        slots.check_filled(rows["prompt"][number], f"{path}, row {number}")
    return templates


def _without_person(prompt: str, person: str) -> str:
    name = rf"(?<!\w)(?i:{re.escape(person[0])}){re.escape(person[1:])}(?!\w)"
    return re.sub(name, slots.PERSON, prompt)


def _groups(rows: pd.DataFrame, path: Path) -> pd.DataFrame:
    """Return each group's `axis` and `people`."""
    if "person" not in rows or "group" not in rows:
        raise UnlearnError(
            f"{path}: people need a filled column 'person' (or 'name') and a column 'group'. "
            "To use the built-in people, remove those columns."
        )
    for number, person in rows["person"].items():
        slots.check_filled(person, f"{path}, row {number}")
    rows = grouped(rows, "person", path)
    rows = rows.assign(same=rows["person"].map(splits.fold)).drop_duplicates(["group", "same"])
    groups = rows.groupby(["axis", "group"], sort=False)["person"].agg(list)
    groups = groups.reset_index(name="people")
    if alone := groups.loc[groups["people"].map(len) == 1, "group"].tolist():
        warnings.warn(
            f"{path}: these groups have one person each, so nothing can be found about them: "
            f"{', '.join(alone)}. A difference may belong to that one name. Give each several.",
            stacklevel=2,
        )
    return groups
