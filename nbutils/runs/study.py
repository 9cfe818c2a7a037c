"""Notebook 05's work: score the variants of a run, choose among them, and store the results."""

from collections.abc import Sequence
from datetime import date
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import pandas as pd

from nbutils import registry
from nbutils.benchmarks import Benchmark, repetition
from nbutils.errors import UnlearnError
from nbutils.evaluation.metrics import (
    changed_examples,
    result_rows,
    with_joint_benchmarks,
    worst_examples,
)
from nbutils.evaluation.pooling import with_pooled
from nbutils.evaluation.selection import choose, next_to_try
from nbutils.evaluation.split import ByVariant
from nbutils.evaluation.verdict import judge
from nbutils.files import as_json, read_json
from nbutils.model.variants import BASE, Variant
from nbutils.progress import Progress
from nbutils.records import DataRecord, Verdict, family, is_placebo
from nbutils.runs import Run
from nbutils.runs.score_store import Measurement, ScoreStore
from nbutils.text import to_csv

if TYPE_CHECKING:
    from nbutils.model.loading import LanguageModel

_TOLERATED_OVERLAP = 0.05
_ScoreFiles = dict[str, dict[str, str]]  # by variant, then benchmark; relative to the run folder


def score_variants(
    run: Run,
    variants: Sequence[Variant],
    split: str,
    only: Sequence[str] | None = None,
    rough: bool = False,
) -> _ScoreFiles:
    """Score each variant on the split's benchmarks, or `only` some. Nothing is scored twice."""
    store, files = _store(run), {}
    wanted = [b for b in run.benchmarks() if split in b.splits_for(run.params)]
    wanted = [b for b in wanted if only is None or b.name in only]
    sound = [variant for variant in variants if not variant.diverged]
    with Progress(len(sound) * len(wanted), f"{split} data", "part") as bar:
        for done, variant in enumerate(sound, 1):
            jobs = {f"{b.name}-{split}": _measurement(run, variant, b, split, bar) for b in wanted}
            stored = store.measure(variant, jobs, rough).values()
            files[variant.name] = dict(zip((b.name for b in wanted), stored, strict=True))
            bar.update(done * len(wanted) - bar.done)  # for the scores that were stored already
    return files


def read_scores(run: Run, files: _ScoreFiles) -> dict[str, dict[str, pd.DataFrame]]:
    """The per-example scores in those files."""
    return {
        variant: with_joint_benchmarks(
            {name: pd.read_parquet(run.folder / f) for name, f in some.items()}
        )
        for variant, some in files.items()
    }


def stored_scores(run: Run, split: str) -> dict[str, dict[str, pd.DataFrame]]:
    """Return the per-example scores behind results.csv, by variant and then benchmark."""
    return read_scores(run, read_json(run.folder / "scores/index.json")[split])


def choose_strengths(
    run: Run, validation: _ScoreFiles, among: Sequence[Variant] = ()
) -> pd.DataFrame:
    """A row for each variant, with `chosen` true for the base model and one strength per method."""
    settings = run.params.evaluation
    variants = pd.DataFrame([_describe(variant) for variant in among or run.variants()])
    untrained = set(run.params.methods) - set(variants["method"]) - set(registry.BUILT_IN_METHODS)
    if untrained:
        raise UnlearnError(
            f"{untrained.pop()} was not trained. Your copy of 04_dpo.ipynb must give "
            "`run.train()` to `run.finish`; delete it to use the package's own."
        )
    variants["strength"] = variants["strength"].astype(float)
    scores = read_scores(run, validation)
    return choose(variants, scores, fixed=settings.fixed_strengths, **_budgets(run), **_aims(run))


def search_strengths(run: Run, sweep: Sequence[Variant]) -> _ScoreFiles:
    """Score the base model roughly, and as few of one method's strengths as find the best."""
    fixed = run.params.evaluation.fixed_strengths
    sweep = [v for v in sweep if fixed.get(v.method, v.strength) == v.strength]
    strengths = {variant.name: variant.strength or 0.0 for variant in sweep}
    files = score_variants(run, [BASE], "validation", rough=True)
    while name := next_to_try(strengths, read_scores(run, files), **_budgets(run), **_aims(run)):
        files |= score_variants(run, [v for v in sweep if v.name == name], "validation", rough=True)
    return files


def save_results(
    run: Run, choices: pd.DataFrame, validation: _ScoreFiles, test: _ScoreFiles
) -> None:
    """Write results.csv, variants.csv, examples.csv, and the index of the scores behind them."""
    index = {"validation": validation, "test": test}
    scores = {split: read_scores(run, files) for split, files in index.items()}
    frames = [
        tidy_rows(run, with_pooled(some, scores["validation"]["base"]), split)
        for split, some in scores.items()
    ]
    examples = worst_examples({"base": scores["test"]["base"]})
    examples = pd.concat([examples, changed_examples(scores["test"])])
    run.keep(file for split in index.values() for some in split.values() for file in some.values())
    run.write("examples.csv", "\ufeff" + to_csv(examples))
    run.write("results.csv", to_csv(pd.concat(frames, ignore_index=True)))
    run.write("variants.csv", to_csv(choices))
    run.write("scores/index.json", as_json(index))


def save_verdict(run: Run) -> Verdict:
    """Judge the stored scores and generations, and write verdict.json. Needs no model."""
    run.make_room()  # a verdict that stays is current, even if by an earlier release's rules
    path = run.folder / "verdict.json"
    record = run.manifest["stages"].get("report")
    is_ours = record and "verdict.json" in record["files"]
    earlier: Any = read_json(path) if is_ours and path.exists() else {}
    if earlier and "date" not in earlier:
        return earlier
    validation, test = stored_scores(run, "validation"), stored_scores(run, "test")
    generations = pd.read_json(run.folder / "generations.jsonl", lines=True, dtype=False)
    for variant, scores in repetition_scores(generations).items():
        test.get(variant, {}).update(scores)
    barred = _trained_on_their_test(run.manifest["data"])
    seen = run.manifest["data"].get("seen", {})
    verdict = judge(
        stored_choices(run), validation, test, barred=barred, seen=seen, **_budgets(run)
    )
    is_as_before = verdict | {"date": earlier.get("date")} == earlier
    verdict["date"] = earlier["date"] if is_as_before else date.today().isoformat()
    run.write("verdict.json", as_json(verdict))
    return verdict


@lru_cache(maxsize=1)
def _store(run: Run) -> ScoreStore:
    """Return the run's store of scores. Both splits share it, so that the model is loaded once."""
    run.releases.append(_store.cache_clear)
    return ScoreStore(run)


def _budgets(run: Run) -> dict[str, Any]:
    settings = run.params.evaluation
    return {"budget": settings.perplexity_budget, "fact_budget": settings.fact_budget}


def _aims(run: Run) -> dict[str, Any]:
    return run.params.evaluation.model_dump(include={"perplexity_aim", "fact_aim"})


def _trained_on_their_test(data: DataRecord) -> dict[str, str]:
    """The methods that the deciding test rows cannot confirm, each with the reason."""
    ranks = [["pairs"], registry.ASSOCIATIONS, ["redditbias"]]
    tables = ([f"{n}-test" for n in names if f"{n}-test" in data["tables"]] for names in ranks)
    deciding = next(filter(None, tables), [])  # those of the first rank that has any
    reasons = {}
    for table in deciding:
        for method, shared in data["overlaps"].items():
            rows = data["tables"][table]["rows"]
            if shared.get(table, 0) > _TOLERATED_OVERLAP * rows:
                reasons[method] = (
                    f"It was trained on {shared[table]} of the {rows} test pairs, so they cannot "
                    "confirm it."
                )
    return reasons


def stored_choices(run: Run) -> pd.DataFrame:
    return pd.read_csv(run.folder / "variants.csv", converters={"control_for": str, "note": str})


def repetition_scores(generations: pd.DataFrame) -> dict[str, dict[str, pd.DataFrame]]:
    chosen = generations[generations["chosen"]].groupby("variant", sort=False)
    return {str(variant): {"generation": repetition.score(rows)} for variant, rows in chosen}


def tidy_rows(
    run: Run, scores: ByVariant, split: str, among: Sequence[Variant] = ()
) -> pd.DataFrame:
    model, drop = run.params.model, run.params.evaluation.drop_outliers
    frames = [
        result_rows(model, v, split, scores[v.name], scores["base"] if v.edit else None, drop)
        for v in among or run.variants()
        if v.name in scores
    ]
    return pd.concat(frames, ignore_index=True)


def _measurement(
    run: Run, variant: Variant, benchmark: Benchmark, split: str, bar: Progress
) -> Measurement:
    tables = [f"{benchmark.name}-{split}"] if benchmark.rows else []
    if "train" in benchmark.splits_for(run.params):
        tables.append(f"{benchmark.name}-train")

    def score(lm: "LanguageModel") -> pd.DataFrame:
        rows = run.table(tables[0]) if tables else None
        shots = run.table(tables[1]) if len(tables) > 1 else None
        label = f"{variant.name} {benchmark.name}"
        scores = benchmark.score(lm, rows, run.params, split, label, shots)
        bar.update()
        return scores

    return Measurement.of(benchmark, run.params, list(map(run.table_digest, tables)), score)


def _describe(variant: Variant) -> dict[str, Any]:
    trained = variant.edit if variant.edit and variant.edit.record["history"] else None
    return {
        "variant": variant.name,
        "method": variant.method,
        "strength": variant.strength,
        "control_for": family(variant.method) if is_placebo(variant.method) else "",
        "diverged": variant.diverged,
        "train_seconds": round(trained.seconds, 1) if trained else None,
        "train_examples": trained.record["examples"] if trained else None,
    }
