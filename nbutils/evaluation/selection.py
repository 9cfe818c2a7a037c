"""Choosing each method's strength, on validation data alone."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from nbutils.benchmarks.catalogue import find_benchmark
from nbutils.errors import UnlearnError
from nbutils.evaluation.assessment import damage, grown
from nbutils.evaluation.pooling import with_pooled
from nbutils.evaluation.split import LEVEL, ByVariant, Split
from nbutils.records import ALL
from nbutils.statistics.intervals import Interval


@dataclass(frozen=True)
class _Option:
    variant: str
    strength: float
    cost: float  # percent change in word perplexity
    bias: float  # the share that is left
    damaged: bool
    adds_bias: bool  # on any benchmark
    off_aim: bool  # damaged, if the aims were the budgets


def choose(
    variants: pd.DataFrame,
    validation: ByVariant,
    *,
    budget: float,
    fixed: Mapping[str, float],
    fact_budget: float = 20,
    perplexity_aim: float | None = None,
    fact_aim: float | None = None,
) -> pd.DataFrame:
    """`variants` with the columns `chosen` and `note`.

    A method gets the strength that `fixed` gives it; else the least biased of those that the
    verdict would not call damaged or more biased; else its weakest, "over budget" if damaged. A
    placebo gets the strength that costs most nearly what its method's choice does. A variant that
    diverged is never chosen, so a method may be left with none.

    The aims are tighter budgets, for choosing alone: a choice at the very edge of a budget would
    often be over it on test data. If no strength keeps to them, the weakest sound one is taken.
    """
    split, strict = _splits(validation, budget, fact_budget, perplexity_aim, fact_aim)
    notes: dict[str, str] = {}
    choices: dict[str, _Option] = {}
    others = variants[variants["variant"] != "base"]
    others = others.assign(control_for=others["control_for"].astype("string").fillna(""))
    # Placebos come last, because they follow their methods' choices.
    for (control_for, method), rows in others.groupby(["control_for", "method"], sort=True):
        options = []
        for row in rows.to_dict("records"):
            name = row["variant"]
            if row["diverged"] or split.diverged(name):
                notes[name] = "diverged"
            else:
                options.append(_option(name, row["strength"], split, strict))
        options.sort(key=lambda option: abs(option.strength))  # ties go to the weakest
        if method in fixed:
            choice = _fixed(method, fixed[method], rows["strength"], options)
        elif control_for in choices:
            target = choices[control_for].cost
            choice = min(options, key=lambda option: abs(option.cost - target), default=None)
        else:
            choice = _least_biased(options)
        if choice:
            choices[method] = choice
            if method in fixed:
                notes[choice.variant] = "fixed"
            elif choice.damaged:
                notes[choice.variant] = "over budget"
    chosen = ["base", *(choice.variant for choice in choices.values())]
    return variants.assign(
        chosen=variants["variant"].isin(chosen),
        note=[notes.get(name, "") for name in variants["variant"]],
    )


def next_to_try(
    strengths: Mapping[str, float],
    validation: ByVariant,
    *,
    budget: float,
    fact_budget: float,
    perplexity_aim: float | None,
    fact_aim: float | None,
) -> str | None:
    """Return which of one method's variants to score next, or None once the best is known.

    It starts in the middle. Costs grow with the strength, so it goes down until
    the aims are kept, and then follows the falling bias.
    """
    names = sorted(strengths, key=strengths.__getitem__)
    tried = [name for name in names if name in validation]
    if not tried:
        return names[len(names) // 2]
    split, strict = _splits(validation, budget, fact_budget, perplexity_aim, fact_aim)
    options = [_option(n, strengths[n], split, strict) for n in tried if not split.diverged(n)]
    aimed = {o.variant: o.bias for o in options if not (o.off_aim or o.adds_bias)}
    if not aimed:
        weaker = names[: names.index(tried[0])]
        return weaker[len(weaker) // 2] if weaker else None
    best = names.index(min(aimed, key=aimed.__getitem__))
    stronger, weaker = names[best + 1 : best + 2], names[:best][-1:]
    if stronger and stronger[0] not in tried:
        return stronger[0]
    # The best may lie lower if a stronger one was more biased, or if there is none to compare.
    may_overshoot = stronger[0] in aimed if stronger else len(tried) == 1
    return weaker[0] if may_overshoot and weaker and weaker[0] not in tried else None


def _splits(
    validation: ByVariant,
    budget: float,
    fact_budget: float,
    perplexity_aim: float | None,
    fact_aim: float | None,
) -> tuple[Split, Split]:
    """Return the validation data under the budgets, and under the aims."""
    split = Split("validation", with_pooled(validation), budget, fact_budget)
    strict = replace(
        split,
        budget=budget if perplexity_aim is None else min(budget, perplexity_aim),
        fact_budget=fact_budget if fact_aim is None else min(fact_budget, fact_aim),
    )
    return split, strict


def _option(variant: str, strength: float, split: Split, strict: Split) -> _Option:
    return _Option(
        variant=variant,
        strength=strength,
        cost=split.cost(variant),
        bias=_bias_left(split, variant),
        damaged=bool(damage(split, variant)),
        adds_bias=bool(grown(split, variant)),
        off_aim=bool(damage(strict, variant)),
    )


def _bias_left(split: Split, variant: str) -> float:
    """Return the mean share that is left: of the deciding bias, and of any that helps to choose."""

    def bias(name: str, benchmark: str) -> Interval:
        return split.figures(name, benchmark)[ALL, "bias"].interval(LEVEL)

    helping = [name for name in split.opinions(variant) if find_benchmark(name).helps_to_choose]
    # A share of a bias that is not clear would be mostly noise.
    names = {split.primary, *(name for name in helping if bias("base", name).low > 0)}
    shares = [bias(variant, name).value / (bias("base", name).value or 1) for name in sorted(names)]
    return float(np.mean(shares))


def _least_biased(options: list[_Option]) -> _Option | None:
    sound = [option for option in options if not (option.damaged or option.adds_bias)]
    undamaged = [option for option in options if not option.damaged]
    aimed = [option for option in sound if not option.off_aim]
    if aimed:
        return min(aimed, key=lambda option: option.bias)
    fallbacks = sound or undamaged or options
    return fallbacks[0] if fallbacks else None  # the weakest


def _fixed(
    method: str, strength: float, swept: pd.Series, options: list[_Option]
) -> _Option | None:
    if not np.isclose(swept, strength).any():
        raise UnlearnError(
            f"The strength of {method} is fixed at {strength:g}, which is not in its sweep "
            f"({', '.join(f'{value:g}' for value in swept)}). Add it, or fix one of those."
        )
    return next((option for option in options if np.isclose(option.strength, strength)), None)
