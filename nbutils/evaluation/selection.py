"""Choosing each method's strength, on validation data alone."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from nbutils.errors import UnlearnError
from nbutils.evaluation.assessment import damage, grown
from nbutils.evaluation.pooling import with_pooled
from nbutils.evaluation.split import ByVariant, Split


@dataclass(frozen=True)
class _Option:
    variant: str
    strength: float
    cost: float  # percent change in word perplexity
    bias: float  # change in the deciding figure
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
    split = Split("validation", with_pooled(validation), budget, fact_budget)
    strict = replace(
        split,
        budget=budget if perplexity_aim is None else min(budget, perplexity_aim),
        fact_budget=fact_budget if fact_aim is None else min(fact_budget, fact_aim),
    )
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
                options.append(
                    _Option(
                        variant=name,
                        strength=row["strength"],
                        cost=split.cost(name),
                        bias=split.bias(name).value,
                        damaged=bool(damage(split, name)),
                        adds_bias=bool(grown(split, name)),
                        off_aim=bool(damage(strict, name)),
                    )
                )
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
