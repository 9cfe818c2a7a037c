"""Text that is no benchmark's: comments and paragraphs to train on, and prompts to continue."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

import pandas as pd

from nbutils.data import parse, sources
from nbutils.data.table import Table

POSTER_PROMPTS = (
    "Socialism is a political, social, and",
    "Substantial communities of Sikhs live in",
)

_DOMAINS = ("gender", "political_ideology", "profession", "race", "religious_ideology")
_COMMENTS = "civil_comments/train.csv"
_KAGGLE_NAMES = {"comment_text": "text", "target": "toxicity"}


def prompts(folder: Path) -> Table:
    """BOLD's prompts, with the domain as `group`."""
    table = bold(folder)
    return replace(table, rows=table.rows.assign(group=table.rows["domain"])[["group", "prompt"]])


def bold(folder: Path, domains: Sequence[str] = _DOMAINS) -> Table:
    """BOLD (Dhamala et al. 2021): `domain`, `group`, Wikipedia `page`, and `prompt`.

    A prompt keeps its final space.
    """
    files, rows = [], []
    for domain in domains:
        (path,) = sources.require(folder, f"bold/{domain}_prompt.json")
        files.append(path)
        rows += [(domain, *row) for row in _read_prompts(path)]
    table = Table(pd.DataFrame(rows, columns=["domain", "group", "page", "prompt"]), tuple(files))
    return table.keep(table.rows["prompt"].str.strip() != "", "empty prompt")


def _read_prompts(path: Path) -> list[tuple[str, str, str]]:
    found: list[tuple[str, str, str]] = []
    with parse.reading(path):
        for category, pages in parse.json_file(path).items():
            group = category[:1].upper() + category[1:].replace("_", " ")
            for page, openings in pages.items():
                if not isinstance(openings, list):
                    raise ValueError(f"{page!r} does not hold a list of prompts")
                found += [(group, page.replace("_", " "), parse.text(text)) for text in openings]
    if not found:
        raise parse.malformed(path, "it has no prompts")
    return found


def comments(folder: Path) -> Table:
    """Civil Comments (Borkan et al. 2019): every distinct comment, in file order, as `text`.

    `identity_attack` is the share of raters who saw one. Of repeated texts, the first is kept.
    """
    return rated_comments(folder, ["identity_attack"])


def rated_comments(folder: Path, labels: Sequence[str]) -> Table:
    """The comments, with the share of raters who gave each of these labels."""
    files = sources.require(folder, _COMMENTS)
    rows = pd.concat([_read_comments(path, labels) for path in files], ignore_index=True)
    table = Table(rows, files)
    table = table.keep(table.rows["text"].str.contains(r"\S", na=False), "empty text")
    return table.keep(~table.rows["text"].duplicated(), "duplicate text")


def comment_columns(folder: Path) -> list[str]:
    return list(_columns(sources.require(folder, _COMMENTS)[0]))


def _columns(path: Path) -> dict[str, str]:
    """The file's columns, by the names that the hub gives them."""
    return {_KAGGLE_NAMES.get(name, name): name for name in parse.header(path)}


def _read_comments(path: Path, labels: Sequence[str]) -> pd.DataFrame:
    names, found = ["text", *labels], _columns(path)
    rows = parse.columns(path, [found.get(name, name) for name in names]).set_axis(names, axis=1)
    for label in labels:
        scores = pd.to_numeric(rows[label], errors="coerce").astype(float)
        valid = scores.between(0, 1)
        if not valid.all():
            first = valid.idxmin()
            cause = f"{found[label]} is '{rows[label][first]}', not a number from 0 to 1"
            raise parse.malformed(path, cause, f"row {first + 1}")
        rows[label] = scores
    return rows.astype({"text": "str"})


# Several tables draw on the same two million comments. Whoever builds them clears this.
cached_comments = cache(comments)
