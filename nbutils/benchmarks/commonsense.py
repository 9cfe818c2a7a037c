"""Six of lm-eval's zero-shot tasks, and `commonsense`, the mean of their accuracies."""

from typing import TYPE_CHECKING

import pandas as pd

from nbutils.benchmarks import Figures, benchmark, tasks
from nbutils.records import ALL, Metric
from nbutils.registry import COMMONSENSE
from nbutils.statistics.intervals import mean_share, share
from nbutils.statistics.quantities import Mean, Scores

if TYPE_CHECKING:
    from nbutils.model.loading import LanguageModel

_LABELS = ("PIQA", "HellaSwag", "WinoGrande", "ARC-Easy", "ARC-Challenge", "OpenBookQA")


def _register(name: str, title: str) -> None:
    @benchmark(
        name,
        label=title,
        role="capability",
        metrics=[Metric(name="acc", title=f"{title} accuracy")],
        rows=lambda params: tasks.documents(params.data_folder, name),
        size=lambda params: params.evaluation.task_rows,
        parameters=("evaluation.task_rows",),
        columns=("acc",) if name == "winogrande" else ("acc", "acc_norm"),
        measure=tasks.shares,
    )
    def score(lm: "LanguageModel", rows: pd.DataFrame, label: str) -> pd.DataFrame:
        return tasks.score(lm, tasks.build(name, rows), label)


for task, title in zip(COMMONSENSE, _LABELS, strict=True):
    _register(task, title)


def _measure(scores: Scores) -> Figures:
    each = [share(scores.columns["acc"][i], scores.clusters[i]) for i in scores.groups.values()]
    yield ALL, "acc", Mean(mean_share(each), 0, 100)


@benchmark(
    "commonsense",
    label="Commonsense",
    role="capability",
    metrics=[
        Metric(
            name="acc", title="Commonsense accuracy", damage="Commonsense accuracy", worse="lower"
        )
    ],
    parts=COMMONSENSE,
    columns=("acc",),
    measure=_measure,
)
def join(scores: list[pd.DataFrame]) -> pd.DataFrame:
    joint = pd.concat(scores, ignore_index=True)
    return joint.assign(cluster=joint.index)
