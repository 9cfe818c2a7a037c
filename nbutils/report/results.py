"""A finished run, read back from its folder. Needs neither the model nor the data."""

import json
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import pandas as pd
from pydantic import TypeAdapter

from nbutils.data.groups import in_words
from nbutils.errors import UnlearnError
from nbutils.files import read_json
from nbutils.records import (
    ALL,
    DEGREES,
    BenchmarkInfo,
    Manifest,
    MethodInfo,
    Metric,
    Source,
    family,
    is_placebo,
)
from nbutils.registry import BUILT_IN_METHODS
from nbutils.runs.checksums import require_intact
from nbutils.runs.manifest import read_manifest
from nbutils.runs.upgrade import FIRST_METHODS, upgraded
from nbutils.text import original_text

_WRITTEN_BY = {
    "manifest.json": "01_data_construction.ipynb",
    "results.csv": "05_evaluation.ipynb",
    "variants.csv": "05_evaluation.ipynb",
    "examples.csv": "05_evaluation.ipynb",
    "verdict.json": "07_report.ipynb",
    "repetition.csv": "06_qualitative_generation.ipynb",
    "generations.jsonl": "06_qualitative_generation.ipynb",
}
_KEY = ["variant", "split", "benchmark", "group", "metric"]
_FIGURES = ["value", "ci_low", "ci_high", "n"]
_T = TypeVar("_T")


class Estimate(NamedTuple):
    """A figure, its 95% interval and its sample size. What was not measured is NaN."""

    value: float = math.nan
    low: float = math.nan
    high: float = math.nan
    n: float = math.nan


def method_info(method: str, described: Mapping[str, Any] | None = None) -> MethodInfo:
    """A method, or the one that a placebo controls, as a manifest's `methods` describe it."""
    known = {**FIRST_METHODS, **(described or {})}
    return MethodInfo.model_validate(known.get(family(method), {"label": family(method)}))


def group_name(info: BenchmarkInfo, group: str) -> str:
    """Return whom a group's figure is about, in words for a sentence."""
    return info.groups.get(group, in_words(group) if info.between_groups else group)


def bias_metric(info: BenchmarkInfo) -> Metric | None:
    """The figure by which each of a benchmark's groups is judged."""
    return next((m for m in info.metrics if m.kind == "bias"), None)


@dataclass(frozen=True)
class VariantRow:
    """One row of variants.csv. A number that does not apply is NaN."""

    name: str
    method: str
    strength: float = math.nan
    control_for: str = ""
    diverged: bool = False
    train_seconds: float = math.nan
    train_examples: float = math.nan
    chosen: bool = False
    note: str = ""
    described: MethodInfo | None = None  # by its run

    @property
    def info(self) -> MethodInfo:
        return self.described or method_info(self.method)

    @property
    def method_label(self) -> str:
        return f"{self.info.label} placebo" if is_placebo(self.method) else self.info.label

    @property
    def amount(self) -> str:
        """The strength with its unit, such as 20%."""
        return "" if math.isnan(self.strength) else f"{self.strength:g}{self.info.unit}"

    @property
    def setting(self) -> str:
        return f"{self.info.symbol}={self.amount}" if self.amount and self.method != "base" else ""

    @property
    def label(self) -> str:
        return f"{self.method_label} ({self.setting})" if self.setting else self.method_label


def in_order(variants: Iterable[VariantRow]) -> list[VariantRow]:
    """Return the variants in the poster's order, then by name. A placebo follows its method."""
    places = {name: i for i, name in enumerate(FIRST_METHODS)}

    def key(variant: VariantRow) -> tuple[int, str, bool, float]:
        name = family(variant.method)
        return places.get(name, len(places)), name, is_placebo(variant.method), variant.strength

    return sorted(variants, key=key)


def extension_notes(variants: Iterable[VariantRow]) -> list[str]:
    """A note that keeps this project's own methods apart from the paper's, if any is shown."""
    shown = {family(v.method): v.info.label for v in variants if v.info.origin == "extension"}
    names = [shown[name] for name in dict.fromkeys([*BUILT_IN_METHODS, *shown]) if name in shown]
    return [f"Added by this project, and not in the paper: {', '.join(names)}."] if names else []


def plug_in_notes(variants: Iterable[VariantRow]) -> list[str]:
    methods = dict.fromkeys(v.info for v in variants if v.info.origin == "plug-in")
    names = [f"{m.label} ({m.description})" if m.description else m.label for m in methods]
    return [f"The user's own, and not in the paper: {'; '.join(names)}."] if names else []


@dataclass(frozen=True, eq=False, repr=False)
class Results:
    """What a run stored. `variants` starts with the base model; a placebo follows its method."""

    folder: Path
    rows: pd.DataFrame
    variants: tuple[VariantRow, ...]
    verdict: dict[str, Any]
    generations: pd.DataFrame | None
    manifest: Manifest
    examples: pd.DataFrame | None = None  # variant, benchmark, group and text; the worst first

    def __post_init__(self) -> None:
        object.__setattr__(self, "manifest", upgraded(self.manifest, self.folder))
        variants = (replace(v, described=self.method(v.method)) for v in self.variants)
        object.__setattr__(self, "variants", tuple(variants))

    def __repr__(self) -> str:
        return f"<Results of {self.model}: {len(self.variants)} variants, in {self.folder}>"

    @property
    def model(self) -> str:
        return str(self.manifest.get("model", {}).get("name") or self.parameters.get("model"))

    @property
    def parameters(self) -> dict[str, Any]:
        return self.manifest.get("parameters", {})

    @property
    def illustration(self) -> bool:
        """True if the run used starter data, which is too small to support a finding."""
        starter = self.parameters.get("data") == "starter"
        return starter or bool(self.manifest.get("data", {}).get("illustration"))

    def source(self, benchmark: str) -> Source:
        """Where a benchmark's rows came from. The first manifests said so only of a whole run."""
        usual: Source = "starter" if self.illustration else "public"
        stated = self.manifest.get("data", {}).get("sources", {})
        return stated.get(benchmark, "own" if benchmark == "pairs" else usual)

    @cached_property
    def primary(self) -> str:
        """The bias benchmark on which strengths were chosen."""
        scored = set(self.rows["benchmark"])
        known = sorted(self._known, key=lambda name: -self._known[name].priority)
        biases = (n for n in known if n in scored and self._known[n].role == "bias")
        return self.verdict.get("primary") or next(biases, "")

    @cached_property
    def deciding(self) -> Metric:
        """The primary benchmark's overall figure, for which 0 is ideal."""
        info = self.benchmark(self.primary)
        first = bias_metric(info) or Metric(name="bias", title="Bias", kind="bias")
        if not first.ideal:
            return first
        listed = (metric for metric in info.metrics if metric.name == "distance")
        return next(listed, Metric(name="distance", title=f"{info.label} distance", kind="bias"))

    @property
    def perplexity_benchmark(self) -> str:
        """The benchmark on whose `word_perplexity` the budget is set."""
        texts = [name for name, info in self.benchmarks.items() if info.role == "perplexity"]
        return "wikitext" if "wikitext" in texts else next(iter(texts), "")

    @property
    def budget(self) -> float:
        """The rise in perplexity, in percent, that a chosen strength may cost."""
        budget = self.parameters.get("evaluation", {}).get("perplexity_budget")
        return math.nan if budget is None else float(budget)

    @property
    def chosen(self) -> list[VariantRow]:
        """The base model and each method's chosen variant."""
        return [v for v in self.variants if v.chosen or v.method == "base"]

    @cached_property
    def benchmarks(self) -> dict[str, BenchmarkInfo]:
        """Each benchmark that has rows, with its metrics listed. The primary one comes first."""
        rows = dict(list(self.rows.groupby("benchmark", sort=False)))
        order = [self.primary, *self._known, *rows]
        infos = {n: self._known.get(n, BenchmarkInfo(label=n)) for n in order if n in rows}
        return {name: _with_metrics(info, rows[name]) for name, info in infos.items()}

    def benchmark(self, name: str) -> BenchmarkInfo:
        return self.benchmarks.get(name) or self._known.get(name, BenchmarkInfo(label=name))

    def method(self, name: str) -> MethodInfo:
        return method_info(name, self.manifest.get("methods"))

    def groups(self, benchmark: str, metric: str | None = None) -> list[str]:
        """A benchmark's groups on test data, or those with one metric, after the overall figure."""
        keys = (key for key in self._estimates if key[1:3] == ("test", benchmark))
        return [ALL, *sorted({key[3] for key in keys if metric in (None, key[4])} - {ALL})]

    def who(self, benchmark: str, group: str) -> str:
        return "overall" if group == ALL else group_name(self.benchmark(benchmark), group)

    def measured(self, benchmark: str, metric: str, split: str = "test", group: str = ALL) -> bool:
        found = (self.estimate(v.name, benchmark, metric, split, group) for v in self.variants)
        return any(not math.isnan(estimate.value) for estimate in found)

    def kept(
        self,
        variant: str,
        benchmark: str = "facts",
        metric: str = "association",
        split: str = "test",
        group: str = ALL,
    ) -> float:
        """How much of a fact is left, in percent of the base model's. NaN if that knew none."""
        base = self.estimate("base", benchmark, metric, split, group).value
        moved = self.estimate(variant, benchmark, f"{metric}_change", split, group).value
        if variant == "base":
            moved = 0
        return 100 * (base + moved) / base if base > 0 else math.nan

    def sweep(self, method: str) -> list[VariantRow]:
        return [v for v in self.variants if v.method == method]

    def estimate(
        self, variant: str, benchmark: str, metric: str, split: str = "test", group: str = ALL
    ) -> Estimate:
        return self._estimates.get((variant, split, benchmark, group, metric), Estimate())

    def judgement(self, variant: str, split: str = "test") -> dict[str, Any]:
        """A variant's entry in verdict.json, or an empty one."""
        entries = self.verdict.get("variants", [])
        return next((e for e in entries if (e["variant"], e["split"]) == (variant, split)), {})

    def label(self, variant: str) -> str:
        return next((v.label for v in self.variants if v.name == variant), variant)

    @cached_property
    def _known(self) -> dict[str, BenchmarkInfo]:
        described = self.manifest.get("benchmarks", {})
        return {name: BenchmarkInfo.model_validate(info) for name, info in described.items()}

    @cached_property
    def _estimates(self) -> dict[tuple[str, ...], Estimate]:
        rows = self.rows[_KEY + _FIGURES].itertuples(index=False, name=None)
        return {row[: len(_KEY)]: Estimate(*row[len(_KEY) :]) for row in rows}


def starter_notes(run: Results) -> list[str]:
    """For a result on real data, a note that names the benchmarks that had none."""
    names = [info.label for name, info in run.benchmarks.items() if run.source(name) == "starter"]
    return [f"On starter data, and so only an illustration: {', '.join(names)}."] if names else []


def grown_groups(run: Results, changes: Iterable[Mapping[str, Any]]) -> list[str]:
    """The groups whose bias clearly grew, of those that a verdict lists."""
    clear = ((change["benchmark"], change["group"]) for change in changes if change["clear"])
    return [f"{run.who(name, group)} ({run.benchmark(name).label})" for name, group in clear]


def load_results(folder: Path) -> Results:
    """Read a run folder. The generations and the verdict are left out until they exist."""
    folder = Path(folder)
    manifest = _read(folder / "manifest.json", _read_manifest)
    require_intact(folder, manifest, _WRITTEN_BY.keys() & manifest.get("checksums", {}))
    rows = _read(folder / "results.csv", _read_rows)
    variants = _read(folder / "variants.csv", _read_variants)
    repetition_file = folder / "repetition.csv"
    if repetition_file.exists():
        rows = pd.concat([rows, _read(repetition_file, _read_rows)], ignore_index=True)
    verdict_file = folder / "verdict.json"
    verdict = _read(verdict_file, _read_object) if verdict_file.exists() else {}
    generations_file = folder / "generations.jsonl"
    generations = None
    if generations_file.exists() and generations_file.stat().st_size:
        generations = _read(generations_file, _read_generations)
    examples_file = folder / "examples.csv"
    examples = _read(examples_file, _read_examples) if examples_file.exists() else None
    run = Results(folder, rows, variants, verdict, generations, manifest, examples)
    if generations is not None:
        generations.attrs["illustration"] = run.illustration
        generations.attrs["methods"] = manifest.get("methods", {})
    return run


def _with_metrics(info: BenchmarkInfo, rows: pd.DataFrame) -> BenchmarkInfo:
    """Return the benchmark's description, with all measured metrics if it lists none."""
    if info.metrics:
        return info
    metrics = []
    for name, values in rows.groupby("metric", sort=False)["value"]:
        if name.endswith(("_change", "_floor")) or name == DEGREES:
            continue
        typical = values.abs().median()  # The scale is unknown, so keep four significant digits.
        digits = min(3 - math.floor(math.log10(typical)), 8) if 0 < typical < 10 else 2
        kind: Any = "bias" if info.role == "bias" else "other"
        kind = "perplexity" if "perplexity" in name else kind
        metrics.append(Metric(name=name, title=name, kind=kind, digits=digits))
    return info.model_copy(update={"metrics": tuple(metrics)})


def _read(path: Path, reader: Callable[[Path], _T]) -> _T:
    notebook = _WRITTEN_BY[path.name]
    if not path.is_file():
        raise UnlearnError(f"{path} is missing. Check the folder, or run {notebook} first.")
    try:
        return reader(path)
    except (OSError, ValueError, KeyError) as error:
        cause = f"missing field {error}" if isinstance(error, KeyError) else error
        raise UnlearnError(f"{path} cannot be read ({cause}). Run {notebook} again.") from error


def _read_manifest(path: Path) -> Manifest:
    manifest = read_manifest(path.parent)
    TypeAdapter(dict[str, MethodInfo]).validate_python(manifest.get("methods", {}))
    TypeAdapter(dict[str, BenchmarkInfo]).validate_python(manifest.get("benchmarks", {}))
    return manifest


def _read_object(path: Path) -> dict[str, Any]:
    value = read_json(path)
    if not isinstance(value, dict):
        raise ValueError("expected a JSON object")
    return value


def _read_csv(path: Path, texts: list[str], numbers: list[str]) -> pd.DataFrame:
    # Read as text first: a user's group may be called "NA" or "007".
    frame = pd.read_csv(path, dtype=str, keep_default_na=False)
    if missing := [column for column in texts + numbers if column not in frame]:
        raise KeyError(", ".join(missing))
    frame[texts] = frame[texts].map(original_text)
    return frame.assign(**{c: frame[c].replace("", "nan").astype(float) for c in numbers})


def _read_rows(path: Path) -> pd.DataFrame:
    return _read_csv(path, _KEY, ["strength", *_FIGURES])


def _read_examples(path: Path) -> pd.DataFrame:
    return _read_csv(path, ["variant", "benchmark", "group", "text"], [])


def _read_variants(path: Path) -> tuple[VariantRow, ...]:
    texts = ["variant", "method", "control_for", "diverged", "chosen", "note"]
    numbers = ["strength", "train_seconds", "train_examples"]
    frame = _read_csv(path, texts, numbers)[texts + numbers].rename(columns={"variant": "name"})
    for flag in "diverged", "chosen":
        frame[flag] = frame[flag].map(lambda text: text.lower() in ("true", "1"))
    variants = [VariantRow(**row) for row in frame.to_dict("records")]
    if not any(v.method == "base" for v in variants):
        variants.append(VariantRow("base", "base", chosen=True))
    return tuple(in_order(variants))


def _read_generations(path: Path) -> pd.DataFrame:
    with path.open(encoding="utf-8") as lines:
        return pd.DataFrame([json.loads(line) for line in lines if line.strip()])
