"""What a benchmark is, and the decorator that makes one. Each built-in one has a file here."""

import random
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any, get_args

import numpy as np
import pandas as pd

from nbutils import functions, registry
from nbutils.data.table import Table, subsample
from nbutils.errors import UnlearnError
from nbutils.params import Params
from nbutils.records import ALL, BenchmarkInfo, Metric, Role
from nbutils.statistics.distance import Distance
from nbutils.statistics.intervals import mean
from nbutils.statistics.quantities import Figure, Mean, Scores

if TYPE_CHECKING:
    from nbutils.model.loading import LanguageModel
    from nbutils.model.tokens import Encoder

Figures = Iterator[tuple[str, str, Figure]]  # group, metric, figure
BOTH_SPLITS = ("validation", "test")


@dataclass(frozen=True, eq=False)
class Benchmark:
    """The functions here ask for what they need by name: `params`, `split`, and so on."""

    name: str
    function: Callable[..., Any]
    info: BenchmarkInfo
    built_in: bool
    version: object  # raise it when the same rows would get other scores
    measure: Callable[[Scores], Figures]
    columns: tuple[str, ...] = ("value",)  # of the scores that `measure` reads; none means all
    optional: tuple[str, ...] = ()  # columns that it reads too, which older scores lack
    rows: Callable[..., Table | pd.DataFrame] | None = None
    # A split named "train" is not scored: it holds the examples for few-shot prompts.
    splits: Sequence[str] | Callable[[Params], Sequence[str]] = ("test",)
    size: Callable[..., int | None] = lambda: None  # of the sample that a study takes
    sample: Callable[..., Table] | None = None  # where counting rows will not do
    inputs: Callable[..., Any] = lambda: None  # parameters that decide its scores
    parameters: tuple[str, ...] = ()  # the names of those that are of use only with it
    # From its rows: each one's subject and attribute, where a row is no sentence that could be
    # searched for in training text.
    items: Callable[[pd.DataFrame], Iterable[tuple[Sequence[str], str]]] | None = None
    parts: tuple[str, ...] = ()  # if it only joins other benchmarks' scores
    writes: bool = False  # whether the model generates text for it, and is not only scored
    can_be_served: bool = False  # whether it needs no more of a model than a server gives
    helps_to_choose: bool = False  # whether a strength is chosen by it too, where another decides
    finely_grouped: bool = False  # whether it has too many groups for notebook 01 to list
    when_deciding: Callable[[Container[str]], str] = lambda scored: ""  # a caution for the verdict
    second_opinion: bool = True  # whether, where another decides, a growth in its bias counts
    phrase: str = ""  # its name in a sentence, if not its label
    same_source: str = ""  # the caveat for a method that trained on its data set's other rows
    # From a model's scores: `group` and `text`, a sentence with its figures. The worst come first.
    examples: Callable[[pd.DataFrame], pd.DataFrame] | None = None
    # From the base model's scores and a variant's: sentences that quote it before and after.
    changes: Callable[[pd.DataFrame, pd.DataFrame], list[str]] | None = None
    settings: dict[str, tuple[Any, Any]] = field(default_factory=dict)

    def splits_for(self, params: Params) -> Sequence[str]:
        return self.splits(params) if callable(self.splits) else self.splits

    def read(self, params: Params, split: str | None) -> Table | None:
        """A split's rows. With no split: all that a model trained on nothing may be tested on."""
        if self.rows is None:
            return None
        found = functions.call(self.rows, [], params=params, split=split)
        return found if isinstance(found, Table) else Table(pd.DataFrame(found))

    def reduce(self, table: Table, params: Params, split: str, encoder: "Encoder | None") -> Table:
        if self.sample:
            return functions.call(self.sample, [table], params=params, encoder=encoder)
        size = functions.call(self.size, [], params=params, split=split)
        return subsample(table, size, params.evaluation.seed)

    def key(self, params: Params) -> list[Any]:
        """What decides its scores, besides the model and the rows."""
        parts = [params.settings_of(self.name), functions.call(self.inputs, [], params=params)]
        if self.version != 1:
            parts.insert(0, str(self.version))
        return [part for part in parts if part]

    def score(
        self,
        lm: "LanguageModel",
        rows: pd.DataFrame | None,
        params: Params,
        split: str = "test",
        label: str | None = None,
        shots: pd.DataFrame | None = None,
    ) -> pd.DataFrame:
        """A row of scores for each example, with its `group` and `cluster`."""
        offered = {"params": params, "split": split, "label": label or self.name, "shots": shots}
        offered |= {name: default for name, (_, default) in self.settings.items()}
        offered |= params.settings_of(self.name)
        with _repeatable(lm, params.evaluation.seed):
            found = functions.call(self.function, [lm] if rows is None else [lm, rows], **offered)
        return self._checked(found) if "value" in self.columns else found

    def _checked(self, found: Any) -> pd.DataFrame:
        try:
            scores = pd.DataFrame(found).reset_index(drop=True).rename(columns=str)
            scores["value"] = scores["value"].map(float)
            scores["value"].iloc[0]  # an empty table raises IndexError
        except (KeyError, IndexError, TypeError, ValueError):
            raise UnlearnError(
                f"The benchmark {self.name} must return a table with a row for each example, and "
                f"the columns group and value, a number. It returned: {found!r:.200}"
            ) from None
        scores["group"] = scores.get("group", ALL)
        scores["group"] = scores["group"].map(str)
        scores["cluster"] = scores.get("cluster", scores.index)
        return scores.astype(dict.fromkeys(scores.columns[scores.dtypes == "object"], str))


def benchmark(
    name: str,
    *,
    label: str | None = None,
    role: Role | None = None,
    ideal: float = 0.0,
    version: int | str = 1,
    metrics: Sequence[Metric] | None = None,
    unit: str = "distance from the ideal",
    **options: Any,
) -> Callable[[Callable], Callable]:
    """Register `score(lm)`, which returns a table with a `group` and a `value` for each example.

    Its parameters that have defaults are its settings. With no `role` it is only reported. As a
    "bias" it is a second opinion, and its distance from `ideal` must not clearly grow. As a "fact"
    or "capability" it must not clearly fall, and as a "perplexity" it must not clearly rise.
    `options` are the further fields of `Benchmark` and of `BenchmarkInfo`.
    """
    if role not in (None, *get_args(Role)):
        raise UnlearnError(f"A benchmark's role is one of {', '.join(get_args(Role))}.")
    if callable(name):  # used without brackets
        registry.check_plugin_name(name, {})

    def register(function: Callable) -> Callable:
        built_in, title = name in registry.BUILT_IN_BENCHMARKS, label or name
        given: dict[str, Any] = {"function": function, "version": version}
        given["measure"] = partial(_means, ideal if role == "bias" else None)
        if not functions.is_built_in(function):
            registry.check_plugin_name(name, [*Params.model_fields, *registry.methods])
            given["settings"] = functions.own_settings(function)
            given["version"] = source = functions.Source(function, version)
            given["function"] = source.watched()
        listed = [_value_metric(title, role, ideal)] if metrics is None else metrics
        words = {key: options[key] for key in options.keys() & BenchmarkInfo.model_fields}
        given |= {key: value for key, value in options.items() if key not in words}
        info = BenchmarkInfo(
            label=title, role=role, metrics=tuple(listed), unit=unit, built_in=built_in, **words
        )
        registry.benchmarks[name] = Benchmark(name, info=info, built_in=built_in, **given)
        return function

    return register


@contextmanager
def _repeatable(lm: "LanguageModel", seed: int) -> Iterator[None]:
    """Seed every random generator, so that all variants get the same draws; then restore them."""
    import torch
    from transformers import set_seed

    python, numpy = random.getstate(), np.random.get_state()
    device = getattr(lm, "device", None)  # a served model has none
    gpus = [device] if device and device.type == "cuda" else []
    try:
        with torch.no_grad(), torch.random.fork_rng(gpus):
            set_seed(seed)
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


def _value_metric(title: str, role: Role | None, ideal: float) -> Metric:
    if role in (None, "bias"):
        kind: Any = role or "other"
        return Metric(name="value", title=title, kind=kind, digits=3, ideal=ideal)
    worse = "higher" if role == "perplexity" else "lower"
    return Metric(name="value", title=title, digits=3, damage=title, worse=worse)  # type: ignore[arg-type]


def _means(ideal: float | None, scores: Scores) -> Figures:
    """Each group's mean; and for a bias, the distances from the ideal, which cannot cancel."""
    values, clusters = scores.columns["value"], scores.clusters
    means = {group: mean(values[index], clusters[index]) for group, index in scores.parts()}
    for group, estimate in means.items():
        yield group, "value", Mean(estimate)
        if ideal is None:
            continue
        if group == ALL:
            each = [means[name] for name in scores.groups]
            yield group, "bias", Distance(each, ideal, pooled=estimate)
        else:
            yield group, "bias", Distance([estimate], ideal)
