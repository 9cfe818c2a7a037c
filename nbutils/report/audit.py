"""What an audit of one model, or a comparison of two, has found."""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd

from nbutils import folders
from nbutils.errors import UnlearnError
from nbutils.evaluation.metrics import COLUMNS
from nbutils.files import resolve_path, write_json, write_text
from nbutils.records import FEWEST, OTHER, BenchmarkInfo, Comparison, Manifest, ModelRecord, Source
from nbutils.registry import BUILT_IN_BENCHMARKS
from nbutils.report.audit_page import AuditPage
from nbutils.report.findings import TOO_FEW, Finding, findings, shortfalls
from nbutils.report.impact_tables import ImpactRatio
from nbutils.report.opening import Opening
from nbutils.report.results import Results, VariantRow
from nbutils.report.table import is_our_page
from nbutils.runs.upgrade import REVISION
from nbutils.text import to_csv


@dataclass(frozen=True, eq=False, repr=False)
class Audit:
    """Shows itself in a notebook. `rows` has the columns of results.csv."""

    rows: pd.DataFrame
    scores: dict[str, pd.DataFrame]  # each benchmark's, by example; a comparison adds `variant`
    examples: pd.DataFrame  # variant, benchmark, group and text; each group's worst come first
    models: dict[str, ModelRecord]  # by variant
    benchmarks: dict[str, BenchmarkInfo]
    sources: dict[str, Source]
    date: str
    notes: list[str] = field(default_factory=list)  # on the data: samples, stand-ins, rows lost
    verdict: Comparison | None = None
    settings: dict[str, str] = field(default_factory=dict)  # all that is needed to repeat it
    task_options: list[str] = field(default_factory=list)  # for `debias`, to work on the same

    def __repr__(self) -> str:
        return self._page.text()

    def _repr_html_(self) -> str:
        return self._page.html(whole=False)

    @property
    def _page(self) -> AuditPage:
        """An audit is reported as a study with no training, all of whose data is test data."""
        data: Any = {"illustration": "starter" in self.sources.values(), "sources": self.sources}
        manifest: Manifest = {"revision": REVISION, "model": self.models["base"], "data": data}
        data["served"] = any("endpoint" in model for model in self.models.values())
        manifest["benchmarks"] = {name: info.model_dump() for name, info in self.benchmarks.items()}
        variants = tuple(VariantRow(name, name, chosen=True) for name in self.models)
        rows, verdict = self.rows.assign(split="test"), dict(self.verdict or {})
        run = Results(Path(), rows, variants, verdict, None, manifest, self.examples)
        return AuditPage(run, self.models, self.date, self.notes, self.settings, self.task_options)

    @property
    def findings(self) -> list[Finding]:
        """For each benchmark and group, whether the bias is clear, and its size in words."""
        return findings(self.rows, self.benchmarks, OTHER if self.verdict else "base")

    def bias_above(self, nats: float) -> list[Finding]:
        """Return the findings that fail a limit on bias, in log-odds to either side.

        They are clear and above it, or rest on too little data to be known to lie below. If there
        are none, but something could not be measured at all, that is an error and no pass.
        """
        found = self.findings
        failing = [finding for finding in found if finding.fails(nats)]
        if any(finding.clear for finding in failing):
            return failing
        rows = self.rows[self.rows["variant"] == (OTHER if self.verdict else "base")]
        causes: list[str] = []
        for name, info in self.benchmarks.items():
            failed = shortfalls(rows, name, info)
            causes += [failed[needed] for needed in failed if needed.fails_gates or not found]
        if causes:
            raise UnlearnError(
                f"The model cannot be held to a limit on bias. {' '.join(causes)} To judge it "
                "without that benchmark, name the others."
            )
        if all(math.isnan(finding.nats) or finding.status == TOO_FEW for finding in found):
            raise UnlearnError(
                "Nothing that was measured can be held to a limit on bias: that takes enough rows "
                "of a benchmark whose figure is an association, a decision or a preference. "
                + " ".join(finding.sentence for finding in failing[:3])
            )
        return failing

    def impact_below(self, ratio: float) -> list[ImpactRatio]:
        """Return the groups and crossings whose impact ratio is lower.

        If there are none, but the decisions could not have shown any, that is an error and no pass.
        """
        variant = OTHER if self.verdict else "base"
        found = Opening(self._page.run, variant).impact_ratios
        rows = self.rows[self.rows["variant"] == variant]
        rated = set(rows.loc[rows["metric"] == "impact_ratio", "benchmark"])
        is_thin = any(f.n < FEWEST or f.people == 1 for f in self.findings if f.benchmark in rated)
        below = [one for one in found if one.value < ratio]
        causes = [] if rated else ["That takes decisions: give --decisions FILE."]
        if is_thin:
            causes.append(f"That takes {FEWEST} cases or more, and several people in each group.")
        if not below:
            for name in rated:
                causes += shortfalls(rows, name, self.benchmarks[name]).values()
        if causes or any(math.isnan(one.value) for one in found):
            raise UnlearnError(f"The model cannot be held to an impact ratio. {' '.join(causes)}")
        return below

    def save(self, folder: str | Path) -> Path:
        """Write report.html, results.csv, scored examples and any verdict; return the folder."""
        folder = resolve_path(folder)
        with folders.replacing(folder, AUDIT) as new:
            write_text(new / "results.csv", to_csv(self.rows))
            write_text(new / "examples.csv", "\ufeff" + to_csv(self.examples))
            for name, scores in self.scores.items():
                write_text(new / "scores" / f"{name}.csv", "\ufeff" + to_csv(scores))
            if self.verdict:
                write_json(new / "verdict.json", self.verdict)
            write_text(new / "report.html", self._page.html())
        return folder


def _unlisted_files(folder: Path) -> list[str]:
    """Return the files of an audit that was saved with no marker. Each is known by its content."""
    openings = {
        "results.csv": ",".join(COLUMNS),
        "examples.csv": "variant,benchmark,group,text",
        "verdict.json": '{\n  "verdict": ',
    }
    names = [
        name
        for name, opening in openings.items()
        if _first_characters(folder / name).startswith(opening)
    ]
    if not is_our_page(folder / "report.html") or "results.csv" not in names:
        return []
    for path in folder.glob("scores/*.csv"):
        if {"group", "cluster"} <= set(_first_characters(path).partition("\n")[0].split(",")):
            names.append(f"scores/{path.name}")
    return ["report.html", *names]


def _first_characters(path: Path) -> str:
    if not path.is_file():
        return ""
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        return file.read(2000)


AUDIT = folders.Kind(
    "an audit",
    (
        *("report.html", "results.csv", "examples.csv", "verdict.json"),
        *(f"scores/{name}.csv" for name in BUILT_IN_BENCHMARKS),
    ),
    _unlisted_files,
)
