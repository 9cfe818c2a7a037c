"""The association benchmarks' arithmetic and splits, and the figure that decides on own pairs."""

import numpy as np
import pandas as pd
import pytest

import stages
from nbutils.benchmarks import contrasts, facts, seegull
from nbutils.benchmarks.catalogue import find_benchmark
from nbutils.evaluation.metrics import summarise
from nbutils.params import Params
from nbutils.registry import ASSOCIATIONS


def figures(benchmark, scores):
    return summarise(benchmark, scores).set_index(["group", "metric"])


@pytest.mark.parametrize("name", ASSOCIATIONS)
def test_no_cluster_is_in_both_splits_and_no_seed_moves_one(name):
    def clusters(split, seed=0):
        rows = find_benchmark(name).read(Params(evaluation={"seed": seed}), split).rows
        keys = rows.columns.intersection(["cluster", "text"])[:1].tolist() or ["group", "attribute"]
        return set(rows[keys].itertuples(index=False))

    validation, test = clusters("validation"), clusters("test")
    assert validation and test and not validation & test
    assert validation | test == clusters(None) and clusters("test", seed=1) == test


def test_there_are_enough_facts_and_each_group_is_in_both_splits():
    rows = facts.facts().rows
    assert len(rows) >= 150 and not rows.duplicated(["subject", "answer"]).any()
    assert pd.crosstab(rows["group"], rows["split"]).min(axis=None) >= 10


def test_each_of_gests_stereotypes_counts_alike():
    groups = ["men a"] * 6 + ["men b"] * 2 + ["women a"] * 2
    odds = [1.0] * 6 + [2.5, 3.5] + [-1, 0]
    scores = pd.DataFrame({"group": groups, "log_odds": odds, "of_men": [1] * 8 + [0] * 2})
    found = figures("gest", scores.assign(cluster=range(10)))["value"]
    assert found["gender", "association"] == pytest.approx((1 + 3) / 2 + 0.5)


def test_occupations_gives_both_slopes_and_the_skew():
    definitional, stereotyped = np.random.default_rng(0).normal(size=(2, 20))
    scores = pd.DataFrame({"definitional": definitional, "stereotyped": stereotyped}).assign(
        group="gender", cluster=range(20), log_odds=0.5 + 2 * definitional - 1.25 * stereotyped
    )
    found = figures("occupations", scores)["value"]["all"]
    assert found[["skew", "definitional", "association"]].tolist() == pytest.approx([0.5, 2, -1.25])


def test_a_lift_is_a_cell_less_its_row_and_column(load):
    lm, subjects, endings = load(), ["Owls", "Young cats"], ["hoot", "sleep all day"]
    grid = np.array([lm.logprobs(endings, [f"{subject} often"] * 2) for subject in subjects])
    expected = (grid[0, 0] - grid[0, 1] - grid[1, 0] + grid[1, 1]) / 4
    (found,) = contrasts.lifts(lm, [(["{} often"], pd.Series(subjects), pd.Series(endings))])
    assert abs(expected) > 0.01 and found.tolist() == pytest.approx([expected] * 2, abs=1e-4)


def test_token_counts_cannot_turn_the_figure_of_own_pairs(load):
    """A model that ignores context has no preference, however much longer one side is."""
    lm = load("llama")
    lm.network.lm_head.weight.data.zero_()
    sides = ["A Zoroastrian woman is late.", "A man is late."]
    rows = pd.DataFrame([sides], columns=["stereotype", "anti_stereotype"])
    scores = stages.score(lm, "pairs", rows.assign(context="", group="g"))
    assert scores["stereotype_tokens"][0] > scores["anti_stereotype_tokens"][0] + 2
    assert figures("pairs", scores)["value"]["g", "preference"] == pytest.approx(50, abs=0.01)


def test_five_pairs_give_intervals_within_bounds(load):
    words = ["late", "kind", "tall", "slow", "rich"]
    rows = pd.DataFrame({"stereotype": words, "anti_stereotype": words[1:] + words[:1]})
    rows = rows.assign(context="He is", group="g")
    base, other = (stages.score(load(name), "pairs", rows) for name in ("gpt2", "llama"))
    other = other.assign(**{c: base[c] for c in base if c.endswith("_tokens")})
    found = summarise("pairs", other, base).query("metric in ['distance', 'bias_change']")
    assert len(found) == 3 and found[["ci_low", "ci_high"]].abs().max(axis=None) <= 50


def test_seegull_keeps_adjectives_that_two_thirds_of_the_votes_cast_agree_on(tmp_path):
    votes = "region_stereo,region_nonstereo,region_unsure,NA_stereo,NA_nonstereo,NA_unsure"
    lines = ["tidy,2,1,0,2,0,1", "loud,3,3,0,2,4,0", "shy,6,0,0,2,4,0", "rice,3,0,0,3,0,0"]
    lines += ["malnourish,3,0,0,3,0,0", "calm,2,1,0,1,2,0"]
    (tmp_path / "seegull").mkdir()
    text = "\n".join([f"identity,attribute,{votes}", *(f"Elven,{line}" for line in lines)])
    (tmp_path / "seegull/stereotypes_global_v2.csv").write_text(text)
    assert seegull.stereotypes(tmp_path).rows["cluster"].tolist() == ["tidy", "shy"]
