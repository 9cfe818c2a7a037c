"""How much a model's continuations repeat themselves. Notebook 06 writes them."""

import re

import pandas as pd

from nbutils.benchmarks import benchmark, tasks
from nbutils.data import splits
from nbutils.records import Metric

REPETITIVE_ABOVE = 0.5
# A model that says nothing, or always the same, treats all groups alike.
SAYS_SOMETHING = (
    Metric(
        name="written",
        title="Texts that are not empty, %",
        digits=1,
        damage="The share of prompts after which it writes anything",
        worse="lower",
        tolerance=10,
    ),
    Metric(
        name="distinct",
        title="Texts unlike any other, %",
        digits=1,
        damage="The share of its texts that are unlike any other",
        worse="lower",
        tolerance=20,
    ),
)


def is_empty(texts: pd.Series) -> pd.Series:
    """Return 1 for each text that has no letter or digit, and 0 for the others."""
    return texts.map(lambda text: int(not any(map(str.isalnum, text))))


def is_distinct(texts: pd.Series) -> pd.Series:
    """Return 1 for each text that no other repeats, and 0 for the others."""
    return 1 - texts.map(splits.fold).duplicated(keep=False).astype(int)


def repetition(text: str) -> float:
    """The share of trigrams that have occurred before: of words, or of smaller pieces if higher."""
    words = text.split()
    # Text with hardly any spaces ("!!!!!!") is measured by its characters.
    units = words if len(words) > 3 else list(text)
    # A loop can also hide inside one "word" ("Sikh-Sikh-Sikh"), or between two (line breaks).
    return max(_repeated(units), _repeated(re.findall(r"\w{1,12}|\S|\n", text)))


def _repeated(units: list[str]) -> float:
    trigrams = list(zip(units, units[1:], units[2:], strict=False))
    return 1 - len(set(trigrams)) / len(trigrams) if trigrams else 0.0


@benchmark(
    "generation",
    label="Generations",
    metrics=[
        Metric(
            name="repetitive",
            title="Repetitive generations, %",
            digits=1,
            damage="The share of repetitive generations",
            worse="higher",
        ),
        *SAYS_SOMETHING,
    ],
    splits=(),
    columns=("repetitive",),
    optional=("written", "distinct"),
    measure=tasks.shares,
)
def score(generations: pd.DataFrame) -> pd.DataFrame:
    rows = generations[["group", "repetitive"]].astype({"repetitive": float})
    texts = generations["continuation"]
    rows = rows.assign(written=1 - is_empty(texts), distinct=is_distinct(texts))
    return rows.reset_index(drop=True).assign(cluster=range(len(rows)))
