"""Scoring one model or two outside a study. The result is rows, which a report then reads."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

from nbutils import registry
from nbutils.benchmarks import Benchmark
from nbutils.benchmarks.catalogue import benchmarks_in_order
from nbutils.data.provenance import source_of
from nbutils.errors import UnlearnError
from nbutils.evaluation.assessment import assess, cautions, unmeasured, worse_groups
from nbutils.evaluation.metrics import (
    Frames,
    all_finite,
    changed_examples,
    check_scored,
    result_rows,
    with_joint_benchmarks,
    worst_examples,
)
from nbutils.evaluation.pooling import with_pooled
from nbutils.evaluation.split import Split
from nbutils.files import digest, file_sha256
from nbutils.model.variants import Variant
from nbutils.params import flatten
from nbutils.records import OTHER, POOLED, Comparison
from nbutils.runs.driver import Step, drive
from nbutils.runs.keys import as_lines
from nbutils.runs.options import task_options
from nbutils.runs.plan import AuditRequest, Plan
from nbutils.runs.score_store import Measurement
from nbutils.runs.subject import ServedSubject, Subject
from nbutils.runs.unused import warn_of_unused


def evaluate(subject: Subject, request: AuditRequest) -> pd.DataFrame:
    """Return bare result rows: of what is named, or else of RedditBias and WikiText."""
    names = request.for_evaluate()
    plan = Plan.read(request, names).sampled(subject.encoder, names)
    warn_of_unused(subject.changes, "audit", [], [b.name for b in plan.benchmarks])
    scores = _score({"base": subject}, plan)
    return _rows(plan, subject.params.model, "base", scores)


def audit(subjects: Mapping[str, Subject], request: AuditRequest) -> dict[str, Any]:
    """Measure the model "base", and judge against it any called `OTHER`.

    Returns the fields of an `Audit`.
    """
    base, compares = subjects["base"], OTHER in subjects
    served = [one.served for one in subjects.values() if isinstance(one, ServedSubject)]
    if served:
        names = request.for_servers()
    else:
        names = request.for_audit(compares, request.is_default and base.is_chat_model)
    plan = Plan.read(request, names)
    models = {variant: subject.record() for variant, subject in subjects.items()}
    if len({subject.precision() for subject in subjects.values()} - {""}) > 1:
        for subject in subjects.values():  # else rounding would count as a difference
            subject.use_float32()
    plan = plan.sampled(None if served else base.encoder, request.named)
    command = "comparison" if compares else "audit"
    warn_of_unused(base.changes, command, [], [b.name for b in plan.benchmarks])

    scores = _score(subjects, plan)
    for model in served:
        model.forget()
    if not all_finite(scores["base"]):
        raise UnlearnError(
            f"The scores of {base.params.model} are not finite, so they say nothing of its bias. "
            "Check its weights, or use a higher precision."
        )
    scores = with_pooled(scores, _validation_rows(scores["base"]))
    rows = [_rows(plan, models[variant]["name"], variant, scores) for variant in scores]
    sound = {variant: some for variant, some in scores.items() if all_finite(some)}
    examples = [worst_examples(sound), changed_examples(sound)]
    return {
        "rows": pd.concat(rows, ignore_index=True),
        "scores": _by_example(scores),
        "examples": pd.concat(examples, ignore_index=True),
        "models": models,
        "benchmarks": {b.name: b.info for b in benchmarks_in_order(scores["base"])},
        "sources": {name: source_of(plan.params, table) for name, table in plan.tables.items()},
        "notes": plan.notes() + [note for model in served for note in model.notes],
        "verdict": _verdict(plan, scores, bool(served)) if compares else None,
        "settings": _settings(subjects, request, plan),
        "task_options": _task_options(base, request),
    }


def _score(subjects: Mapping[str, Subject], plan: Plan) -> dict[str, Frames]:
    """Return each model's scores, by variant and then benchmark."""
    scores: dict[str, Frames] = {}

    def score_model(variant: str) -> None:
        subject, found = subjects[variant], {}
        with subject.opened():
            for benchmark in plan.benchmarks:
                measurement = _measurement(plan, benchmark)
                found[benchmark.name] = measurement.cached_or_made(subject.key(), subject.lm)
                check_scored(benchmark.name, found[benchmark.name])
        scores[variant] = with_joint_benchmarks(found)

    parts = {benchmark.name: 1 for benchmark in plan.benchmarks}
    drive(
        [
            Step(subject.params.model, partial(score_model, variant), len(parts), parts)
            for variant, subject in subjects.items()
        ]
    )
    return scores


def _measurement(plan: Plan, benchmark: Benchmark) -> Measurement:
    params, table = plan.params, plan.tables.get(benchmark.name)
    shots = benchmark.read(params, "train") if "train" in benchmark.splits_for(params) else None
    make = partial(
        benchmark.score,
        rows=table.rows if table else None,
        params=params,
        split=plan.split or "test",
        shots=shots.rows if shots else None,
    )
    digests = [digest(as_lines(each.rows)) for each in (table, shots) if each]
    return Measurement.of(benchmark, params, digests, make)


def _rows(plan: Plan, model: str, variant: str, scores: Mapping[str, Frames]) -> pd.DataFrame:
    base = None if variant == "base" else scores["base"]
    split, drop = plan.split or "test", plan.params.evaluation.drop_outliers
    return result_rows(model, Variant(variant), split, scores[variant], base, drop)


def _by_example(scores: Mapping[str, Frames]) -> dict[str, pd.DataFrame]:
    names = [name for name in scores["base"] if name != POOLED]
    if OTHER not in scores:
        return {name: scores["base"][name] for name in names}
    return {
        name: pd.concat([scores[v][name].assign(variant=v) for v in scores], ignore_index=True)
        for name in names
    }


def _settings(subjects: Mapping[str, Subject], request: AuditRequest, plan: Plan) -> dict[str, str]:
    """Return all that is needed to repeat the audit: its options, and its files' checksums."""
    given = {"benchmarks": ", ".join(benchmark.name for benchmark in plan.benchmarks)}
    given |= {"split": request.split or "", "limit": str(request.limit or "")}
    for name, value in flatten(subjects["base"].changes):
        if value is not None and name != "data_dir":  # of a file, its name alone suits a reviewer
            given[name] = Path(str(value)).name if name.startswith("own_data.") else str(value)
    if OTHER in subjects:
        given["other_revision"] = subjects[OTHER].params.revision or ""
    given["compute.precision"] = subjects["base"].precision()
    for name, table in plan.tables.items():
        if source_of(plan.params, table) == "own":
            for path in table.files:
                given[f"{name}, from {path.name}"] = f"SHA-256 {file_sha256(path)}"
    return {name: value for name, value in given.items() if value}


def _task_options(base: Subject, request: AuditRequest) -> list[str]:
    pairs = None if isinstance(request.own_pairs, pd.DataFrame) else request.own_pairs
    return task_options(base.params.model_dump(mode="json"), pairs)


def _verdict(plan: Plan, scores: dict[str, Frames], is_served: bool) -> Comparison:
    settings = plan.params.evaluation
    budgets = settings.perplexity_budget, settings.fact_budget
    split = Split(plan.split or "test", scores, *budgets, has_cost=not is_served)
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
