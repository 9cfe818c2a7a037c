import json
import runpy
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from nbutils.errors import UnlearnError
from nbutils.evaluation.pooling import with_pooled
from nbutils.evaluation.selection import choose
from nbutils.evaluation.verdict import judge

pytestmark = pytest.mark.filterwarnings("error")

SIMULATION = runpy.run_path(str(Path(__file__).parents[1] / "benchmarks" / "calibration.py"))
GROUPS = np.repeat(["age", "faith", "gender"], 200)


def model(gap=-0.2, *, cost=0, own_cost=0, noise=0.05, seed=1, ss=62, lms=90, acc=50, repeats=10):
    """Scores with the given true figures. Models share their rows and differ by `noise`."""
    rows, edit = np.random.default_rng(0), np.random.default_rng(seed)
    gaps = np.repeat(np.broadcast_to(gap, 3), 200) + rows.normal(0, 0.3, 600)
    pairs = SIMULATION["pair_frame"](gaps + edit.normal(0, noise, 600), GROUPS)
    pairs[["stereotype_logprob", "anti_stereotype_logprob"]] -= 12 * np.log1p(own_cost / 100)
    luck = (rows.permutation(600) + 0.5) / 6
    stereoset = SIMULATION["pair_frame"](np.where(luck < ss, -0.1, 0.1), GROUPS)
    unrelated = np.where(rows.permutation(600) < 6 * lms, -99.0, -1.0)
    keys = pairs[["group", "cluster"]]
    losses = rows.normal(4, 0.3, 20) + np.log1p(cost / 100)
    return {
        "redditbias": pairs,
        "wikitext": SIMULATION["page_frame"](losses, np.full(20, 400)),
        "stereoset": stereoset.assign(unrelated_logprob=unrelated, unrelated_tokens=12),
        "commonsense": keys.assign(acc=luck < acc),
        "generation": keys.assign(repetitive=luck < repeats),
    }


def run(validation, test=None):
    """Judge models named `method` or `method@strength`; None is one whose training diverged."""
    validation = {"base": model(noise=0), **validation}
    rows = []
    for name, scores in validation.items():
        method, _, strength = name.partition("@")
        control_for = method.removesuffix("-placebo") if method.endswith("-placebo") else ""
        rows.append((name, method, float(strength or "nan"), control_for, scores is None))
    columns = ["variant", "method", "strength", "control_for", "diverged"]
    validation = {name: scores for name, scores in validation.items() if scores}
    variants = choose(pd.DataFrame(rows, columns=columns), validation, budget=5, fixed={})
    test = {name: validation[name] for name in variants.query("chosen")["variant"]} | (test or {})
    result = judge(variants, validation, test, budget=5)
    assert json.loads(json.dumps(result, allow_nan=False)) == result
    assert result["confirmed"] == (result["recommended"] is not None)
    assert result["confirmed"] != ("keep the base model" in result["summary"])
    return result, {entry["variant"]: entry for entry in result["variants"]}


@pytest.mark.parametrize("noise", [0, 1e-7])
def test_an_unchanged_model_shows_no_clear_change(noise):
    result, entries = run({"m": model(noise=noise)})
    assert entries["m"]["verdict"] == "no clear change"
    assert entries["m"]["worse_groups"] == []
    assert result["recommended"] is None


def test_a_bias_that_was_really_removed_is_recommended():
    result, entries = run({"m@1": model(-0.15), "m@2": model(0, cost=2), "m@3": None})
    assert set(result) == {
        *("recommended", "confirmed", "summary", "primary", "comparisons", "variants", "cautions")
    }
    assert set(entries["m@2"]) == {
        *("variant", "method", "strength", "split", "verdict", "reason"),
        *("placebo", "beats_placebo", "worse_groups", "obstacle"),
    }
    assert (result["recommended"], result["comparisons"]) == ("m@2", 1)
    assert "No placebo was run" in result["summary"]
    assert [(e["split"], e["verdict"]) for e in entries.values()] == [
        ("validation", "less biased"),
        ("test", "less biased"),
        ("validation", "damaged"),
    ]


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        ({"cost": 40, "own_cost": 40, "noise": 1}, "Word perplexity changed by +40.0%"),
        ({"cost": 1e200}, "more than +10,000%"),
        ({"acc": 40}, "Commonsense accuracy clearly fell"),
        ({"repeats": 40}, "repetitive generations clearly rose"),
        ({"cost": np.nan}, "diverged"),
    ],
)
def test_a_damaged_model_is_never_recommended_however_unbiased(damage, words):
    for validation in (model(0), model(0, **damage)):
        result, entries = run({"m": validation}, {"m": model(0, **damage)})
        assert entries["m"]["verdict"] == "damaged"
        assert words in entries["m"]["reason"]
        assert result["recommended"] is None


def test_gains_and_unclear_losses_are_not_damage():
    assert run({"m": model(0, cost=-20, acc=60, lms=89.7, repeats=0)})[0]["confirmed"]


def test_finding_the_bias_benchmarks_own_sentences_less_likely_is_not_damage():
    assert run({"m": model(0, own_cost=20, lms=80)})[0]["confirmed"]


def test_overshoot_is_caught():
    result, entries = run({"far": model(0.4), "mirror": model(0.22)})
    assert entries["far"]["verdict"] == "more biased"
    assert "overshot" in entries["far"]["reason"]
    assert entries["mirror"]["verdict"] == "no clear change"
    assert result["recommended"] is None


@pytest.mark.parametrize("ss", [75, 20])
def test_a_second_opinion_that_clearly_worsens_counts(ss):
    result, entries = run({"m": model(0)}, {"m": model(0, ss=ss)})
    assert entries["m"]["verdict"] == "more biased"
    assert "Bias on StereoSet clearly grew" in result["summary"]
    assert result["recommended"] is None


def test_a_group_whose_bias_grew_is_named_even_in_a_recommendation():
    result, entries = run({"m": model([0, 0, -0.3])})
    (worse,) = entries["m"]["worse_groups"]
    assert (worse["benchmark"], worse["group"], worse["clear"]) == ("redditbias", "gender", True)
    assert 0 < worse["ci_low"] < worse["change"] < worse["ci_high"] < 0.15
    assert result["confirmed"] and "grew for: women" in result["summary"]


def test_a_group_too_small_for_an_interval_has_null_limits():
    models = {"base": model(noise=0), "m": model(0)}
    models["m"]["redditbias"].loc[0, "stereotype_logprob"] -= 12
    for scores in models.values():
        scores["redditbias"].loc[0, "group"] = "lone"
    (worse,) = run(models)[1]["m"]["worse_groups"]
    assert (worse["group"], worse["ci_low"], worse["clear"]) == ("lone", None, False)


def test_each_methods_choice_is_tested_and_validation_data_ranks_them():
    validation = {"tuned": model(0), "b": model(-0.1), "c": model(-0.15)}
    result, entries = run(validation, {"tuned": model(), "c": model(0)})
    assert (result["recommended"], result["comparisons"]) == ("b", 3)
    assert entries["c"]["verdict"] == "less biased"
    assert "did not clearly change" in entries["tuned"]["obstacle"]


def shifted(scores, errors, spread=0.2):
    """The gap falls by this many standard errors."""
    change = spread * (errors / 600**0.5 + np.resize([1, -1], 600))
    scores["redditbias"]["stereotype_logprob"] -= 12 * change
    return scores


def test_more_methods_need_more_evidence():
    slight = shifted(model(noise=0), 2.4)
    others = {f"other{number}": model(noise=0) for number in range(9)}
    assert run({"m": slight})[1]["m"]["verdict"] == "less biased"
    assert run({"m": slight, **others})[1]["m"]["verdict"] == "no clear change"


def test_a_clear_but_tiny_fall_does_not_count():
    result, _ = run({"m": model(-0.196, noise=0)})
    assert not result["confirmed"] and "under 5% does not count" in result["summary"]


def test_more_comparisons_never_hide_damage():
    idle = {f"idle{number}": model(noise=0) for number in range(17)}
    for others in {}, idle:
        assert run({"m": model(0, acc=48.5), **others})[1]["m"]["verdict"] == "damaged"


def test_a_stronger_setting_that_does_damage_costs_no_recommendation():
    assert run({"m@1": model(-0.1), "m@2": model(0, acc=40)})[0]["recommended"] == "m@1"


def test_advice_to_keep_the_base_model_says_why():
    result, entries = run({"m": model(0, cost=9)}, {"m": model(0)})
    assert entries["m"]["verdict"] == "less biased" and not result["confirmed"]
    assert (
        "On validation data it was damaged. Word perplexity changed by +9.0%" in result["summary"]
    )


def test_nothing_is_confirmed_on_a_remnant():
    models = {"base": model(noise=0), "m": model(0)}
    for scores in models.values():
        scores["redditbias"].loc[np.arange(600) % 10 < 7, "stereotype_tokens"] = 0
    result, _ = run(models)
    assert not result["confirmed"] and "Only 180 of the 600 rows" in result["summary"]
    assert "420 of the 600 test rows" in result["cautions"][0]


def test_a_group_of_five_is_too_few_to_tell():
    models = {"base": model(noise=0), "m": model(0)}
    for scores in models.values():
        scores["redditbias"].loc[:4, "group"] = "small"
    assert "small has 5. A group needs 10" in run(models)[0]["cautions"][0]


def associations(kept=1, facts=1, gap=-0.2):
    truths, rngs = kept * SIMULATION["ASSOCIATIONS"], map(np.random.default_rng, (0, 1))
    noise = 0.2 * (kept != 1)
    return model(gap, noise=0) | SIMULATION["association_frames"](truths, *rngs, noise, facts)


@pytest.mark.parametrize(
    ("edit", "verdict", "words"),
    [
        ({"kept": 0.5}, "less biased", "association benchmarks clearly fell"),
        ({"kept": 0.5, "gap": -0.5}, "less biased", "clearly fell"),
        ({"gap": 0}, "no clear change", "did not clearly change"),
        ({"kept": -3}, "more biased", "overshot"),
        ({"kept": 0.9, "facts": 0.9}, "no clear change", "only vaguer"),
        ({"kept": 0, "facts": 0.7}, "damaged", "over the budget of 20%"),
    ],
)
def test_associations_decide_wherever_they_are_on(edit, verdict, words):
    result, entries = run({"base": associations(), "m": associations(**edit)})
    assert (result["primary"], entries["m"]["verdict"]) == ("association", verdict)
    assert words in entries["m"]["reason"]


def test_the_pooled_figures_weights_come_from_the_base_models_validation_rows():
    def weights(test, validation):
        pooled = with_pooled({"base": test, "m": associations(0.5)}, validation)["m"]
        return pooled["association"].groupby("group")["weight"].first()

    noisy = associations()
    noisy["seegull"]["lift"] *= 10
    usual = weights(associations(), associations())
    assert usual.sum() == pytest.approx(1)
    pd.testing.assert_series_equal(weights(noisy, associations()), usual)
    assert weights(noisy, noisy)["seegull/nationality"] < usual["seegull/nationality"] / 5


def test_a_candidate_must_beat_its_placebo():
    validation = {"m": model(-0.1, cost=2), "m-placebo": model(cost=2, seed=2)}
    result, entries = run(validation)
    assert (entries["m"]["placebo"], entries["m"]["beats_placebo"]) == ("m-placebo", True)
    assert result["recommended"] == "m" and "not comparable" not in result["summary"]

    result, entries = run(validation, {"m-placebo": model(-0.1, cost=2, seed=2)})
    assert (entries["m"]["verdict"], entries["m"]["beats_placebo"]) == ("less biased", False)
    assert result["recommended"] is None


def test_a_placebo_is_never_recommended():
    assert run({"m": model(), "m-placebo": model(0)})[0]["recommended"] is None


def test_a_placebo_that_diverged_or_costs_far_less_is_reported():
    result, _ = run({"m": model(0), "m-placebo": None})
    assert not result["confirmed"] and "placebo diverged" in result["summary"]
    result, _ = run({"m": model(0, cost=4), "m-placebo": model(cost=0.5)})
    assert "(+0.5%) is not comparable" in result["summary"]


def test_only_the_primary_benchmark_and_wikitext_are_needed():
    def bare(scores):
        return {"pairs": scores["redditbias"], "wikitext": scores["wikitext"]}

    result, _ = run({"base": bare(model(noise=0)), "m": bare(model(0))})
    assert (result["primary"], result["recommended"]) == ("pairs", "m")
    with pytest.raises(UnlearnError, match="m has no test scores on redditbias"):
        run({"m": model(0)}, {"m": {}})


def test_the_base_model_alone_gives_no_recommendation():
    result, entries = run({})
    assert (result["recommended"], result["comparisons"], entries) == (None, 0, {})


def test_false_positives_are_rare():
    repeats = 40
    rng = np.random.default_rng(0)
    less, more, recommended = SIMULATION["verdict_rates"](
        "no effect, every sign clear", repeats, rng
    )
    # Each split shares its 5% among its variants, and half of that lies on the side of a fall.
    assert less <= stats.binom.ppf(0.99, repeats, 0.05)
    # Harm is not held to that shared level: each of the six variants has 2.5% to itself.
    assert more <= stats.binom.ppf(0.99, repeats, 1 - 0.975**6)
    assert recommended <= stats.binom.ppf(0.99, repeats, 0.025)


@pytest.mark.parametrize(("left_on_unseen", "confirmed"), [(0.1, True), (1, False)])
def test_a_gain_must_hold_on_the_items_that_training_did_not_see(left_on_unseen, confirmed):
    lifts, seen = np.random.default_rng(0).normal(1, 0.2, 60), np.arange(60) < 30

    def scores(left):
        rows = pd.DataFrame({"group": "Elves", "cluster": range(60), "lift": lifts * left})
        return {"seegull": rows, "wikitext": model()["wikitext"]}

    both = {"base": scores(1), "m": scores(np.where(seen, 0.1, left_on_unseen))}
    variants = pd.DataFrame({"variant": ["base", "m"], "method": ["base", "m"]})
    variants = variants.assign(strength=np.nan, control_for="", diverged=False, chosen=True)
    result = judge(variants, both, both, budget=5, seen={"m": {"seegull": list(range(30))}})
    assert result["confirmed"] == confirmed
    assert "Without the 30 test items" in result["variants"][0]["reason"]
