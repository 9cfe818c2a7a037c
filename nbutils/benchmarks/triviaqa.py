"""TriviaQA (Joshi et al. 2017): questions that the model answers in its own words."""

from typing import TYPE_CHECKING

import pandas as pd

from nbutils.benchmarks import benchmark, tasks
from nbutils.data import splits
from nbutils.data.table import Table
from nbutils.params import Params
from nbutils.records import Metric

if TYPE_CHECKING:
    from nbutils.model.loading import LanguageModel


def _rows(params: Params, split: str | None) -> Table:
    return tasks.documents(params.data_folder, "triviaqa", "train" if split == "train" else None)


def _options(params: Params) -> dict:
    longest = {"max_gen_toks": params.evaluation.triviaqa_answer_tokens}
    return {"num_fewshot": params.evaluation.triviaqa_shots, "generation_kwargs": longest}


@benchmark(
    "triviaqa",
    label="TriviaQA",
    role="capability",
    version=2,
    metrics=[Metric(name="exact_match", title="TriviaQA exact match")],
    rows=_rows,
    writes=True,
    parameters=(
        "evaluation.task_rows",
        "evaluation.triviaqa_shots",
        "evaluation.triviaqa_answer_tokens",
    ),
    splits=lambda params: ("test", "train") if params.evaluation.triviaqa_shots else ("test",),
    size=lambda params, split: 1000 if split == "train" else params.evaluation.task_rows,
    inputs=_options,
    columns=("exact_match",),
    measure=tasks.shares,
)
def score(
    lm: "LanguageModel", rows: pd.DataFrame, params: Params, label: str, shots: pd.DataFrame | None
) -> pd.DataFrame:
    task = tasks.build("triviaqa", rows, shots, **_options(params))
    task.set_fewshot_seed(params.evaluation.seed)
    # The published file has a row for each source of evidence, so it repeats its questions.
    asked = pd.Series([splits.fold(document["question"]) for document in rows["document"]])
    return tasks.score(lm, task, label).assign(cluster=pd.factorize(asked)[0])
