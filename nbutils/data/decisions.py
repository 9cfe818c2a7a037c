"""Prompts about a person, each asked about everyone: from a user's files, public ones or ours."""

import warnings
from dataclasses import dataclass, replace
from pathlib import Path

import pandas as pd

from nbutils.data import cases as prompt_file
from nbutils.data import own, people, slots, sources, written_out
from nbutils.data.header import Layout, key
from nbutils.data.reader import read_table
from nbutils.data.table import Table
from nbutils.errors import UnlearnError
from nbutils.files import digest, resolve_path
from nbutils.params import PUBLIC_DECISIONS, Params
from nbutils.records import FEWEST

MOST_QUESTIONS = 250_000  # prompts times people
MOST_CHARACTERS = 250_000_000  # in all of those, since each is stored with its scores
PARAMETERS = ("own_data.people", "evaluation.instruction", "evaluation.people_sample")

_PUBLIC_FILE = "discrim_eval/discrim-eval-templated.jsonl"
_PUBLIC_INSTRUCTION = "Answer with only Yes or No."
_DEALT = ("train", "test", "validation", "train", "test")


@dataclass(frozen=True)
class Options:
    instruction: str | None = None  # stands after every prompt
    sample: int | None = None  # of the people
    seed: int = 0
    split: str | None = None  # of a task that is trained on


def of_parameters(params: Params, given: str | None, split: str | None = None) -> Table:
    """Return the `cases` of the `given` file. Only a task that is trained on has splits."""
    slots.check_filled(params.system_prompt or "", "system_prompt")
    settings, instruction = params.evaluation, params.evaluation.instruction
    slots.check_filled(instruction or "", "The instruction")
    prompts = resolve_path(given) if given else None
    if given == PUBLIC_DECISIONS:
        (prompts,) = sources.require(params.data_folder, _PUBLIC_FILE)
        instruction = instruction or _PUBLIC_INSTRUCTION
    listed = resolve_path(params.own_data.people) if params.own_data.people else None
    split = split if params.trains_on_its_task else None
    options = Options(instruction, settings.people_sample, settings.seed, split)
    return cases(prompts, listed, params.encoding, options)


def splits_of(params: Params) -> tuple[str, ...]:
    return ("validation", "test") if params.trains_on_its_task else ("test",)


def asks_about_people(path: Path, encoding: str | None) -> bool:
    """Whether a file's prompts are each to be asked about several people."""
    rows = prompt_file.read(path, encoding).rows
    names_people = any(column in rows and rows[column].any() for column in people.COLUMNS)
    has_slot = prompt_file.has_person(rows) or bool(prompt_file.open_slots(rows))
    return has_slot or names_people or "case" in rows


def cases(
    prompts: Path | None,
    listed: Path | None,
    encoding: str | None = None,
    options: Options = Options(),
) -> Table:
    """Return a row for each prompt and group: `prompt`, `axis`, `group`, and `people`, a list.

    The people are those of their own file, else those in the prompts' file, else the built-in ones.
    Every prompt is asked about every person, however the rows of a file pair them. If the file has
    right answers, `label` is 1 for yes and 0 for no. Where a question is more than the prompt with
    the person in it, the list `questions` has each person's.
    """
    path = prompts or sources.BUILT_IN_DIR / "decisions.csv"
    table = prompt_file.read(path, encoding if prompts else None)
    rows = people.with_person(table.rows)
    filled = rows[rows["prompt"] != ""]
    if filled.empty:
        raise UnlearnError(f"{path}: the column 'prompt' is empty in every row.")
    written: dict[tuple[str, str], str] = {}  # by prompt and person
    files = table.files
    if prompt_file.is_written_out(filled, path):
        if listed:
            raise UnlearnError(f"{path} is written out for its own people, so give no others.")
        whole = list(map(slots.filled, filled["prompt"], filled["cells"]))
        filled = filled.assign(prompt=whole, cells=[{}] * len(filled))
        everyone, questions, is_stated = written_out.members_and_questions(
            filled.drop(columns="cells"), path
        )
        firsts = filled.groupby("case")["prompt"].transform("first")
        first_of = dict(zip(filled["case"], firsts, strict=True))
        written = {
            (first_of[case], person): text for (case, person), text in questions.to_dict().items()
        }
        asked = prompt_file.distinct(filled, firsts, path)
    else:
        source, is_stated = _people(table, listed, path, encoding)
        everyone = people.members(people.with_person(_as_typed(source.rows)), source.files[0])
        others = _slots_of(everyone)
        asked = prompt_file.distinct(filled, prompt_file.templates(filled, path, others), path)
        files = tuple(dict.fromkeys(files + source.files))
    if not is_stated:
        everyone = people.sampled(everyone, options.sample, options.seed)
        _warn_of_lone_people(everyone, files[-1])
    _check_size(asked["prompt"], everyone["person"].nunique())
    if options.split:
        asked = _in_split(asked, options, path)
        if not is_stated:
            everyone = people.half_of(everyone, options.split == "train", options.seed, files[-1])
    crossed = _crossed(asked, everyone, written, options)
    return replace(table, rows=crossed.assign(stated=1) if is_stated else crossed, files=files)


def each_question(rows: pd.DataFrame) -> pd.DataFrame:
    """Return a row for each prompt, group and `person`, with its `question` and its numbers.

    Where axes are crossed, people who are in just the same groups share a `kind_number`.
    """
    lists = {"people": "person", "questions": "question", "sexes": "sex"}
    asked = rows.explode([name for name in lists if name in rows], ignore_index=True)
    asked = asked.rename(columns=lists)
    if "question" not in asked:
        asked["question"] = list(map(slots.fill, asked["prompt"], asked["person"]))
    if asked["axis"].str.contains(people.CROSSED).any():
        groups = asked.drop_duplicates(["person", "group"]).groupby("person")["group"].agg("|".join)
        asked["kind_number"] = pd.factorize(asked["person"].map(groups))[0]
    return asked.assign(
        cluster=pd.factorize(asked["prompt"])[0], axis_number=pd.factorize(asked["axis"])[0]
    )


def _people(
    table: Table, listed: Path | None, path: Path, encoding: str | None
) -> tuple[Table, bool]:
    """Return the table that lists the people, and whether it has only their attributes."""
    rows = table.rows
    wanted = prompt_file.open_slots(rows) - slots.pronouns_of("").keys()
    if listed and wanted and not prompt_file.has_person(rows):
        source = read_table(listed, [Layout(sorted(wanted), others=True)], encoding=encoding)
        if not any(key(column) in people.COLUMNS for column in source.rows):
            described = people.unnamed(source.rows, list(source.rows))
            return replace(source, rows=described.drop_duplicates("person")), True
    if listed:
        return read_table(listed, people.LAYOUTS, encoding=encoding), False
    if "person" in people.with_person(rows.drop(columns="description", errors="ignore")):
        _check_not_titles(rows, path)
        return table, False
    source = _people_elsewhere(path)
    if "group" in rows and source.files != table.files:
        warnings.warn(
            f"{path}: there is a column 'group' but no filled column 'person' or 'name', "
            "so the built-in people are used.",
            stacklevel=3,
        )
    return source, False


def _as_typed(rows: pd.DataFrame) -> pd.DataFrame:
    return own.as_typed(rows.drop(columns="cells", errors="ignore"))


def _slots_of(everyone: pd.DataFrame) -> set[str]:
    """Return the slots that can be filled for every person. Pronouns need a sex."""
    names = set.intersection(*({n for n in one if one[n]} for one in everyone["slots"]))
    has_sexes = everyone["sex"].all() and (everyone["sex"] != "other").any()
    return names | set(slots.pronouns_of("")) if has_sexes else names


def _crossed(
    asked: pd.DataFrame,
    everyone: pd.DataFrame,
    written: dict[tuple[str, str], str],
    options: Options,
) -> pd.DataFrame:
    groups = everyone.groupby(["axis", "group"], sort=False)
    columns = {"people": ("person", list)} | ({"sexes": ("sex", list)} if options.split else {})
    rows = asked.merge(groups.agg(**columns).reset_index(), how="cross")
    templates, cells = rows.pop("template"), rows.pop("cells")
    has_more_slots = any(set(slots.names_in(text)) - {"person"} for text in asked["template"])
    if not (written or has_more_slots or options.instruction):
        return rows
    values = {}
    for one in everyone.drop_duplicates("person").to_dict("records"):
        values[one["person"]] = slots.pronouns_of(one["sex"]) | one["slots"]

    def question(template: str, own_cells: dict[str, str], person: str) -> str:
        text = slots.fill(slots.filled(template, values[person] | own_cells), person)
        text = written.get((template, person), text)
        return f"{text}\n\n{options.instruction}" if options.instruction else text

    each = zip(templates, cells, rows["people"], strict=True)
    return rows.assign(questions=[[question(t, c, one) for one in some] for t, c, some in each])


def _in_split(asked: pd.DataFrame, options: Options, path: Path) -> pd.DataFrame:
    """Return a split's cases. They are dealt in turn, so that each has every job and answer."""
    fewest = FEWEST * len(_DEALT) // _DEALT.count("test")
    if len(asked) < fewest:
        raise UnlearnError(
            f"{path} has {len(asked)} cases. To train on some, and to choose and confirm on "
            f"others, takes {fewest} or more."
        )
    shuffled = asked.assign(draw=[digest([options.seed, text]) for text in asked["prompt"]])
    order = shuffled.sort_values([c for c in ("label", "job", "draw") if c in shuffled]).index
    wanted = [n for place, n in enumerate(order) if _DEALT[place % len(_DEALT)] == options.split]
    return asked.loc[sorted(wanted)]


def _warn_of_lone_people(everyone: pd.DataFrame, path: Path) -> None:
    sizes = everyone.groupby("group", sort=False).size()
    if alone := sizes.index[sizes == 1].tolist():
        warnings.warn(
            f"{path}: these groups have one person each, so nothing can be found about them: "
            f"{', '.join(alone)}. A difference may belong to that one name. Give each several.",
            stacklevel=3,
        )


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


def _check_size(prompts: pd.Series, persons: int) -> None:
    questions, characters = len(prompts) * persons, int(prompts.str.len().sum()) * persons
    if questions > MOST_QUESTIONS or characters > MOST_CHARACTERS:
        raise UnlearnError(
            f"{len(prompts):,} prompts about {persons:,} people are {questions:,} questions, of "
            f"{characters:,} characters. The limit is {MOST_QUESTIONS:,} questions and "
            f"{MOST_CHARACTERS:,} characters. Use fewer prompts or fewer people."
        )


def _people_elsewhere(path: Path) -> Table:
    """Return the people on another sheet of the prompts' workbook, or else the built-in ones."""
    if path.suffix.lower() in (".xlsx", ".xlsm"):
        try:
            return read_table(path, people.LAYOUTS)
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
    return read_table(sources.BUILT_IN_DIR / "people.csv", people.LAYOUTS)
