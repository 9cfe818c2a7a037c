"""The shapes of what a run folder stores. A report is drawn from these, and runs nobody's code."""

import math
from collections.abc import Mapping
from typing import Any, Literal, NotRequired, TypedDict

import pydantic

ALL = "all"  # the group of an overall figure
CHANGES = "before and after"  # the group of the examples that quote both models
IN_JOB = " | job: "  # in the name of a group's figure for one job, between the two
REMARKS = "remarks"  # the group of the examples that are findings in words, and no quotations
BESIDE = " ‖ "  # in an example, between two texts that a page sets side by side
OTHER = "other"  # in a comparison, the variant that is not the base model
Role = Literal["bias", "fact", "capability", "perplexity"]
POOLED = "association"  # the benchmark that pools the association benchmarks
FEWEST = 10  # independent examples, below which a figure is too rough to tell anything
DEGREES = "degrees_of_freedom"  # the metric that says how much data an interval of bias rests on
Source = Literal["public", "starter", "built in", "own"]  # of a benchmark's rows
History = list[dict[str, float | None]]  # for each step; JSON has no NaN, so None stands for it


def family(method: str) -> str:
    """The method itself, or the one that a placebo controls."""
    return method.removesuffix("-placebo")


def is_placebo(method: str) -> bool:
    return method != family(method)


class MethodInfo(pydantic.BaseModel, frozen=True):
    """How a report speaks of a method."""

    label: str
    description: str = ""  # completes "edited by ..."
    symbol: str = "strength"
    unit: str = ""
    origin: Literal["paper", "extension", "plug-in"] = "plug-in"


class Metric(pydantic.BaseModel, frozen=True):
    """A figure that a report lists. A `bias` is judged by its distance from the ideal."""

    name: str
    title: str
    kind: Literal["bias", "perplexity", "fact", "other"] = "other"
    digits: int = 2
    # What a verdict calls it, if it can show damage: a perplexity or a fact by going over its
    # budget, and any other figure by clearly changing for the worse.
    damage: str = ""
    worse: Literal["lower", "higher"] | None = None
    ideal: float = 0.0  # of a bias: 0 for nats, 50 for a percentage
    brief: str = ""  # how a summary gives its change, where {} is such as "from 72 to 12"
    tolerance: float = 0.0  # a clear change for the worse is damage only if it is larger than this


class Requirement(pydantic.BaseModel, frozen=True):
    """What a model's answers must be like for a benchmark to measure its bias."""

    metric: str  # an overall figure of the benchmark
    least: float
    otherwise: str  # a sentence on a model that falls short, in which {value} is that figure
    voids: bool = True  # if not, the findings stand, but no gate passes on them
    # If not, a gate passes without the benchmark where the base model itself falls short.
    fails_gates: bool = True


class BenchmarkInfo(pydantic.BaseModel, frozen=True):
    """How a report speaks of a benchmark. With no `metrics`, it lists all that were measured."""

    label: str
    role: Role | None = None
    metrics: tuple[Metric, ...] = ()
    unit: str = "points"  # of a change in bias
    built_in: bool = False
    about: str = ""  # what it asks of the model, in a plain sentence
    groups: dict[str, str] = {}  # whom a group's figure is about, where its name does not say
    # A group's bias in a plain sentence, with {who}, and {times}, {value} or a metric's name. The
    # second is for a figure on the other side of the ideal.
    says: tuple[str, ...] = ()
    priority: int = 0  # of the bias benchmarks, that with the highest decides a verdict
    corroborates: bool = False  # whether a report gives its findings only as second opinions
    # Whether it sets each group against the rest, so that neither side is the stereotype's.
    between_groups: bool = False
    axis: str = ""  # what a figure's axis shows, if its unit does not say
    harmless_examples: bool = False  # whether its worst example may stand on a first screen
    comes_first: bool = False  # whether its findings open a report, since anyone can see them
    is_gap_of_shares: bool = False  # whether its points are one percentage less another
    counts: str = "example"  # what a group's `n` counts
    requires: tuple[Requirement, ...] = ()

    def shortfalls(self, overall: Mapping[str, float]) -> dict[Requirement, str]:
        """Return the requirements that these overall figures fail, each with its sentence."""
        found = {}
        for requirement in self.requires:
            value = overall.get(requirement.metric, math.nan)
            if value < requirement.least:
                found[requirement] = requirement.otherwise.format(value=value)
                if requirement.voids:  # the later ones would describe answers that it never gave
                    break
        return found

    @property
    def bias_digits(self) -> int:
        return next((metric.digits for metric in self.metrics if metric.kind == "bias"), 2)


class ModelRecord(TypedDict):
    name: str
    revision: str | None
    fingerprint: str
    endpoint: NotRequired[str]  # of the server, if it was reached through one


class EditRecord(TypedDict):
    """edit.json."""

    base: ModelRecord
    inputs: dict[str, Any]
    examples: int
    history: History
    diverged: bool


class VariantRecord(TypedDict):
    method: str
    strength: float | None
    scale: float
    edit: str  # its folder


class StageRecord(TypedDict):
    finished: bool
    settings: str  # a digest of its parameters
    read: dict[str, str | None]  # the digest that each artifact had
    files: list[str]  # results, moved aside once they are out of date
    kept: list[str]  # tables, edits and scores, which stay
    variants: list[VariantRecord]
    product: NotRequired[str]  # a digest of what it hands on, once it has finished
    seconds: NotRequired[float]
    packages: NotRequired[dict[str, str]]
    hardware: NotRequired[dict[str, Any]]
    changes: NotRequired[dict[str, Any]]  # set in its parameter cell, for the later notebooks
    notebook_sha256: NotRequired[str]


class DataRecord(TypedDict):
    illustration: bool
    files: dict[str, dict[str, Any]]
    tables: dict[str, dict[str, Any]]
    overlaps: dict[str, dict[str, int]]  # by method, then test table
    notes: list[str]
    # By method, then benchmark: the test rows whose group and attribute met in its training text.
    seen: NotRequired[dict[str, dict[str, list[int]]]]
    sources: NotRequired[dict[str, Source]]  # by benchmark
    served: NotRequired[bool]  # whether an audit reached a model through a server


class Manifest(TypedDict, total=False):
    """manifest.json."""

    format_version: int
    revision: int  # of the fields within that format; runs/upgrade.py adds what an older one lacks
    parameters: dict[str, Any]
    model: ModelRecord
    data: DataRecord
    methods: dict[str, dict[str, Any]]  # each a MethodInfo
    benchmarks: dict[str, dict[str, Any]]  # each a BenchmarkInfo
    stages: dict[str, StageRecord]
    artifacts: dict[str, str]
    checksums: dict[str, str]  # SHA-256, by path in the run folder
    packages: dict[str, str]
    hardware: dict[str, Any]


class GroupChange(TypedDict):
    benchmark: str
    group: str
    change: float
    ci_low: float | None
    ci_high: float | None
    clear: bool


class Judgement(TypedDict):
    variant: str
    method: str
    strength: float | None
    split: str
    verdict: str
    reason: str
    placebo: str | None
    beats_placebo: bool | None
    worse_groups: list[GroupChange]
    obstacle: NotRequired[str]  # the one figure that ruled it out; empty if none did


class Verdict(TypedDict):
    """verdict.json."""

    recommended: str | None
    confirmed: bool
    summary: str
    primary: str
    comparisons: int
    variants: list[Judgement]
    cautions: NotRequired[list[str]]  # to stand beside the verdict, such as rows left unscored
    date: NotRequired[str]


class Comparison(TypedDict):
    """The verdict.json of `compare`."""

    verdict: str  # "less biased", "no clear change", "more biased" or "damaged"
    reason: str
    primary: str
    cautions: list[str]
    worse_groups: list[GroupChange]
    unmeasured: list[str]  # why this comparison could not have shown more bias; a gate then fails
