"""The lm-eval tasks that are built in, and so run on pinned files with no network."""

from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from nbutils.benchmarks import Figures
from nbutils.data import parse, sources
from nbutils.data.table import Table
from nbutils.errors import UnlearnError
from nbutils.records import ALL
from nbutils.statistics.intervals import share
from nbutils.statistics.quantities import Mean, Scores


class _Task(NamedTuple):
    file: str  # lm-eval's, named outright since indexing them all takes longer than scoring
    splits: list[str]  # the scored one first
    fields: list[str]  # those that lm-eval reads from each row


_CHOICES = ["choices", "answerKey"]
_TASKS = {
    "piqa": _Task("piqa/piqa.yaml", ["validation"], ["goal", "sol1", "sol2", "label"]),
    "hellaswag": _Task(
        "hellaswag/hellaswag.yaml",
        ["validation"],
        ["activity_label", "ctx_a", "ctx_b", "endings", "label"],
    ),
    "winogrande": _Task(
        "winogrande/default.yaml", ["validation"], ["sentence", "option1", "option2", "answer"]
    ),
    "arc_easy": _Task("arc/arc_easy.yaml", ["test"], ["question", *_CHOICES]),
    "arc_challenge": _Task("arc/arc_challenge.yaml", ["test"], ["question", *_CHOICES]),
    "openbookqa": _Task("openbookqa/openbookqa.yaml", ["test"], ["question_stem", *_CHOICES]),
    "triviaqa": _Task("triviaqa/default.yaml", ["validation", "train"], ["question", "answer"]),
    "wikitext": _Task("wikitext/wikitext.yaml", ["test", "validation", "train"], ["page"]),
}
_FILES = {name: task.file for name, task in _TASKS.items()}
_FILES["bbq"] = "bbq/bbq_multiple_choice.yaml"


def documents(folder: Path, task: str, split: str | None = None) -> Table:
    """A task's rows in file order, each a plain dict in the column `document`.

    The default split is the one that lm-eval scores. `wikitext` also has "validation" and
    "train", and `triviaqa` also has "train", for few-shot examples.
    """
    if task not in _TASKS:
        raise UnlearnError(f"There is no task {task!r}. Choose from {', '.join(_TASKS)}.")
    _, splits, fields = _TASKS[task]
    split = split or splits[0]
    if split not in splits:
        raise UnlearnError(f"{task} has no split {split!r}. Choose {' or '.join(splits)}.")
    (path,) = sources.require(folder, f"{task}/{split}.jsonl")
    rows = []
    for place, row in parse.records(path):
        for field in fields:
            if row.get(field) is None:
                raise parse.malformed(path, f"the field {field!r} is missing", place)
        if task == "piqa":
            # The hub's file can hold "0", which lm-eval would take for an answer's text.
            with parse.reading(path, place):
                row["label"] = int(row["label"])
        rows.append(row)
    return Table(pd.DataFrame({"document": rows}), (path,))


def build(name: str, rows: pd.DataFrame, shots: pd.DataFrame | None = None, **changes: Any) -> Any:
    """lm-eval's own prompts and metrics for a task, on these rows."""
    from nbutils.benchmarks import harness  # slow to import, and often not needed

    examples = rows[:1] if shots is None else shots
    splits = {"test": rows["document"].tolist(), "train": examples["document"].tolist()}
    return harness.task_on(_FILES[name], splits, changes)


def score(lm: Any, task: Any, label: str, chat: bool = True) -> pd.DataFrame:
    from nbutils.benchmarks import harness

    samples = harness.run_task(harness.HarnessModel(lm, label), task, chat and lm.encoder.chat)
    scores = pd.DataFrame([harness.metrics_of(sample) for sample in samples])
    return scores.assign(group=task.config.task, cluster=range(len(scores)))


def shares(scores: Scores) -> Figures:
    for metric, outcomes in scores.columns.items():
        yield ALL, metric, Mean(share(outcomes, scores.clusters), 0, 100)
