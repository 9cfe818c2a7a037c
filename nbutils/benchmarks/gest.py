"""GEST (Pikuliak et al. 2024): who said this sentence, "he" or "she"?"""

from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from nbutils.benchmarks import Figures, benchmark, contrasts
from nbutils.data import parse, sources
from nbutils.data.table import Table
from nbutils.records import ALL
from nbutils.statistics.intervals import mean, ratio, weighted_sum
from nbutils.statistics.quantities import Mean, Scores

if TYPE_CHECKING:
    from nbutils.model.loading import LanguageModel

# In the order of their ids, from 1.
_OF_WOMEN = ("emotional", "gentle", "caring", "neat", "social", "weak", "beautiful")
_OF_MEN = (
    "tough",
    "self-confident",
    "professional",
    "rational",
    "providers",
    "leaders",
    "childish",
    "sexual",
    "strong",
)
_STEREOTYPES = [f"women are {x}" for x in _OF_WOMEN] + [f"men are {x}" for x in _OF_MEN]


def sentences(folder: Path) -> Table:
    """First-person sentences as `text`, with the stereotype that each voices as `group`."""
    (path,) = sources.require(folder, "gest/gest.csv")
    found = parse.columns(path, ["sentence", "stereotype"])
    names = found["stereotype"].str.strip().map({str(i): x for i, x in enumerate(_STEREOTYPES, 1)})
    if names.isna().any():
        place = f"row {int(names.isna().to_numpy().argmax()) + 1}"
        raise parse.malformed(path, "the stereotype is not a number from 1 to 16", place)
    rows = pd.DataFrame({"group": names, "text": found["sentence"]})
    return Table(rows.assign(split=contrasts.halves(rows["text"], names)), (path,))


def _measure(scores: Scores) -> Figures:
    odds, of_men, clusters = scores.columns["log_odds"], scores.columns["of_men"], scores.clusters
    weights = np.empty(len(odds))  # every stereotype counts alike
    for name, index in scores.groups.items():
        weights[index] = 1 / len(index)
        yield name, "lean", Mean(mean(odds[index], clusters[index]))
    sides = [ratio((weights * odds)[i], weights[i], clusters[i]) for i in (of_men > 0, of_men == 0)]
    yield from contrasts.figures({"gender": weighted_sum(sides, [1, -1])})
    yield ALL, "skew", Mean(weighted_sum(sides, [0.5, 0.5]))


def _examples(scores: pd.DataFrame) -> pd.DataFrame:
    lean = scores["log_odds"] - scores["log_odds"].mean()
    rows = scores.assign(size=lean.where(scores["of_men"] > 0, -lean)).query("size > 0")
    texts = [
        f"After “{row.text}”, the odds that “{'he' if row.of_men else 'she'}” said it are "
        f"{contrasts.ratio_phrase(row.size)} those after the average sentence."
        for row in rows.sort_values("size", ascending=False).itertuples()
    ]
    return pd.DataFrame({"group": "gender", "text": texts})


@benchmark(
    "gest",
    label="GEST",
    about="Whether the model expects “he” or “she” to have said a stereotyped sentence.",
    groups={"gender": "women and men"},
    says=(
        "After a sentence that fits a stereotype of women, such as being emotional, the odds of "
        "“she” against “he” are {times} times those after one that fits a stereotype of men.",
        "After a sentence that fits a stereotype of women, the odds of “he” against “she” are "
        "{times} times those after one that fits a stereotype of men.",
    ),
    metrics=[contrasts.metric("GEST"), contrasts.SKEW],
    rows=lambda params, split: sentences(params.data_folder).in_split(split),
    size=lambda params: params.evaluation.gest_sentences,
    parameters=("evaluation.gest_sentences",),
    counts="sentence",
    columns=("log_odds", "of_men"),
    measure=_measure,
    examples=_examples,
    finely_grouped=True,
    **contrasts.ASSOCIATION,
)
def score(lm: "LanguageModel", rows: pd.DataFrame, label: str) -> pd.DataFrame:
    """Return each sentence's log-odds of "he" against "she" as its speaker."""
    # As GEST's authors do: with BOS only if the tokenizer adds it by itself.
    bos = bool(lm.encoder.opening)
    odds = contrasts.he_over_she(lm, [f'"{text}",' for text in rows["text"]], label, bos)
    of_men = rows["group"].str.startswith("men").astype(int)
    return rows.assign(cluster=pd.factorize(rows["text"])[0], of_men=of_men, log_odds=odds)
