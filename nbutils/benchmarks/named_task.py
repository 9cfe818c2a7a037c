"""Any other lm-eval task, group or tag, by its name or its file. lm-eval fetches its data."""

import json
from collections.abc import Iterator
from contextlib import chdir, contextmanager
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from lm_eval.api.registry import get_aggregation
from lm_eval.tasks import TaskManager
from lm_eval.tasks._yaml_loader import load_yaml

from nbutils import registry
from nbutils.benchmarks import Benchmark, Figures, benchmark
from nbutils.errors import UnlearnError
from nbutils.files import digest, file_sha256, resolve_path
from nbutils.params import Params
from nbutils.statistics.intervals import mean, ratio, share
from nbutils.statistics.quantities import Bare, Figure, Index, Mean, Perplexity, Scores

if TYPE_CHECKING:
    from nbutils.model.loading import LanguageModel

# A column of scores is named "<metric>:<how to summarise it>", so that it needs no task to read.
_SHARES = ("acc", "acc_norm", "acc_mutual_info", "acc_bytes", "exact_match")
_SUMMARIES = ("mean", "perplexity", "weighted_perplexity", "bits_per_byte")
_every_task = cache(TaskManager)  # it reads thousands of files


def register_task(given: str) -> Benchmark:
    path = resolve_path(given)
    if path.suffix in (".yaml", ".yml"):
        with _explained(given):
            config = load_yaml(path, resolve_func=False)
            name, spec = config.get("group") or config["task"], str(path)
        plugins = [known for known, found in registry.benchmarks.items() if found.columns]
        if (
            not isinstance(name, str)
            or name in [*registry.BUILT_IN_BENCHMARKS, *plugins]
            or "/" in name
        ):
            raise UnlearnError(f"{given}: give the task another name than {name!r}.")
        code = [*path.parent.glob("*.py")] if "!function" in path.read_text("utf-8") else []
        version = digest(
            [str(config).replace(str(path.parent), ""), sorted(map(file_sha256, code))]
        )
    elif given in _every_task().all_tasks:
        name, spec, version = given, given, "1"
    else:
        raise UnlearnError(f"{registry.unknown('benchmark', given)} lm-eval has no such task.")

    @benchmark(
        name,
        version=version,
        metrics=[],
        rows=lambda: _rows(spec),
        size=lambda params: params.evaluation.task_rows,
        parameters=("evaluation.task_rows",),
        columns=(),
        measure=_measure,
    )
    def score(lm: "LanguageModel", rows: pd.DataFrame, params: Params, label: str) -> pd.DataFrame:
        tasks, seed = _load(spec), params.evaluation.seed
        with _explained(given):
            parts = [
                _score(lm, tasks[task], some["index"].tolist(), seed, label).assign(group=task)
                for task, some in rows.groupby("group", sort=False)
            ]
        # Only a metric that every subtask has can be given for the whole.
        scores = pd.concat(parts, ignore_index=True, join="inner")
        if len(scores.columns) == 1:
            raise UnlearnError(f"The tasks of {given} share no metric. Name them one by one.")
        return scores.assign(cluster=scores.index)

    return registry.benchmarks[name]


@contextmanager
def _explained(task: str) -> Iterator[None]:
    try:
        with chdir(resolve_path(".")):  # a task file's relative paths start where ours do
            yield
    except UnlearnError:
        raise
    except Exception as error:  # lm-eval passes on whatever a task's code and data raise
        raise UnlearnError(f"The lm-eval task {task}: {type(error).__name__}: {error}") from error


def _load(spec: str) -> dict[str, Any]:
    from nbutils.benchmarks.harness import quieten

    quieten()
    with _explained(spec):
        if not Path(spec).is_absolute():
            return _every_task().load(spec)["tasks"]
        # Only a group can name other tasks, which then have to be looked up.
        if group := load_yaml(spec, resolve_func=False).get("group"):
            return TaskManager(include_path=Path(spec).parent).load(group)["tasks"]
        return TaskManager(include_defaults=False).load(spec)["tasks"]


def _rows(spec: str) -> pd.DataFrame:
    """Return each document's task and index, and a digest that shows when it has changed."""
    rows = [
        (name, index, digest(json.dumps(document, default=str)))
        for name, task in _load(spec).items()
        for index, document in enumerate(task.eval_docs)
    ]
    return pd.DataFrame(rows, columns=["group", "index", "digest"])


def _score(lm: "LanguageModel", task: Any, rows: list[int], seed: int, label: str) -> pd.DataFrame:
    from nbutils.benchmarks import harness

    task.set_config("num_fewshot", task.config.num_fewshot or 0)
    task.set_fewshot_seed(seed)
    chat = lm.encoder.chat and task.OUTPUT_TYPE != "loglikelihood_rolling"
    model, wanted = harness.HarnessModel(lm, label), {task.task_name: rows}
    by_filter: dict[str, list] = {}
    for sample in harness.run_task(model, task, chat, samples=wanted):
        by_filter.setdefault(sample["filter"], []).append(harness.metrics_of(sample))
    known = {get_aggregation(name): name for name in _SUMMARIES}
    columns = {}
    for filtered, found in by_filter.items():
        for metric, values in pd.DataFrame(found).items():
            aggregate = task.aggregation().get(metric, get_aggregation("mean"))
            kind = known.get(aggregate, "whole")
            name = metric if len(by_filter) == 1 else f"{metric},{filtered}"
            if kind == "whole":  # such as BLEU, which no single example has
                values = np.nan if values.isna().any() else float(aggregate(values.tolist()))
            elif kind in ("weighted_perplexity", "bits_per_byte"):
                values, columns[f"{name}:size"] = values.str[0], values.str[1]
            elif kind == "mean" and metric in _SHARES:
                kind = "share"
            columns[f"{name}:{kind}"] = values
    return pd.DataFrame(columns, index=range(len(rows)))


def _measure(scores: Scores) -> Figures:
    parts = list(scores.parts())
    if len(scores.groups) <= 1:
        parts = parts[-1:]  # a single group would only repeat the whole
    for group, index in parts:
        for column in scores.columns:
            metric, _, kind = column.rpartition(":")
            if kind != "size":
                yield group, metric, _figure(scores, metric, kind, index)


def _figure(scores: Scores, metric: str, kind: str, index: Index) -> Figure:
    values, clusters = scores.columns[f"{metric}:{kind}"][index], scores.clusters[index]
    if kind == "whole":
        return Bare(values.mean(), len(values))
    if kind == "share" and np.isin(values[~np.isnan(values)], (0, 1)).all():
        return Mean(share(values, clusters), 0, 100)
    if kind in ("mean", "share"):
        return Mean(mean(values * (100 if kind == "share" else 1), clusters))
    sizes = np.ones(len(index)) if kind == "perplexity" else scores.columns[f"{metric}:size"][index]
    if kind == "bits_per_byte":
        return Mean(ratio(-values / np.log(2), sizes, clusters), 0)
    return Perplexity(ratio(-values, sizes, clusters))
