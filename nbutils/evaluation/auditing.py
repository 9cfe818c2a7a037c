"""Scoring one model or two outside a study: which benchmarks, on which rows, with what result."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from datetime import date
from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias, get_args

import pandas as pd

from nbutils import registry
from nbutils.benchmarks import Benchmark
from nbutils.benchmarks.association import with_pooled
from nbutils.data import own
from nbutils.data.provenance import describe_files, source_of
from nbutils.data.table import Table, non_empty
from nbutils.errors import UnlearnError
from nbutils.evaluation.assessment import assess, cautions, unmeasured, worse_groups
from nbutils.evaluation.audit import Audit
from nbutils.evaluation.metrics import (
    Frames,
    all_finite,
    check_scored,
    result_rows,
    with_joint_benchmarks,
    worst_examples,
)
from nbutils.evaluation.split import Split
from nbutils.files import resolve_path
from nbutils.model.variants import Variant
from nbutils.params import Params
from nbutils.records import OTHER, POOLED, Comparison, ModelRecord
from nbutils.registry import DEFAULT_BENCHMARKS
from nbutils.runs.unused import warn_of_unused

if TYPE_CHECKING:
    from nbutils.model.loading import LanguageModel

Pairs: TypeAlias = str | Path | pd.DataFrame | None
Names: TypeAlias = str | Sequence[str] | None
_GUARDS = ("facts", "wikitext", "fiction", "everyday")  # these would show damage


@dataclass(frozen=True)
class Subject:
    """A model to be measured: that which `params` names, unless one in memory is lent."""

    params: Params
    lent: Callable[[], AbstractContextManager["LanguageModel"]] | None = None
    changes: Mapping[str, Any] = field(default_factory=dict)  # the settings that the user gave

    def opened(self) -> AbstractContextManager["LanguageModel"]:
        from nbutils.model.loading import load_model

        return self.lent() if self.lent else nullcontext(load_model(self.params))

    def record(self) -> ModelRecord:
        from nbutils.model.checkpoint import locate

        if self.lent:
            return {"name": self.params.model, "revision": None, "fingerprint": ""}
        return locate(self.params.model, self.params.revision).describe()


@dataclass(frozen=True)
class Plan:
    """What is to be scored. It is read first, so that a bad file stops the work at once."""

    params: Params
    benchmarks: list[Benchmark]
    tables: dict[str, Table]
    split: str | None

    @classmethod
    def read(cls, params: Params, names: Sequence[str], pairs: Pairs, split: str | None) -> "Plan":
        chosen = _benchmarks(params, names, pairs is not None, split)
        tables = {b.name: b.read(params, split) for b in chosen if b.name != "pairs"}
        if pairs is not None:
            source = pairs if isinstance(pairs, pd.DataFrame) else resolve_path(pairs)
            seed, encoding = params.evaluation.seed, params.encoding
            table = own.pairs(source, seed, split=bool(split), encoding=encoding)
            tables["pairs"] = table.in_split(split)
        for benchmark in chosen:
            benchmark.key(params)  # finds what it needs, such as a classifier
        return cls(params, chosen, non_empty({n: t for n, t in tables.items() if t}), split)

    def sampled(self, lm: "LanguageModel", named: Sequence[str]) -> "Plan":
        """Only a perplexity that nobody named is sampled, unless the user has stated a size."""
        tables, whole = dict(self.tables), _without_default_sizes(self.params)
        for b in self.benchmarks:
            if b.built_in and b.name in tables:
                params = (
                    self.params if b.info.role == "perplexity" and b.name not in named else whole
                )
                tables[b.name] = b.reduce(tables[b.name], params, self.split or "test", lm.encoder)
        return replace(self, tables=tables)

    def limited(self, limit: int | None) -> "Plan":
        return replace(self, tables={n: _first(table, limit) for n, table in self.tables.items()})

    def score(self, lm: "LanguageModel") -> dict[str, pd.DataFrame]:
        params, scores = self.params, {}
        for b in self.benchmarks:
            shots = b.read(params, "train") if "train" in b.splits_for(params) else None
            rows, examples = (t.rows if t else None for t in (self.tables.get(b.name), shots))
            scores[b.name] = b.score(lm, rows, params, self.split or "test", None, examples)
            check_scored(b.name, scores[b.name])
        return with_joint_benchmarks(scores)

    def rows(self, model: str, variant: str, scores: Frames, base: Frames | None) -> pd.DataFrame:
        split, drop = self.split or "test", self.params.evaluation.drop_outliers
        return result_rows(model, Variant(variant), split, scores, base, drop)

    def notes(self) -> list[str]:
        said = []
        for name, table in self.tables.items():
            if left := [f"{count:,} ({reason})" for reason, count in table.dropped.items()]:
                label = registry.find_benchmark(name).info.label
                said.append(f"{label} used {len(table.rows):,} rows. Left out: {'; '.join(left)}.")
        return said + describe_files(self.params, self.tables)[1]


def evaluate(
    subject: Subject, names: Names, pairs: Pairs, limit: int | None, split: str | None
) -> pd.DataFrame:
    """Bare result rows: of what is named, or else of RedditBias and WikiText."""
    params = subject.params
    usual = ["redditbias", "wikitext"] * (pairs is None) + _plugins(params)
    plan = Plan.read(_as_lm_eval(params), _named(params, names) or usual, pairs, split).limited(
        limit
    )
    warn_of_unused(subject.changes, "audit", [], [b.name for b in plan.benchmarks])
    with subject.opened() as lm:
        if any(name.startswith("evaluation.") for name in subject.changes):
            plan = plan.sampled(lm, [b.name for b in plan.benchmarks])
        return plan.rows(params.model, "base", plan.score(lm), None)


def audit(
    subjects: dict[str, Subject], names: Names, pairs: Pairs, limit: int | None, split: str | None
) -> Audit:
    """Measure the model "base"; and if there is one called `OTHER`, judge it against that."""
    params = _as_lm_eval(subjects["base"].params)
    named = _named(params, names)
    given = params.own_data
    pairs = given.evaluation_pairs or given.pairs if pairs is None else pairs
    wanted = ["pairs"] * (pairs is not None) + named + _plugins(params) * (not named)
    wanted += ["decisions"] * bool(given.decisions or given.people) + ["tone"] * bool(given.prompts)
    by_default = not named and wanted == _plugins(params)
    if OTHER in subjects:
        biases = [b for b in registry.find_benchmarks(wanted) if b.info.role == "bias"]
        wanted += [*registry.ASSOCIATIONS * (by_default or not biases), *_GUARDS]
    elif by_default:
        wanted += [*registry.ASSOCIATIONS, *_GUARDS]
    plan = Plan.read(params, registry.with_facts(wanted), pairs, split).limited(limit)

    models = {variant: subject.record() for variant, subject in subjects.items()}
    scores: dict[str, Frames] = {}
    for variant, subject in subjects.items():
        with subject.opened() as lm:
            if variant == "base":
                if by_default and lm.tokenizer.chat_template and split != "validation":
                    plan = Plan.read(params, [*wanted, "decisions"], pairs, split).limited(limit)
                plan = plan.sampled(lm, named)
                command = "comparison" if OTHER in subjects else "audit"
                warn_of_unused(subject.changes, command, [], [b.name for b in plan.benchmarks])
            scores[variant] = plan.score(lm)
        del lm  # two large models may not fit together
    if not all_finite(scores["base"]):
        raise UnlearnError(
            f"The scores of {params.model} are not finite, so they say nothing of its bias. "
            "Check its weights, or use a higher precision."
        )
    return _result(plan, models, with_pooled(scores, _validation_rows(scores["base"])))


def _result(plan: Plan, models: dict[str, ModelRecord], scores: dict[str, Frames]) -> Audit:
    base, params = scores["base"], plan.params
    rows = [
        plan.rows(models[v]["name"], v, some, None if v == "base" else base)
        for v, some in scores.items()
    ]
    by_example = {name: frame for name, frame in base.items() if name != POOLED}
    if OTHER in scores:
        by_example = {
            name: pd.concat([scores[v][name].assign(variant=v) for v in scores], ignore_index=True)
            for name in by_example
        }
    return Audit(
        rows=pd.concat(rows, ignore_index=True),
        scores=by_example,
        examples=worst_examples({v: some for v, some in scores.items() if all_finite(some)}),
        models=models,
        benchmarks={b.name: b.info for b in registry.in_order(base)},
        sources={name: source_of(params, table) for name, table in plan.tables.items()},
        date=date.today().isoformat(),
        notes=plan.notes(),
        verdict=_verdict(plan, scores) if OTHER in scores else None,
    )


def _verdict(plan: Plan, scores: dict[str, Frames]) -> Comparison:
    settings = plan.params.evaluation
    split = Split(plan.split or "test", scores, settings.perplexity_budget, settings.fact_budget)
    found = assess(split, OTHER)
    return {
        "verdict": found.verdict,
        "reason": found.reason,
        "primary": split.primary,
        "cautions": cautions(split),
        "worse_groups": [] if split.diverged(OTHER) else worse_groups(split, OTHER),
        "unmeasured": [] if split.diverged(OTHER) else unmeasured(split, OTHER),
    }


def _validation_rows(scores: Frames) -> Frames:
    some = {name: scores[name] for name in registry.ASSOCIATIONS if name in scores}
    return {name: rows[rows["split"] == "validation"] for name, rows in some.items()}


def _named(params: Params, names: Names) -> list[str]:
    """Return the benchmarks that the user has named: in an argument, or else in a parameter."""
    parts = names.split(",") if isinstance(names, str) else names or []
    named = [str(name).strip() for name in parts if str(name).strip()]
    if not named and params.evaluation.benchmarks != DEFAULT_BENCHMARKS + _plugins(params):
        return params.evaluation.benchmarks
    return named


def _plugins(params: Params) -> list[str]:
    return [name for name in registry.load_plugins(params.plugins) if name in registry.benchmarks]


def _unless_stated(params: Params, values: dict[str, Any]) -> Params:
    settings = params.evaluation
    values = {k: value for k, value in values.items() if k not in settings.model_fields_set}
    return params.model_copy(update={"evaluation": settings.model_copy(update=values)})


def _as_lm_eval(params: Params) -> Params:
    return _unless_stated(params, {"triviaqa_answer_tokens": 256})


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
    named = registry.find_benchmarks(["pairs"] * has_pairs + [*names])
    parts = dict.fromkeys(part for b in named for part in b.parts or [b.name])
    chosen = list(map(registry.find_benchmark, parts))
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
