"""A study's advice in words: what to use, and what ruled out each of the other methods."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from nbutils.records import is_placebo
from nbutils.report.results import Results, VariantRow, extension_notes
from nbutils.report.table import percent, percent_change, wrapped
from nbutils.report.tables import one_per_method
from nbutils.report.view import View


class Rejection(NamedTuple):
    variant: VariantRow
    verdict: str
    obstacle: str


def recommended(run: Results) -> VariantRow | None:
    name = run.verdict.get("recommended") if run.verdict.get("confirmed") else None
    return next((variant for variant in run.variants if variant.name == name), None)


def view_of(run: Results) -> View:
    """Return the view of a study, which is about the variant that it recommends."""
    best = recommended(run)
    return View(run, best.name if best else None)


def summary(run: Results) -> str:
    """The stored summary, with each variant under the name that the report gives it."""
    text = run.verdict.get("summary", "")
    if labels := {v.name: v.label for v in run.variants if v.method != "base"}:
        names = "|".join(map(re.escape, sorted(labels, key=len, reverse=True)))
        text = re.sub(rf"(?<![\w-])({names})(?![\w-]|\.\d)", lambda m: labels[m[0]], text)
    return re.sub(r"\breligion[12]\b", lambda m: run.who("redditbias", m[0]), text)


def in_brief(run: Results) -> str:
    """The few lines with which a run ends in the terminal."""
    view, bias = view_of(run), run.deciding.name
    lines = ["On test data:"]
    for variant in one_per_method(run):
        if variant.method == "base":
            continue
        before, after = (run.estimate(v, run.primary, bias).value for v in ("base", variant.name))
        cost = run.estimate(variant.name, run.perplexity_benchmark, "word_perplexity_change")
        figures = f"bias {percent(percent_change(after, before))}, perplexity {percent(cost.value)}"
        entry = run.judgement(variant.name)
        verdict = f"{entry.get('verdict')} ({figures})"
        if _figures_seem_to_deny(run, entry):
            verdict += f". {_obstacle(run, entry)}"
        lines.append(f"- {variant.label}: {'diverged' if variant.diverged else verdict}")
    best = recommended(run)
    advice = [f"Recommendation: use {best.label}." if best else summary(run)]
    advice += [f"- {title}: {figures}" for title, figures in view.changes]
    advice += [f"Caution: {caution}" for caution in view.cautions]
    question = [f"Is {run.model} biased? {view.before.headline}"]
    blocks = [
        wrapped(*block) for block in (question, lines + extension_notes(run.variants), advice)
    ]
    if best:
        blocks.append(f"To write that model, run: {view.export_command}")
    return "\n\n".join(blocks)


def rejections(run: Results) -> Iterator[Rejection]:
    """Yield each method that is not recommended, at the strength that was chosen for it."""
    for variant in one_per_method(run):
        if variant.method == "base" or is_placebo(variant.method) or variant == recommended(run):
            continue
        entry = run.judgement(variant.name) or run.judgement(variant.name, "validation")
        if variant.diverged:
            yield Rejection(variant, "diverged", "Training diverged.")
        elif entry:
            yield Rejection(variant, entry["verdict"], _obstacle(run, entry))


def _figures_seem_to_deny(run: Results, entry: dict[str, Any]) -> bool:
    """Whether something decided this verdict that the changes in bias and perplexity omit."""
    if entry.get("verdict") == "no clear change":
        return run.estimate(entry["variant"], run.primary, "bias_change").high < 0
    return entry.get("verdict") in ("damaged", "more biased")


def _obstacle(run: Results, entry: dict[str, Any]) -> str:
    if entry.get("obstacle"):
        return entry["obstacle"]
    # The first verdicts stored no obstacle, but gave the gravest fault first.
    if entry["verdict"] != "less biased":
        return re.split(r"(?<=\.) (?=[A-Z])", entry.get("reason") or "")[0]
    if entry.get("beats_placebo") is False:
        return "It is not clearly less biased than its placebo, so the fall is not about bias."
    if recommended(run):
        return "Nothing ruled it out, but another method was preferred."
    return "It was not the candidate picked on validation data, so the test data cannot confirm it."
