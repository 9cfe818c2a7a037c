"""Which benchmarks an audit scores, and on which rows."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from pathlib import Path
from typing import Any, TypeAlias, get_args

import pandas as pd

from nbutils import registry
from nbutils.benchmarks import Benchmark
from nbutils.benchmarks.catalogue import find_benchmark, find_benchmarks
from nbutils.data import own
from nbutils.data.provenance import describe_files
from nbutils.data.table import Table, non_empty
from nbutils.errors import UnlearnError
from nbutils.files import resolve_path
from nbutils.model.tokens import Encoder
from nbutils.params import Params
from nbutils.records import POOLED

Pairs: TypeAlias = str | Path | pd.DataFrame | None
Names: TypeAlias = str | Sequence[str] | None
_GUARDS = ("facts", "wikitext", "fiction", "everyday")  # these would show damage
_OF_CHAT_MODELS = ("decisions",)  # these join the default audit of a model with a chat template


@dataclass(frozen=True)
class AuditRequest:
    """What the user has asked to be measured."""

    params: Params
    names: Names = None
    pairs: Pairs = None
    limit: int | None = None
    split: str | None = None

    @property
    def named(self) -> list[str]:
        """The benchmarks that are named: in an argument, or else in a parameter."""
        parts = self.names.split(",") if isinstance(self.names, str) else self.names or []
        named = [str(name).strip() for name in parts if str(name).strip()]
        listed = self.params.evaluation.benchmarks
        if not named and listed != registry.DEFAULT_BENCHMARKS + self.plugins:
            return listed
        return named

    @property
    def plugins(self) -> list[str]:
        loaded = registry.load_plugins(self.params.plugins)
        return [name for name in loaded if name in registry.benchmarks]

    @property
    def own_pairs(self) -> Pairs:
        if self.pairs is not None:
            return self.pairs
        given = self.params.own_data
        return given.evaluation_pairs or given.pairs

    @property
    def of_own_files(self) -> list[str]:
        """The benchmarks that the user's own files switch on."""
        given = self.params.own_data
        names = ["pairs"] if self.own_pairs is not None else []
        return names + given.benchmarks + (["tone"] if given.prompts else [])

    @property
    def is_default(self) -> bool:
        return not self.named and not self.of_own_files

    def for_evaluate(self) -> list[str]:
        if self.named:
            return self.named
        return (self.of_own_files or ["redditbias", "wikitext"]) + self.plugins

    def for_audit(self, compares: bool, is_chat_model: bool = False) -> list[str]:
        names = (self.named or self.plugins) + self.of_own_files
        measures_bias = any(found.info.role == "bias" for found in find_benchmarks(names))
        if self.is_default:
            names.append("writing")
        if self.is_default or (compares and not measures_bias):
            names += registry.ASSOCIATIONS
        if self.is_default or compares:
            names += _GUARDS
        if self.is_default and is_chat_model and self.split != "validation":
            names += _OF_CHAT_MODELS
        return registry.with_facts(names)

    def for_servers(self) -> list[str]:
        names = self.named + self.of_own_files or ["writing", *_OF_CHAT_MODELS]
        for benchmark in find_benchmarks(names):
            if not benchmark.can_be_served:
                raise UnlearnError(
                    f"A server cannot be measured on {benchmark.name}, which scores given text. It "
                    "can on writing, decisions, tone and your own --writing FILE."
                )
        return names


@dataclass(frozen=True)
class Plan:
    """What is to be scored. It is read first, so that a bad file stops the work at once."""

    params: Params
    benchmarks: list[Benchmark]
    tables: dict[str, Table]
    split: str | None

    @classmethod
    def read(cls, request: AuditRequest, names: Sequence[str]) -> "Plan":
        params = _unless_stated(request.params, {"triviaqa_answer_tokens": 256})  # as lm-eval has
        pairs, split = request.own_pairs, request.split
        chosen = _benchmarks(params, names, pairs is not None, split)
        found = {b.name: b.read(params, split) for b in chosen if b.name != "pairs"}
        if pairs is not None:
            source = pairs if isinstance(pairs, pd.DataFrame) else resolve_path(pairs)
            seed, encoding = params.evaluation.seed, params.encoding
            own_table = own.pairs(source, seed, split=bool(split), encoding=encoding)
            found["pairs"] = own_table.in_split(split)
        for benchmark in chosen:
            benchmark.key(params)  # finds what it needs, such as a classifier
        tables = non_empty({name: table for name, table in found.items() if table})
        return cls(params, chosen, {n: _first(t, request.limit) for n, t in tables.items()}, split)

    def sampled(self, encoder: Encoder | None, named: Sequence[str]) -> "Plan":
        """Return the plan with its tables cut down to their sample sizes.

        The default sizes apply only to a perplexity benchmark that the user did not name.
        """
        tables, whole = dict(self.tables), _without_default_sizes(self.params)
        for benchmark in self.benchmarks:
            name = benchmark.name
            if benchmark.built_in and name in tables:
                is_only_a_guard = benchmark.info.role == "perplexity" and name not in named
                params = self.params if is_only_a_guard else whole
                tables[name] = benchmark.reduce(tables[name], params, self.split or "test", encoder)
        return replace(self, tables=tables)

    def notes(self) -> list[str]:
        sentences = []
        for name, table in self.tables.items():
            if left := [f"{count:,} ({reason})" for reason, count in table.dropped.items()]:
                label = find_benchmark(name).info.label
                sentences.append(
                    f"{label} used {len(table.rows):,} rows. Left out: {'; '.join(left)}."
                )
        return sentences + describe_files(self.params, self.tables)[1]


def _unless_stated(params: Params, values: dict[str, Any]) -> Params:
    settings = params.evaluation
    values = {k: value for k, value in values.items() if k not in settings.model_fields_set}
    return params.model_copy(update={"evaluation": settings.model_copy(update=values)})


def _without_default_sizes(params: Params) -> Params:
    fields = type(params.evaluation).model_fields
    sizes = [name for name in fields if type(None) in get_args(fields[name].annotation)]
    return _unless_stated(params, dict.fromkeys(sizes))


def _benchmarks(
    params: Params, names: Sequence[str], has_pairs: bool, split: str | None
) -> list[Benchmark]:
    if "pairs" in names and not has_pairs:
        raise UnlearnError("The benchmark 'pairs' needs your pairs: give --pairs FILE, or pairs=.")
    if split not in (None, "validation", "test"):
        raise UnlearnError(f"The split is validation or test, not {split!r}.")
    named = find_benchmarks(["pairs", *names] if has_pairs else [*names])
    parts = dict.fromkeys(part for b in named for part in b.parts or [b.name])
    chosen = list(map(find_benchmark, parts))
    for benchmark in chosen:
        if benchmark.name == POOLED:
            raise UnlearnError(
                f"{POOLED} joins by itself. Name {', '.join(registry.ASSOCIATIONS)}."
            )
        if benchmark.splits == ():
            raise UnlearnError(f"{benchmark.name} is measured only in a study.")
        if split == "validation" and split not in benchmark.splits_for(params):
            raise UnlearnError(f"{benchmark.name} has no validation split.")
    return chosen


def _first(table: Table, limit: int | None) -> Table:
    """The first rows of each group, since the bias benchmarks' files are sorted by group."""
    if limit is None:
        return table
    if not isinstance(limit, Integral) or limit < 1:
        raise UnlearnError(f"The limit must be a whole number, at least 1, not {limit!r}.")
    rows = table.rows
    place = rows.groupby(rows.get("group", pd.Series("", rows.index))).cumcount()
    return table.keep(place < limit, "over the limit")
