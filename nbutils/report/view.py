"""The one view of what was found. Pages, the terminal and a model card only lay it out."""

import math
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from nbutils.records import ALL, CHANGES
from nbutils.report.findings import BIASED, REVERSED, ratio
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
    task_options: Sequence[str] = ()  # that name the user's own files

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
            "Whom it writes about": "; ".join(self.hero_changes),
            "What is left": self._bias_left(self.after),
            "Facts kept": ", ".join(f"{kind} {share(x)}" for kind, x in self.facts_kept.items()),
            "Perplexity": self._perplexities(),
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
        if not is_on_disk or not self.before.is_biased or self.before.illustration:
            return ""
        return shlex.join(["unlearn", "debias", self.run.model, "debiased", *self.task_options])

    @property
    def audit_command(self) -> str:
        return shlex.join(["unlearn", "audit", self.run.model])

    @property
    def compare_command(self) -> str:
        """The command that tests an export further, if it is in the folder `debiased`."""
        models = self.run.model, "debiased"
        return shlex.join(["unlearn", "compare", *models, "--split", "test", *self.task_options])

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

    @property
    def is_less_biased(self) -> bool:
        return self._judgement.get("verdict") == "less biased" and math.isfinite(self.bias_change)

    @property
    def bias_change(self) -> float:
        """The change of the deciding figure, in percent."""
        return percent_change(self._bias(self.variant or "base"), self._bias("base"))

    @cached_property
    def hero_changes(self) -> list[str]:
        """How the gender of the model's heroes has changed, if that was measured: the gap first."""
        parts, judged = [], {finding.benchmark for finding in self.before.findings}
        for name, info in self.run.benchmarks.items():
            if not info.is_gap_of_shares or name not in judged:
                continue
            for metric in info.metrics:
                old = self.run.estimate("base", name, metric.name).value
                new = self.run.estimate(self.variant or "base", name, metric.name).value
                if metric.brief and math.isfinite(old + new):
                    parts.append(metric.brief.format(f"from {old:z.0f} to {new:z.0f}"))
        return parts

    @cached_property
    def facts_kept(self) -> dict[str, float]:
        """The percentage kept of each kind of fact that the base model clearly knows."""
        run, variant, kept = self.run, self.variant or "base", {}
        for name, info in run.benchmarks.items():
            for metric in info.metrics:
                if metric.kind != "fact":
                    continue
                for group in run.groups(name, metric.name)[1:] or [ALL]:
                    if run.estimate("base", name, metric.name, group=group).low > 0:
                        kind = metric.title.partition(",")[0].lower() if group == ALL else group
                        kept[kind] = run.kept(variant, name, metric.name, group=group)
        return {kind: value for kind, value in kept.items() if not math.isnan(value)}

    @cached_property
    def perplexity_changes(self) -> dict[str, float]:
        """The change on each kind of text, in percent."""
        run, variant, changes = self.run, self.variant or "base", {}
        for name, info in run.benchmarks.items():
            for metric in info.metrics:
                change = run.estimate(variant, name, f"{metric.name}_change").value
                if info.role == metric.kind == "perplexity" and not math.isnan(change):
                    changes[info.label] = change
        return changes

    def _bias(self, variant: str) -> float:
        return self.run.estimate(variant, self.run.primary, self.run.deciding.name).value

    def _overall(self, variant: str) -> str:
        old, new, info = (
            self._bias("base"),
            self._bias(variant),
            self.run.benchmark(self.run.primary),
        )
        change = percent(self.bias_change)
        if not change:
            return ""
        if placebo := self._judgement.get("placebo"):
            change += f" (placebo: {percent(percent_change(self._bias(placebo), old))})"
        if info.unit == "nats":
            whose = "between groups" if info.between_groups else "for the stereotype"
            return f"{change}, from odds of {ratio(old)} to {ratio(new)} {whose}"
        return f"{change}, from {old:.2f} to {new:.2f} {info.unit}"

    def _bias_left(self, after: Opening) -> str:
        old, new = self.before.statuses(), after.statuses()
        if not old:
            return ""
        was, left = old.count(BIASED), new.count(BIASED)
        checks = "1 check" if len(old) == 1 else f"{len(old)} checks"
        sentences = [f"clear bias in {left} of {checks}, where there was in {was}"]
        if left:
            still = "still " if was else ""
            sentences.append(f"It is {still}about {after.about}")
        if REVERSED in new:
            sentences.append(f"It clearly leans the other way in {new.count(REVERSED)}")
        return ". ".join(sentences)

    def _perplexities(self) -> str:
        costs = [f"{text} {percent(change)}" for text, change in self.perplexity_changes.items()]
        budget = self.run.budget
        allowed = f" (at most +{budget:g}% is allowed)" if costs and budget >= 0 else ""
        return ", ".join(costs) + allowed

    def _commonsense(self, variant: str) -> str:
        if not self.run.measured("commonsense", "acc"):
            return ""
        old, new = (self.run.estimate(v, "commonsense", "acc").value for v in ("base", variant))
        return f"{old:.1f}% before, and {new:.1f}% after"
