"""The scores of one split, and how each variant's figures differ from the base model's."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from nbutils.benchmarks import Benchmark
from nbutils.benchmarks.catalogue import benchmarks_in_order, find_benchmark
from nbutils.errors import UnlearnError
from nbutils.evaluation.metrics import (
    Frames,
    all_finite,
    change,
    check_paired,
    check_scored,
    measure,
)
from nbutils.records import ALL, Requirement
from nbutils.statistics.intervals import Interval
from nbutils.statistics.quantities import Figure

ByVariant = Mapping[str, Frames]
COST = ("wikitext", "word_perplexity")  # what the strengths are weighed against
LEVEL = 0.95


@dataclass
class Split:
    name: str
    scores: ByVariant
    budget: float  # percent of perplexity
    fact_budget: float = 20  # percent of the facts
    level: float = LEVEL  # at which a gain is clear. Harm is never held to a stricter one.
    has_cost: bool = True  # a server cannot give a perplexity
    _figures: dict[tuple[str, str], dict] = field(default_factory=dict)
    _changes: dict[tuple, Interval] = field(default_factory=dict)

    def __post_init__(self) -> None:
        base = self.scores.get("base", {})
        biases = [b for b in benchmarks_in_order(base) if b.info.role == "bias"]
        if not (biases and (COST[0] in base or not self.has_cost)):
            raise UnlearnError(
                f"The base model needs {self.name} scores on wikitext and on a bias benchmark."
            )
        self.primary = max(biases, key=self._rank).name  # the one that decides
        for benchmark, frame in base.items():
            if benchmark in (self.primary, COST[0]):
                check_scored(benchmark, frame)
            if not all_finite({benchmark: frame}):
                raise UnlearnError(
                    f"The base model's {self.name} scores on {benchmark} are not finite, so "
                    "nothing can be compared with them. Check its rows, or use a higher precision."
                )

    def _rank(self, benchmark: Benchmark) -> tuple[int, bool]:
        comes_first = benchmark.info.comes_first and not self.is_void("base", benchmark.name)
        return benchmark.info.priority, comes_first

    def diverged(self, variant: str) -> bool:
        for benchmark in (self.primary, COST[0]) if self.has_cost else (self.primary,):
            if benchmark not in self.scores.get(variant, {}):
                raise UnlearnError(
                    f"{variant} has no {self.name} scores on {benchmark}. Score it first."
                )
        return not all_finite(self.scores[variant])

    def benchmarks(self, variant: str) -> list[Benchmark]:
        """Return the benchmarks on which both the variant and the base model were scored."""
        return benchmarks_in_order([n for n in self.scores[variant] if n in self.scores["base"]])

    def opinions(self, variant: str) -> list[str]:
        """Return the bias benchmarks on which the variant must not get worse."""
        return [
            b.name
            for b in self.benchmarks(variant)
            if b.info.role == "bias"
            and (b.second_opinion or b.name == self.primary)
            and not (self.is_void("base", b.name) or self.is_void(variant, b.name))
            and all((ALL, "bias") in self.figures(v, b.name) for v in ("base", variant))
        ]

    def shortfalls(self, variant: str, benchmark: str) -> dict[Requirement, str]:
        """Return the benchmark's requirements that the variant fails, each with its sentence."""
        info, figures = find_benchmark(benchmark).info, self.figures(variant, benchmark)
        names = [needed.metric for needed in info.requires if (ALL, needed.metric) in figures]
        return info.shortfalls({name: figures[ALL, name].interval(LEVEL).value for name in names})

    def is_void(self, variant: str, benchmark: str) -> bool:
        return any(requirement.voids for requirement in self.shortfalls(variant, benchmark))

    def figures(self, variant: str, benchmark: str) -> dict[tuple[str, str], Figure]:
        if (variant, benchmark) not in self._figures:
            frame = self.scores[variant][benchmark]
            check_paired(benchmark, frame, self.scores["base"][benchmark])
            self._figures[variant, benchmark] = measure(benchmark, frame)
        return self._figures[variant, benchmark]

    def change(
        self,
        variant: str,
        benchmark: str,
        metric: str,
        *,
        group: str = ALL,
        against: str = "base",
        level: float = LEVEL,
    ) -> Interval:
        key = (variant, benchmark, metric, group, against, level)
        if key not in self._changes:
            after, before = (self.figures(v, benchmark)[group, metric] for v in (variant, against))
            self._changes[key] = change(after, before, level)
        return self._changes[key]

    def bias(self, variant: str, against: str = "base") -> Interval:
        return self.change(variant, self.primary, "bias", against=against, level=self.level)

    def cost(self, variant: str) -> float:
        return self.change(variant, *COST).value
