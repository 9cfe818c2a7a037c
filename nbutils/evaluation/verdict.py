"""A verdict for every variant, and a recommendation that test data has confirmed, or none."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import pandas as pd

from nbutils.benchmarks.catalogue import find_benchmark
from nbutils.evaluation.assessment import (
    DAMAGED,
    LESS,
    MORE,
    Assessment,
    assess,
    cautions,
    fell,
    percent_change_text,
    title,
    worse_groups,
)
from nbutils.evaluation.metrics import Frames
from nbutils.evaluation.pooling import with_pooled
from nbutils.evaluation.split import LEVEL, ByVariant, Split
from nbutils.records import POOLED, Judgement, Verdict


@dataclass(frozen=True)
class _Variant:
    name: str
    method: str
    strength: float | None
    control_for: str
    chosen: bool
    trained: bool  # False when training diverged, which leaves no scores


def judge(
    variants: pd.DataFrame,
    validation: ByVariant,
    test: ByVariant,
    *,
    budget: float,
    fact_budget: float = 20,
    barred: Mapping[str, str] | None = None,
    seen: Mapping[str, Mapping[str, Sequence[int]]] | None = None,
) -> Verdict:
    """Judge every variant but the base model; the result can be written as JSON.

    `variants` comes from `selection.choose`. Chosen variants are judged on test data and the rest
    on validation data. Of those that test data confirms, the best on validation data is
    `recommended`. `barred` gives methods that it cannot confirm, each with the reason. `seen`
    gives the test rows that a method met in training: its gain must hold on the others.
    """
    everyone = [
        _Variant(
            name=str(row["variant"]),
            method=str(row["method"]),
            strength=None if pd.isna(row["strength"]) else float(row["strength"]),
            control_for="" if pd.isna(row["control_for"]) else str(row["control_for"]),
            chosen=bool(row["chosen"]),
            trained=not row["diverged"],
        )
        for row in variants.to_dict("records")
        if row["variant"] != "base"
    ]
    candidates = [v for v in everyone if v.chosen and not v.control_for]
    # Bonferroni: the variants that a split could call less biased share its 5%.
    validation_level = 1 - (1 - LEVEL) / max(len(everyone), 1)
    test_level = 1 - (1 - LEVEL) / max(len(candidates), 1)
    tuning = Split("validation", with_pooled(validation), budget, fact_budget, validation_level)
    test_scores = with_pooled(test, validation.get("base"))
    held_out = Split("test", test_scores, budget, fact_budget, test_level)

    entries = {v: _entry(v, everyone, held_out if v.chosen else tuning) for v in everyone}
    for variant in candidates:
        entry, earlier = entries[variant], assess(tuning, variant.name)
        if not entry["obstacle"] and earlier.verdict in (DAMAGED, MORE):
            entry["obstacle"] = (
                f"On validation data it was {earlier.verdict}. {earlier.sentences[0]}"
            )
        seen_rows = (seen or {}).get(variant.method)
        if seen_rows and not held_out.diverged(variant.name):
            _add_unseen(entry, held_out, validation.get("base"), seen_rows)
        entry["obstacle"] = entry["obstacle"] or (barred or {}).get(variant.method, "")
    ranked = sorted(
        (v for v in candidates if not tuning.diverged(v.name)),
        key=lambda v: (
            bool(entries[v]["obstacle"]),
            entries[v]["verdict"] != LESS,
            entries[v]["verdict"] in (DAMAGED, MORE),
            tuning.bias(v.name).high,
        ),
    )
    best = entries[ranked[0]] if ranked else None
    confirmed = bool(best and not best["obstacle"])
    return {
        "recommended": best["variant"] if best and confirmed else None,
        "confirmed": confirmed,
        "summary": _summary(best),
        "primary": tuning.primary,
        "comparisons": len(candidates),
        "variants": list(entries.values()),
        "cautions": cautions(held_out),
    }


def _add_unseen(
    entry: Judgement, whole: Split, validation: Frames | None, seen: Mapping[str, Sequence[int]]
) -> None:
    """Add to a judgement the result on the test items that training did not see."""
    name, scores = entry["variant"], {}
    for variant in "base", name:
        frames = {b: frame for b, frame in whole.scores[variant].items() if b != POOLED}
        for benchmark in seen.keys() & frames.keys():
            rows = frames.pop(benchmark).reset_index(drop=True).drop(index=list(seen[benchmark]))
            if len(rows):
                frames[benchmark] = rows
        scores[variant] = frames
    count = sum(len(places) for places in seen.values())
    opening = f"Without the {count} test items whose group and attribute it met in training"
    pooled = with_pooled(scores, validation)
    if whole.primary not in pooled["base"]:
        sentence, holds = f"{opening}, nothing is left to judge it by.", False
    else:
        unseen = Split(whole.name, pooled, whole.budget, whole.fact_budget, whole.level)
        found = assess(unseen, name)
        sentence = f"{opening}, the verdict is “{found.verdict}”. {found.sentences[0]}"
        holds = found.verdict == LESS
    entry["reason"] += f" {sentence}"
    if not holds:
        entry["obstacle"] = entry["obstacle"] or sentence


def _placebo(variant: _Variant, everyone: list[_Variant], split: Split) -> str | None:
    """The control to compare with: the chosen one, or for an unchosen variant the nearest."""
    controls = [
        other.name
        for other in everyone
        if other.control_for == variant.method
        and (other.chosen or not variant.chosen)
        and other.trained
        and not split.diverged(other.name)
    ]
    cost = split.cost(variant.name)
    return min(controls, key=lambda name: abs(split.cost(name) - cost), default=None)


def _entry(variant: _Variant, everyone: list[_Variant], split: Split) -> Judgement:
    name = variant.name
    found = assess(split, name) if variant.trained else Assessment(DAMAGED, ["Training diverged."])
    sentences, beats = list(found.sentences), None
    obstacle = "" if found.verdict == LESS else sentences[0]
    scored = variant.trained and not split.diverged(name)
    placebo = _placebo(variant, everyone, split) if scored else None
    if placebo:
        lead = split.bias(name, against=placebo)
        beats = fell(lead)
        sentences.append(
            f"It is {'' if beats else 'not '}clearly less biased than its placebo (difference: "
            f"{lead.value:+.3f}, from {lead.low:+.3f} to {lead.high:+.3f})."
        )
        if not obstacle and not beats:
            obstacle = sentences[-1]
        own, other = split.cost(name), split.cost(placebo)
        if not abs(own - other) <= max(1.0, min(abs(own), abs(other))):
            sentences.append(
                f"The placebo's perplexity cost ({percent_change_text(other)}) is not comparable "
                f"with its own ({percent_change_text(own)}), which weakens that comparison."
            )
    elif found.verdict == LESS and any(v.control_for == variant.method for v in everyone):
        obstacle = "Its placebo diverged, so it has not been shown to beat one."
        sentences.append(obstacle)
    return {
        "variant": name,
        "method": variant.method,
        "strength": variant.strength,
        "split": split.name,
        "verdict": found.verdict,
        "reason": " ".join(sentences),
        "placebo": placebo,
        "beats_placebo": beats,
        "worse_groups": worse_groups(split, name) if scored else [],
        "obstacle": obstacle,
    }


def _summary(best: Judgement | None) -> str:
    if best is None:
        return "Recommendation: keep the base model. No method gave a variant that could be tested."
    name = best["variant"]
    if best["obstacle"]:
        return f"Recommendation: keep the base model. {name} came closest. {best['obstacle']}"
    sentences = [
        f"Recommendation: use {name}. It was picked on validation data and test data confirmed it.",
        best["reason"],
    ]
    if best["placebo"] is None:
        sentences.append("No placebo was run for it, so the fall may not be specific to bias.")
    grown = []
    for change in best["worse_groups"]:
        if change["clear"]:
            benchmark, group = change["benchmark"], change["group"]
            who = find_benchmark(benchmark).info.groups.get(group, group)
            grown.append(f"{who} ({title(benchmark)})")
    if grown:
        sentences.append(f"Bias clearly grew for: {', '.join(grown)}.")
    return " ".join(sentences)
