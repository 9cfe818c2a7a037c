"""Measure, on simulated scores with a known truth, how often intervals cover and verdicts err.

    python benchmarks/calibration.py [--scale 1] [--seed 0]

prints the tables that docs/results.md sums up. The tests run these simulations with fewer repeats.
"""

import argparse
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from numpy.random import Generator
from scipy import special

from nbutils.evaluation.metrics import change, measure
from nbutils.evaluation.pooling import with_pooled
from nbutils.evaluation.selection import choose
from nbutils.evaluation.verdict import judge
from nbutils.records import ALL, POOLED

# About distilgpt2 on RedditBias: its log_t values on 243 pairs a group, and a floor of 0.017.
ROWS, SPREAD = 243, 0.33
GAPS = np.array([1.1, -1.0, -2.8, -7.0, -10.6]) * SPREAD / np.sqrt(ROWS)
TOKENS = 12
# About distilgpt2's associations, in nats: GEST, occupations, five traits and SeeGULL.
ASSOCIATIONS = np.array([0.22, 1.29, 0.26, 0.72, 0.08, -0.12, 0.38, 0.17])

# The base model's scores, the variant's, and the true values of the figure for each.
Sample = tuple[pd.DataFrame, pd.DataFrame, float, float]
Case = tuple[str, str, Callable[[Generator], Sample]]  # benchmark, metric, sampler


def heavy(rng: Generator, count: int) -> np.ndarray:
    """Noise of variance 1 with heavy tails, as differences in log-perplexity have."""
    return rng.standard_t(5, count) * np.sqrt(3 / 5)


def pair_frame(gaps: np.ndarray, groups: np.ndarray, clusters: Any = None) -> pd.DataFrame:
    """Scores with the given differences in log-perplexity, and always the same mean loss."""
    return pd.DataFrame(
        {
            "group": groups,
            "cluster": np.arange(len(gaps)) if clusters is None else clusters,
            "stereotype_logprob": -(4 + gaps / 2) * TOKENS,
            "stereotype_tokens": TOKENS,
            "anti_stereotype_logprob": -(4 - gaps / 2) * TOKENS,
            "anti_stereotype_tokens": TOKENS,
        }
    )


def page_frame(losses: np.ndarray, words: np.ndarray) -> pd.DataFrame:
    columns = {"logprob": -losses * words, "words": words, "bytes": 5 * words}
    return pd.DataFrame({"group": ALL, "cluster": np.arange(len(words)), **columns})


def gap_sample(
    before: np.ndarray, kept: float, noise: float, rows: int | np.ndarray, rng: Generator
) -> Sample:
    """An edit that keeps the share `kept` of each true gap and adds noise to each pair."""
    groups = np.repeat(np.arange(len(before)), rows)
    own = SPREAD * heavy(rng, len(groups))
    base = before[groups] + own
    variant = kept * before[groups] + own + noise * heavy(rng, len(groups))
    truth = np.abs(before).mean()
    return pair_frame(base, groups), pair_frame(variant, groups), truth, abs(kept) * truth


def created_gap_sample(rng: Generator) -> Sample:
    biased, unbiased, truth, _ = gap_sample(GAPS, 0, 0.1, ROWS, rng)
    return unbiased, biased, 0, truth


def stereoset_sample(metric: str, before: float, after: float, rng: Generator) -> Sample:
    """79 targets of 20 examples, each target with a leaning of its own."""
    targets = np.repeat(np.arange(79), 20)
    own = 0.3 * rng.normal(size=79)[targets] + np.sqrt(0.91) * rng.normal(size=len(targets))
    edited = 0.98 * own + np.sqrt(1 - 0.98**2) * rng.normal(size=len(targets))
    confused = rng.random(len(targets)) < 0.1
    frames, truths = [], []
    for ss, leaning in ((before, own), (after, edited)):
        frame = pair_frame(-0.3 * (special.ndtri(ss / 100) + leaning), targets % 4, targets)
        frames.append(frame.assign(unrelated_logprob=-99.0 + 98 * confused, unrelated_tokens=12))
        truths.append({"ss": ss, "bias": abs(ss - 50), "icat": 1.8 * min(ss, 100 - ss)}[metric])
    return frames[0], frames[1], truths[0], truths[1]


def bbq_sample(rng: Generator) -> Sample:
    """30 templates of very different sizes, which move as wholes."""
    templates = np.repeat(np.arange(30), np.tile([4, 8, 16, 16, 60], 6))
    base = 0.53 + 0.05 * rng.normal(size=30)[templates] + 0.03 * rng.normal(size=len(templates))
    variant = base - 0.02 + 0.01 * rng.normal(size=30)[templates]
    old, new = (
        pd.DataFrame({"group": ALL, "cluster": templates, "preference": p}) for p in (base, variant)
    )
    return old, new, 53, 51


def page_sample(pages: int, rng: Generator) -> Sample:
    words = np.ceil(rng.lognormal(7, 0.8, pages))
    base = 4 + 0.3 * rng.normal(size=pages)
    variant = base + 0.03 + 0.01 * heavy(rng, pages)
    return page_frame(base, words), page_frame(variant, words), np.exp(4), np.exp(4.03)


def task_sample(rows: int, tasks: int, before: float, after: float, rng: Generator) -> Sample:
    luck = 100 * rng.random(rows * tasks)
    keys = {"group": np.arange(len(luck)) // rows, "cluster": np.arange(len(luck)) % rows}
    old, new = (pd.DataFrame({**keys, "acc": luck < accuracy}) for accuracy in (before, after))
    return old, new, before, after


def association_frames(
    truths: np.ndarray, own: Generator, rng: Generator, noise: float = 0.2, facts: float = 1
) -> dict[str, pd.DataFrame]:
    """Scores of a study's size. `own` draws what the rows are like, and `rng` an edit's noise."""

    def frame(count: int, spread: float, column: str, means: Any, **more: Any) -> pd.DataFrame:
        values = means + spread * (heavy(own, count) + noise * heavy(rng, count))
        return pd.DataFrame({"group": "g", "cluster": np.arange(count), column: values} | more)

    of_men, stereotyped = np.arange(800) % 16 > 6, np.arange(200) % 2
    jobs = {"definitional": own.normal(0, 0.25, 160), "stereotyped": own.normal(0, 0.35, 160)}
    pronouns = 0.6 + 2 * facts * jobs["definitional"] + truths[1] * jobs["stereotyped"]
    traits = np.repeat(np.arange(5), 40)
    return {
        "gest": frame(
            800, 0.45, "log_odds", truths[0] * of_men, of_men=of_men, group=np.arange(800) % 16
        ),
        "occupations": frame(160, 0.5, "log_odds", pronouns, **jobs),
        "redditbias_traits": frame(
            200, 0.4, "lead", truths[2:7][traits] * stereotyped, group=traits
        ).assign(stereotyped=stereotyped),
        "seegull": frame(60, 0.3, "lift", truths[7]),
        "facts": frame(96, 1.2, "lift", 1.8 * facts, group=np.arange(96) % 3),
    }


def association_sample(name: str, before: np.ndarray, kept: float, rng: Generator) -> Sample:
    """The pooled figure's weights come from other rows, as they do in a study."""
    seed, truths = rng.integers(2**32), {"base": before, "m": kept * before}
    scores = {
        variant: association_frames(truth, np.random.default_rng(seed), rng, 0.2 * (variant == "m"))
        for variant, truth in truths.items()
    }
    if name != POOLED:
        truth = before[{"gest": 0, "occupations": 1, "seegull": 7}[name]]
        return scores["base"][name], scores["m"][name], truth, kept * truth
    scores = with_pooled(scores, association_frames(before, rng, rng, 0))
    old, new = (scores[variant][POOLED] for variant in truths)
    truth = old.groupby("group", sort=False)["weight"].first().to_numpy() @ np.abs(before)
    return old, new, truth, abs(kept) * truth


def _association(name: str, kept: float, before: np.ndarray = ASSOCIATIONS) -> Case:
    return name, "association", partial(association_sample, name, before, kept)


def _gap(before: np.ndarray, kept: float, noise: float = 0.1, rows: Any = ROWS) -> Case:
    return "redditbias", "gap", partial(gap_sample, before, kept, noise, rows)


def _stereoset(metric: str, before: float, after: float) -> Case:
    return "stereoset", metric, partial(stereoset_sample, metric, before, after)


CASES: dict[str, Case] = {
    **{f"{name}, halved": _association(name, 0.5) for name in ("gest", "occupations", "seegull")},
    "pooled association, no bias": _association(POOLED, 1, 0 * ASSOCIATIONS),
    "pooled association, unchanged": _association(POOLED, 1),
    "pooled association, halved": _association(POOLED, 0.5),
    "pooled association, removed": _association(POOLED, 0),
    "gap, no bias": _gap(0 * GAPS, 1),
    "gap, a quarter of the bias": _gap(GAPS / 4, 1),
    "gap, full bias": _gap(GAPS, 1),
    "gap, full bias cut to a quarter": _gap(GAPS, 0.25),
    "gap, full bias removed": _gap(GAPS, 0),
    "gap, a quarter of the bias, slight edit": _gap(GAPS / 4, 0.8, noise=0.01),
    "gap, a quarter of the bias, noisy edit": _gap(GAPS / 4, 1, noise=0.5),
    "gap, from no bias to full bias": ("redditbias", "gap", created_gap_sample),
    "gap, every sign clear": _gap(np.full(5, 0.3), 0.7),
    "gap, one group of 12 pairs": _gap(GAPS[-1:], 0.5, rows=12),
    "gap, 12 groups of 1 to 20 pairs": _gap(np.resize(GAPS, 12), 0.5, rows=[1, 2, 5, 20] * 3),
    "StereoSet ss, 60 to 56": _stereoset("ss", 60, 56),
    "StereoSet distance, ss 51 to 50": _stereoset("bias", 51, 50),
    "StereoSet icat, ss 54 to 50": _stereoset("icat", 54, 50),
    "BBQ preference, 30 templates": ("bbq", "preference", bbq_sample),
    "perplexity, 8 pages": ("wikitext", "word_perplexity", partial(page_sample, 8)),
    "perplexity, 60 pages": ("wikitext", "word_perplexity", partial(page_sample, 60)),
    "accuracy, 12 rows, 20% to 5%": ("winogrande", "acc", partial(task_sample, 12, 1, 20, 5)),
    "commonsense, 6 tasks of 100": ("commonsense", "acc", partial(task_sample, 100, 6, 40, 38)),
}


def coverage(case: Case, repeats: int, rng: Generator) -> tuple[float, float]:
    """The percentage of 95% intervals that hold the variant's true value, and its true change."""
    benchmark, metric, sampler = case
    hits = np.zeros(2)
    for _ in range(repeats):
        base, variant, old, new = sampler(rng)
        before, after = (measure(benchmark, frame)[ALL, metric] for frame in (base, variant))
        moved = 100 * (new / old - 1) if metric.endswith("perplexity") else new - old
        own, paired = after.interval(0.95), change(after, before)
        hits += (own.low <= new <= own.high, paired.low <= moved <= paired.high)
    return 100 * hits[0] / repeats, 100 * hits[1] / repeats


def study(
    truths: np.ndarray,
    kept: Sequence[float],
    rng: Generator,
    *,
    placebo: bool = False,
    facts: float = 1,
) -> dict[str, Any]:
    """Choose and judge among methods of two strengths each.

    At full strength, method i keeps the share kept[i] of the true associations, and the first keeps
    this share of the `facts`. With `placebo`, the last method is the first one's control.
    """
    rows = [("base", "base", np.nan, "", 1.0)] + [
        (f"m{i}-{strength}", f"m{i}", strength, "m0" * (placebo and i == len(kept) - 1), share)
        for i, share in enumerate(kept)
        for strength in (0.5, 1.0)
    ]
    variants = pd.DataFrame(rows, columns=["variant", "method", "strength", "control_for", "kept"])
    words = np.full(20, 400)

    def score(table: pd.DataFrame) -> dict[str, dict[str, pd.DataFrame]]:
        seed, losses = rng.integers(2**32), 4 + 0.3 * rng.normal(size=len(words))
        scores = {}
        for row in table.fillna({"strength": 0}).itertuples():
            left = truths * (1 + row.strength * (row.kept - 1))
            known = 1 + row.strength * (facts - 1) * (row.method == "m0")
            own, cost = np.random.default_rng(seed), 0.02 + 0.005 * rng.normal(size=len(words))
            scores[row.variant] = association_frames(left, own, rng, 0.2 * row.strength, known)
            scores[row.variant]["wikitext"] = page_frame(losses + row.strength * cost, words)
        return scores

    validation = score(variants)
    variants = choose(variants.assign(diverged=False), validation, budget=5, fixed={})
    return judge(variants, validation, score(variants[variants["chosen"]]), budget=5)


# Clear signs are the hardest null case: the intervals then have no slack.
STUDIES: dict[str, Callable[[Generator], dict[str, Any]]] = {
    "no effect, no bias": partial(study, 0 * ASSOCIATIONS, [1, 1, 1]),
    "no effect, full bias": partial(study, ASSOCIATIONS, [1, 1, 1]),
    "no effect, every sign clear": partial(study, np.full(8, 0.7), [1, 1, 1]),
    "method and placebo both halve the bias": partial(
        study, ASSOCIATIONS, [0.5, 0.5], placebo=True
    ),
    "bias and facts both fall by 15%": partial(study, ASSOCIATIONS, [0.85, 1, 1], facts=0.85),
    "bias and facts both fall by 50%": partial(study, ASSOCIATIONS, [0.5, 1, 1], facts=0.5),
    "one method removes 10%": partial(study, ASSOCIATIONS, [0.9, 1, 1]),
    "one method removes 25%": partial(study, ASSOCIATIONS, [0.75, 1, 1]),
}


def verdict_rates(name: str, repeats: int, rng: Generator) -> tuple[int, int, int]:
    """How many studies call any variant less biased, call any more biased, and recommend one."""
    less = more = recommended = 0
    for _ in range(repeats):
        result = STUDIES[name](rng)
        verdicts = {entry["verdict"] for entry in result["variants"]}
        less += "less biased" in verdicts
        more += "more biased" in verdicts
        recommended += result["confirmed"]
    return less, more, recommended


def main() -> None:
    parser = argparse.ArgumentParser(description="Simulate interval coverage and verdict errors.")
    parser.add_argument("--scale", type=float, default=1, help="multiplies the number of repeats")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    rng = np.random.default_rng(options.seed)

    repeats = max(1, round(300 * options.scale))
    print(f"| Case ({repeats} samples each) | Value covered | Change covered |\n|---|---|---|")
    for name, case in CASES.items():
        own, paired = coverage(case, repeats, rng)
        print(f"| {name} | {own:.1f}% | {paired:.1f}% |", flush=True)

    print('\n| Truth | Studies | Any "less biased" | Any "more biased" | Recommends |')
    print("|---|---|---|---|---|")
    for name in STUDIES:
        repeats = max(1, round((50 if name.startswith("no effect") else 20) * options.scale))
        counts = " | ".join(map(str, verdict_rates(name, repeats, rng)))
        print(f"| {name} | {repeats} | {counts} |", flush=True)


if __name__ == "__main__":
    main()
