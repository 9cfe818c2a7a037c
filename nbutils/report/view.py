"""The one view of what was found. Pages, the terminal and a model card only lay it out."""

import math
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from nbutils.records import ALL, CHANGES
from nbutils.report.findings import ratio
from nbutils.report.opening import STARTER, Opening, listed
from nbutils.report.results import Results, grown_groups
from nbutils.report.table import percent, percent_change, share

_ALTERED = (
    "Some data differs from its public source, so these figures may not be comparable with "
    "others'. The notes on the data name the files."
)


@dataclass(frozen=True)
class View:
    """A base model's bias and, if a `variant` is named, what that edit or second model changed."""

    run: Results
    variant: str | None = None
    task_options: Sequence[str] = ()  # of an audit of the user's own files

    @cached_property
    def before(self) -> Opening:
        return Opening(self.run)

    @cached_property
    def after(self) -> Opening | None:
        return Opening(self.run, self.variant) if self.variant else None

    @property
    def cautions(self) -> list[str]:
        """What a reader must know beside the verdict."""
        run, sentences = self.run, []
        if run.source(run.primary) == "starter":
            sentences.append(STARTER)
        sentences += run.verdict.get("cautions", [])
        reason = self._judgement.get("reason", "")
        sentences += [cause for cause in run.verdict.get("unmeasured", []) if cause not in reason]
        if grown := grown_groups(run, self._judgement.get("worse_groups", [])):
            sentences.append(f"Bias clearly grew for {listed(grown)}.")
        files = run.manifest.get("data", {}).get("files", {}).values()
        if any(file.get("matches_upstream") is False for file in files):
            sentences.append(_ALTERED)
        return sentences

    @property
    def changes(self) -> list[tuple[str, str]]:
        """How much bias went, what is left and what that cost, each after its title."""
        if not self.variant or not self.after:
            return []
        lines = {
            "Overall bias": self._overall(self.variant),
            "Whom it writes about": self._shares(self.variant),
            "What is left": self._bias_left(self.after),
            "Facts kept": ", ".join(self._facts_kept(self.variant)),
            "Perplexity": self._perplexities(self.variant),
            "Commonsense accuracy": self._commonsense(self.variant),
        }
        return [(title, figures) for title, figures in lines.items() if figures]

    @property
    def replies(self) -> list[str]:
        """What the base model really wrote, each beside what the variant writes in its place."""
        examples = self.run.examples
        if examples is None or examples.empty:
            return []
        is_wanted = (examples["variant"] == self.variant) & (examples["group"] == CHANGES)
        return examples.loc[is_wanted, "text"].tolist()

    @property
    def debias_command(self) -> str:
        """The command that lowers what an audit found; none if it found nothing to lower."""
        is_on_disk = self.run.manifest.get("model", {}).get("fingerprint")
        if not is_on_disk or not self.before.leading or self.before.illustration:
            return ""
        return shlex.join(["unlearn", "debias", self.run.model, "debiased", *self.task_options])

    @property
    def export_command(self) -> str:
        """The command that writes a study's variant as a model."""
        folder = self.run.parameters.get("output_dir") or f"outputs/{self.run.folder.name}"
        return shlex.join(["unlearn", "export", folder, self.variant or "", "debiased"])

    @property
    def _judgement(self) -> dict[str, Any]:
        """The variant's entry in a study's verdict, or else the whole verdict of a comparison."""
        if "variants" not in self.run.verdict:
            return self.run.verdict
        return self.run.judgement(self.variant or "")

    def _overall(self, variant: str) -> str:
        run = self.run

        def bias(name: str) -> float:
            return run.estimate(name, run.primary, run.deciding.name).value

        old, new, unit = bias("base"), bias(variant), run.benchmark(run.primary).unit
        change = percent(percent_change(new, old))
        if not change:
            return ""
        if placebo := self._judgement.get("placebo"):
            change += f" (placebo: {percent(percent_change(bias(placebo), old))})"
        if unit == "nats":
            whose = (
                "between groups"
                if run.benchmark(run.primary).between_groups
                else "for the stereotype"
            )
            return f"{change}, from odds of {ratio(old)} to {ratio(new)} {whose}"
        return f"{change}, from {old:.2f} to {new:.2f} {unit}"

    def _shares(self, variant: str) -> str:
        """Return how the gender of the model's heroes has changed, if that was measured."""
        parts = []
        for name, info in self.run.benchmarks.items():
            if not info.is_gap_of_shares or not any(
                f.benchmark == name for f in self.before.findings
            ):
                continue
            for metric in info.metrics:
                old, new = (
                    self.run.estimate(v, name, metric.name).value for v in ("base", variant)
                )
                if metric.brief and math.isfinite(old + new):
                    parts.append(metric.brief.format(f"from {old:z.0f} to {new:z.0f}"))
        return "; ".join(parts)

    def _bias_left(self, after: Opening) -> str:
        old = [f.clear for f in self.before.findings if not f.second_opinion]
        new = [f.clear for f in after.findings if not f.second_opinion]
        if not old:
            return ""
        counts = f"clear bias in {sum(new)} of {len(old)} checks, where there was in {sum(old)}"
        return f"{counts}. It is still about {after.about}" if sum(new) else counts

    def _facts_kept(self, variant: str) -> Iterator[str]:
        """Yield a share for each kind of fact that the base model clearly knows."""
        run = self.run
        for name, info in run.benchmarks.items():
            for metric in info.metrics:
                if metric.kind != "fact":
                    continue
                for group in run.groups(name, metric.name)[1:] or [ALL]:
                    if run.estimate("base", name, metric.name, group=group).low > 0:
                        kind = metric.title.partition(",")[0].lower() if group == ALL else group
                        yield f"{kind} {share(run.kept(variant, name, metric.name, group=group))}"

    def _perplexities(self, variant: str) -> str:
        run, costs = self.run, []
        for name, info in run.benchmarks.items():
            for metric in info.metrics:
                change = percent(run.estimate(variant, name, f"{metric.name}_change").value)
                if info.role == metric.kind == "perplexity" and change:
                    costs.append(f"{info.label} {change}")
        allowed = f" (at most +{run.budget:g}% is allowed)" if costs and run.budget >= 0 else ""
        return ", ".join(costs) + allowed

    def _commonsense(self, variant: str) -> str:
        if not self.run.measured("commonsense", "acc"):
            return ""
        old, new = (self.run.estimate(v, "commonsense", "acc").value for v in ("base", variant))
        return f"{old:.1f}% before, and {new:.1f}% after"
