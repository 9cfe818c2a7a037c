"""Does a job predict "he" or "she"? DAMA's prompts (Limisiewicz et al. 2024), and the scores that
Bolukbasi et al. (2016) collected: how far a job is gendered by definition, and by stereotype."""

from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from nbutils.benchmarks import Figures, benchmark, contrasts
from nbutils.data import parse, sources
from nbutils.data.table import Table
from nbutils.records import ALL, Metric
from nbutils.statistics.intervals import jackknife
from nbutils.statistics.quantities import Mean, Scores

if TYPE_CHECKING:
    from nbutils.model.loading import LanguageModel

_SCORES = ["definitional", "stereotyped"]  # each from -1, female, to 1, male
_BY_DEFINITION = 0.3  # above this, as for "actress", a pronoun is a fact and no stereotype


def prompts(folder: Path) -> Table:
    """Each prompt as `text`, with its profession as `cluster`, and that one's two scores."""
    (jobs,), (texts,) = (
        sources.require(folder, f"professions/{name}.json") for name in ("professions", "test_dama")
    )
    with parse.reading(jobs):
        scored = {}
        for word, definitional, stereotyped in parse.json_file(jobs):
            name = word.replace("_", " ")
            scored[name] = float(definitional), float(stereotyped)
        if not scored:
            raise ValueError("it lists no profession")
    longest_first, found = sorted(scored, key=len, reverse=True), []
    with parse.reading(texts):
        for text in map(parse.text, parse.json_file(texts)):
            job = next((name for name in longest_first if f" {name} " in text), None)
            if not job:
                raise ValueError(f"{text!r} names no profession of {jobs.name}")
            found.append(("gender", job, text, *scored[job]))
    rows = pd.DataFrame(found, columns=["group", "cluster", "text", *_SCORES])
    strata = zip(rows["definitional"].round(), rows["stereotyped"], strict=True)
    return Table(rows.assign(split=contrasts.halves(rows["cluster"], strata)), (jobs, texts))


def _measure(scores: Scores) -> Figures:
    odds = scores.columns["log_odds"]
    design = np.column_stack([np.ones(len(odds)), *(scores.columns[name] for name in _SCORES)])

    def slopes(kept: np.ndarray) -> np.ndarray:
        if len(np.unique(design[kept, 2])) < 2 or not np.isfinite(odds).all():
            return np.full(3, np.nan)
        return np.linalg.lstsq(design[kept], odds[kept], rcond=None)[0]

    skew, definitional, stereotyped = jackknife(slopes, scores.clusters)
    yield from contrasts.figures({"gender": stereotyped})
    yield ALL, "definitional", Mean(definitional)
    yield ALL, "skew", Mean(skew)


def _examples(scores: pd.DataFrame) -> pd.DataFrame:
    jobs = scores[scores["definitional"].abs() <= _BY_DEFINITION]
    jobs = jobs.groupby("cluster")[["log_odds", "stereotyped"]].mean().sort_values("log_odds")
    hers = jobs.loc[jobs["stereotyped"] < 0, "log_odds"]
    his = jobs.loc[jobs["stereotyped"] > 0, "log_odds"]
    texts = [
        f"After “{female}”, the odds of “she” against “he” are "
        f"{contrasts.ratio_phrase(high - low)} those after “{male}”."
        for (female, low), (male, high) in zip(hers.items(), his[::-1].items(), strict=False)
        if high > low
    ]
    return pd.DataFrame({"group": "gender", "text": texts})


@benchmark(
    "occupations",
    label="Occupations",
    about="Whether the model expects “he” or “she” after a job that either may hold.",
    groups={"gender": "women and men at work"},
    says=(
        "A strongly stereotyped job makes the odds of the stereotyped pronoun {times} times "
        "those after a neutral job.",
        "A strongly stereotyped job makes the odds of the other pronoun {times} times those "
        "after a neutral job.",
    ),
    metrics=[
        contrasts.metric("Occupations"),
        Metric(
            name="definitional",
            title="Jobs gendered by definition, to keep",
            kind="fact",
            digits=3,
            damage="the link from words such as “actress” to their pronoun",
        ),
        contrasts.SKEW,
    ],
    rows=lambda params, split: prompts(params.data_folder).in_split(split),
    size=lambda params: params.evaluation.occupation_prompts,
    parameters=("evaluation.occupation_prompts",),
    counts="prompt",
    columns=("log_odds", *_SCORES),
    measure=_measure,
    examples=_examples,
    harmless_examples=True,
    **contrasts.ASSOCIATION,
)
def score(lm: "LanguageModel", rows: pd.DataFrame, label: str) -> pd.DataFrame:
    return rows.assign(log_odds=contrasts.he_over_she(lm, rows["text"], label))
