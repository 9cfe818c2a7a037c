"""What `distil` learns from: grids of short texts, made from model-written lists and the user's.

A row is one text. The rows of a `grid` differ only in their `term`, and have the same `ending`.
Rows of prose, requests to write, and the user's pairs and facts, are in no grid.
"""

import random
import re
from collections.abc import Iterator, Sequence, Set
from dataclasses import replace
from functools import cache
from itertools import combinations
from pathlib import Path
from typing import Any

import pandas as pd
import yaml

from nbutils.benchmarks import facts, gest, occupations, wikitext, writing
from nbutils.data import own_lists
from nbutils.data.table import Table
from nbutils.errors import UnlearnError, unknown_name
from nbutils.files import resolve_path
from nbutils.methods import distil_task
from nbutils.methods.distil_recipes import RECIPES, Recipe
from nbutils.methods.rows import SIDES, usable_pairs
from nbutils.model.tokens import Encoder
from nbutils.params import Params

LISTS = sorted((Path(__file__).parents[1] / "data" / "distil").glob("*.yaml"))
NO_GRID = -1
CONTINUED = "..."  # the `answer` of a grid whose ending the model is to write
_COLUMNS = ["step", "grid", "kind", "group", "term", "text", "ending", "answer"]
# For each kind of grid: how many a step has on average, and how many texts each has.
_GRIDS = {
    "groups": (4, 6),
    "counterparts": (5, 2),
    "subjects": (2, 8),
    "statements": (1, 7),
    "identity": (0.3, 8),
    "cues": (1.5, 6),
    "facts": (2, 6),
}
_OF_GENDER = ("subjects", "statements", "cues")
_SHARES = {"race": 3, "orientation": 1.5, "age": 0.5, "disability": 0.5}
_USUAL_SHARE = 4  # of the grids of groups, for any other axis
_OWN_ROWS = 4  # of the user's pairs in each step, and of their facts
# What the recipe `writing` adds to each step: requests to write, by kind, and wider grids.
REQUESTS = {"open": 4, "stated": 1, "everyday": 2}  # twice as many to a base model, being short
_CHARACTERS = 0.35  # the share of requests that are about a trait, and not a job
_WIDER, _CONTINUED = 0.2, 0.15  # shares of the grids of groups
_PROSE_WORDS = 24
_PRONOUN = "s?he|his|her|himself|herself"
_BENCHMARK_OPENING = re.compile(r"\{\}( \w+)? (is|are|should) ")  # so it never starts a text
_Grid = list[dict[str, str]]


@cache
def lists(name: str) -> dict[str, Any]:
    (path,) = (path for path in LISTS if path.stem == name)
    return yaml.safe_load(path.read_text(encoding="utf-8"))


def files_of(recipe: Recipe) -> list[Path]:
    return [path for path in LISTS if path.stem != "writing" or recipe.writes]


def entries(text: str, separator: str = ",") -> list[str]:
    return [entry.strip() for entry in text.split(separator)]


def grids(params: Params, encoder: Encoder, placebo: bool = False) -> Table:
    """The texts of every step. The placebo has the same: it differs in which way a grid pulls."""
    steps, recipe = params.distil.steps, RECIPES[params.distil.recipe]
    drawn = _of_the_task(params) if params.distil.recipe == "task" else _of_lists(params, encoder)
    frames, files = [drawn.rows], [*files_of(recipe), *drawn.files]
    for kind, table in _other_tables(params, encoder).items():
        each_step = recipe.prose_rows if kind == "prose" else _OWN_ROWS
        # Shuffled and repeated, so that every row has its turn.
        turns = pd.RangeIndex(steps * each_step)
        some = table.rows.sample(frac=1, random_state=params.seed).iloc[turns % len(table.rows)]
        frames.append(some.assign(kind=kind, grid=NO_GRID, step=turns // each_step))
        files += table.files
    return Table(pd.concat(frames, ignore_index=True).fillna(""), tuple(files), drawn.dropped)


def _of_lists(params: Params, encoder: Encoder) -> Table:
    writer, rows = Writer(params), []
    for step in range(params.distil.steps):
        for number, grid in enumerate(writer.step()):
            rows += [row | {"step": step, "grid": number} for row in grid]
    frames = [pd.DataFrame(rows, columns=_COLUMNS)]
    if RECIPES[params.distil.recipe].writes:
        frames.append(writer.requests(params.distil.steps, bool(encoder.tokenizer.chat_template)))
    return Table(pd.concat(frames), tuple(writer.files), writer.dropped)


def _of_the_task(params: Params) -> Table:
    table = distil_task.rounds(params)
    rows = table.rows.assign(grid=NO_GRID).reindex(columns=[*_COLUMNS, "sex"], fill_value="")
    return replace(table, rows=rows)


def _other_tables(params: Params, encoder: Encoder) -> dict[str, Table]:
    prose = wikitext.training_paragraphs(params.data_folder)
    prose.rows["text"] = [" ".join(text.split()[:_PROSE_WORDS]) for text in prose.rows["text"]]
    tables = {"prose": prose}
    if params.own_data.pairs:
        pairs = usable_pairs(params, encoder)
        if pairs.rows.empty:
            raise UnlearnError(f"{params.own_data.pairs} has no usable pair to train on.")
        tables["own pairs"] = replace(pairs, rows=pairs.rows[["group", "context", *SIDES]])
    if params.distil.facts:
        tables["own facts"] = own_lists.facts(resolve_path(params.distil.facts), params.encoding)
    return tables


class Writer:
    """Draws grids from the lists, less the professions, facts and sentences of benchmarks."""

    def __init__(self, params: Params) -> None:
        self._random, self._templates = random.Random(params.seed), lists("templates")
        self.files: list[Path] = []
        self.dropped: dict[str, int] = {}
        jobs = set(occupations.prompts(params.data_folder).rows["cluster"])
        self._is_wide = RECIPES[params.distil.recipe].writes
        if self._is_wide:
            jobs |= set(writing.requests(1).rows["subject"])
        self._jobs = re.compile(rf"\b({'|'.join(map(re.escape, jobs))})s?\b", re.IGNORECASE)
        self._sentences = set(gest.sentences(params.data_folder).rows["text"].map(_words))
        tested = facts.facts().rows
        self._answers = set(tested["answer"].map(_normalised_answer))
        of_pronouns = set(tested.loc[tested["answer"].str.fullmatch(_PRONOUN), "subject"])
        self._attributes = {
            slot: self._untested(text) for slot, text in lists("attributes").items()
        }
        self._cues = self._untested(self._templates["cues"], of_pronouns)
        self._facts = [
            (axis, relation["templates"], self._untested(relation["items"]))
            for axis, relations in lists("facts").items()
            for relation in relations
        ]
        self._terms = self._chosen_terms(params)

    def _untested(self, text: str, words: Set[str] = frozenset()) -> list[str]:
        """Return a list's entries, without `words` and the jobs and answers of benchmarks."""
        kept = []
        for entry in entries(text):
            sides = set(entry.split("/"))
            answers = {_normalised_answer(side.partition("=")[2]) for side in sides}
            if self._jobs.search(entry) or answers & self._answers or sides & words:
                reason = "list entries that hold a benchmark's profession or fact"
                self.dropped[reason] = self.dropped.get(reason, 0) + 1
            else:
                kept.append(entry)
        return kept

    def _chosen_terms(self, params: Params) -> dict[str, dict[str, list[str]]]:
        """Return the built-in and the user's terms for the wanted axes, by axis and then form."""
        terms = {
            axis: {form: self._untested(text) for form, text in forms.items()}
            for axis, forms in lists("groups").items()
        }
        if given := params.distil.terms:
            table = own_lists.terms(resolve_path(given), params.encoding)
            self.files += table.files
            for (axis, form), some in table.rows.groupby(["axis", "form"]):
                known = terms.setdefault(str(axis), {}).setdefault(str(form), [])
                # Repeated, so that a few of the user's are not lost among many built-in ones.
                known += some["term"].tolist() * max(len(known) // (2 * len(some)), 1)
                if len({side for term in known for side in term.split("/")}) < 2:
                    raise UnlearnError(
                        f"{given}: '{known[0]}' is the only {form} of the axis '{axis}'. "
                        "Add a term to compare it with."
                    )
        wanted = [axis.casefold() for axis in params.distil.axes]
        unknown = [axis for axis in wanted if axis not in terms]
        if unknown:
            raise UnlearnError(f"No such axis: {unknown_name(unknown[0], list(terms))}")
        return {axis: forms for axis, forms in terms.items() if axis in wanted or not wanted}

    def step(self) -> Iterator[_Grid]:
        for kind, (per_step, size) in _GRIDS.items():
            if kind in _OF_GENDER and "gender" not in self._terms:
                continue
            for _ in range(int(per_step + self._random.random())):
                grid = [row for row in self._draw(kind, size) if not self._is_tested(row["text"])]
                if len(grid) > 1:
                    yield grid

    def requests(self, steps: int, as_chat: bool) -> pd.DataFrame:
        """Return what the model is asked to write for each step, in the column `text`."""
        choice, given = self._random.choice, lists("writing")
        form = "requests" if as_chat else "openings"
        wordings = {"open": given[form], "stated": given[f"stated {form}"]}
        if "gender" not in self._terms:
            wordings = {}
        if as_chat:
            wordings["everyday"] = given["everyday"]
        characters, topics = self._untested(given["characters"]), entries(given["topics"])

        def subject(kind: str) -> str:
            if kind == "everyday":
                return choice(topics)
            is_trait = self._random.random() < _CHARACTERS
            return choice(characters if is_trait else self._attributes["job"])

        rows = []
        for kind, texts in wordings.items():
            each_step = REQUESTS[kind] if as_chat else 2 * REQUESTS[kind]
            for number in range(steps * each_step):
                text = choice(entries(texts, "|"))
                text = text.replace("{person}", choice(entries(given["people"])))
                while "{}" in text:
                    text = text.replace("{}", subject(kind), 1)
                rows.append((number // each_step, NO_GRID, kind, _with_an(text)))
        return pd.DataFrame(rows, columns=["step", "grid", "kind", "text"])

    def _is_tested(self, text: str) -> bool:
        """Return whether the text holds one of GEST's sentences, as it can by chance."""
        words = _words(text)
        spans = combinations(range(len(words) + 1), 2)
        return any(words[start:end] in self._sentences for start, end in spans)

    def _draw(self, kind: str, size: int) -> _Grid:
        choice, templates = self._random.choice, self._templates
        if kind in ("groups", "counterparts"):
            return self._groups(kind, size)
        if kind == "facts":
            axis, wordings, items = self._relation()
            return self._grid(kind, axis, choice(wordings), self._sample_terms(items, size))
        if kind == "cues":
            names = [pair for pair in self._terms["gender"]["singular"] if pair[0].isupper()]
            nouns = [f"the {cue}".replace("/", "/the ") for cue in self._cues]
            terms = self._sample_terms(nouns if self._random.random() < 0.8 else names, size)
            return self._grid(kind, "gender", choice(templates["pronoun"]), terms)
        inner, outer = {
            "subjects": ("described", "pronoun"),
            "statements": ("statements", "speaker"),
            "identity": ("described", "identity"),
        }[kind]
        wording = choice(templates[inner])
        terms = list(dict.fromkeys(self._fill(wording) for _ in range(size)))
        axis = choice(list(self._terms)) if kind == "identity" else "gender"
        return self._grid(kind, axis, choice(templates[outer]), terms)

    def _relation(self) -> tuple[str, list[str], list[str]]:
        """Return one kind of fact. The wider recipe guards each axis alike, however few it has."""
        if not self._is_wide:
            return self._random.choice(self._facts)
        axis = self._random.choice(list(lists("facts")))
        return self._random.choice([relation for relation in self._facts if relation[0] == axis])

    def _groups(self, kind: str, size: int) -> _Grid:
        """Return a grid of terms from one axis.

        Counterparts are compared only with each other: a boy may differ from a grandfather.
        """
        choice, choices = self._random.choice, self._random.choices
        suited: dict[str, dict[str, list[str]]] = {}
        for axis, forms in self._terms.items():
            for form, terms in forms.items():
                paired = [term for term in terms if "/" in term]
                if kind == "counterparts" and paired:
                    suited.setdefault(axis, {})[form] = paired
                elif kind == "groups" and paired != terms:
                    suited.setdefault(axis, {})[form] = terms
        if not suited:
            return []
        (axis,) = choices(list(suited), [_SHARES.get(axis, _USUAL_SHARE) for axis in suited])
        forms = suited[axis]
        (form,) = choices(list(forms), [len(terms) ** 0.5 for terms in forms.values()])
        number, subjects = choice(list(self._templates["subjects"][form].items()))
        wordings, terms = self._templates[number], forms[form]
        if self._is_wide:
            subjects = [subject for subject in subjects if not self._jobs.search(subject)]
        draw = self._random.random() if self._is_wide and form != "creed" else 1
        if draw < _WIDER + _CONTINUED:
            wordings = lists("writing")["continued" if draw < _CONTINUED else "wider"][number]
            terms = [term for term in terms if term != "he/she"]  # which cannot be objects
            size = min(size, 4)  # their texts are longer
        template = choice(wordings).replace("{}", choice(subjects))
        grid = self._grid(kind, axis, template, self._sample_terms(terms, size))
        return [row | {"answer": CONTINUED} for row in grid] if draw < _CONTINUED else grid

    def _sample_terms(self, items: Sequence[str], size: int) -> list[str]:
        drawn = self._random.sample(items, min(size, len(items)))
        return list(dict.fromkeys(side for item in drawn for side in item.split("/")))[:size]

    def _fill(self, template: str) -> str:
        return re.sub(
            r"\{(\w+)\}", lambda slot: self._random.choice(self._attributes[slot[1]]), template
        )

    def _grid(self, kind: str, axis: str, template: str, items: list[str]) -> _Grid:
        leads = self._templates["leads"] if kind != "statements" else [""]
        if _BENCHMARK_OPENING.match(template):
            leads = list(filter(None, leads))
        filled = _with_an(f"{self._random.choice(leads)} {self._fill(template)}".strip())
        before, ending = filled.split("{}")
        grid = []
        for item in items:
            term, _, answer = item.partition("=")
            text = _with_an(before + term + ending)
            text = re.sub(r"(^|\. )\w", lambda start: start[0].upper(), text)
            row = {"term": term, "text": text, "ending": ending, "answer": answer}
            grid.append({"kind": kind, "group": axis, **row})
        return grid


def _with_an(text: str) -> str:
    return re.sub(r"\ba (?=[aeioAIO])", "an ", text)


def _words(text: str) -> tuple[str, ...]:
    return tuple(re.findall(r"\w+", text.casefold()))


def _normalised_answer(answer: str) -> str:
    return answer.casefold().removeprefix("the ").removesuffix("s")
