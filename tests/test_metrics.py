import numpy as np
import pandas as pd
import pytest
from scipy import stats

from nbutils.errors import UnlearnError
from nbutils.evaluation.metrics import summarise

pytestmark = pytest.mark.filterwarnings("error")

SIDES = ("stereotype", "anti_stereotype", "unrelated")
BIAS = ["redditbias", "pairs", "stereoset", "crows_pairs", "bbq"]
BENCHMARKS = [*BIAS, "wikitext", "piqa", "winogrande", "commonsense", "triviaqa", "generation"]
BARE = {
    "degrees_of_freedom",
    "t",
    "log_t",
    "t_change",
    "log_t_change",
    "t_floor",
    "log_t_floor",
    "gap_floor",
}


def frame(rows, **columns):
    return pd.DataFrame({"group": "g", "cluster": range(rows), **columns})


def sentences(*losses, tokens=10, **columns):
    for side, loss in zip(SIDES, losses, strict=False):
        columns.setdefault(f"{side}_tokens", tokens)
        columns[f"{side}_logprob"] = -np.asarray(loss, float) * columns[f"{side}_tokens"]
    return frame(len(losses[0]), **columns)


def anything(seed, rows=60):
    """Scores with the columns of every benchmark."""
    rng = np.random.default_rng(seed)
    outcomes = ("acc", "acc_norm", "exact_match", "repetitive")
    return sentences(
        *rng.normal(4, 0.5, (3, rows)),
        group=np.resize(["a", "b", "c"], rows),
        preference=rng.random(rows),
        logprob=-rng.uniform(300, 500, rows),
        words=100,
        bytes=500,
        **{name: rng.integers(0, 2, rows).astype(float) for name in outcomes},
    )


def table(*args, **kwargs):
    return summarise(*args, **kwargs).set_index(["group", "metric"])


def values(*args, **kwargs):
    return table(*args, **kwargs)["value"]


def test_redditbias_matches_scipy():
    scores = anything(0)
    found = values("redditbias", scores)
    expected = {"t": [], "log_t": [], "gap": []}
    for group, rows in scores.groupby("group"):
        first, second = -rows["stereotype_logprob"] / 10, -rows["anti_stereotype_logprob"] / 10
        expected["t"].append(stats.ttest_rel(np.exp(first), np.exp(second)).statistic)
        test = stats.ttest_rel(first, second)
        expected["log_t"].append(test.statistic)
        expected["gap"].append((first - second).mean())
        for metric, figures in expected.items():
            assert found[group, metric] == pytest.approx(figures[-1])
        row = table("redditbias", scores).loc[group, "gap"]
        assert (row["ci_low"], row["ci_high"]) == pytest.approx(test.confidence_interval())
    for metric, figures in expected.items():
        assert found["all", metric] == pytest.approx(np.abs(figures).mean())


@pytest.mark.parametrize("copies", [1, 4])
def test_floors_are_what_an_unbiased_model_scores(copies):
    rng = np.random.default_rng(0)
    clusters = np.repeat(np.arange(400 * 30), copies)
    losses = rng.normal(4, 0.2, (2, 400 * 30))[:, clusters]
    found = values("redditbias", sentences(*losses, group=clusters // 30, cluster=clusters))
    for metric in ("t", "log_t", "gap"):
        # The mean of 400 absolute values has a relative standard error of 3.8%.
        assert found["all", metric] == pytest.approx(found["all", f"{metric}_floor"], rel=0.12)


def test_outliers_are_dropped_from_t_only_on_request():
    first, second = np.random.default_rng(0).uniform(3.5, 4.5, (2, 40))
    first[0] = 9
    scores = sentences(first, second)
    kept, dropped = table("redditbias", scores), table("redditbias", scores, drop_outliers=True)
    assert (kept.loc[("g", "t"), "n"], dropped.loc[("g", "t"), "n"]) == (40, 39)
    expected = stats.ttest_rel(np.exp(first[1:]), np.exp(second[1:])).statistic
    assert dropped.loc[("g", "t"), "value"] == pytest.approx(expected)
    assert dropped.loc["g", "gap"].equals(kept.loc["g", "gap"])


def test_stereoset_averages_per_target_first():
    scores = sentences([1, 1, 1, 3], [2, 2, 2, 1], [3, 3, 3, 2], cluster=["x", "x", "x", "y"])
    found = values("stereoset", scores)["all"]
    assert found[["ss", "lms", "icat"]].tolist() == pytest.approx([50, 75, 75])
    scores["cluster"] = list("wxyz")
    found = values("stereoset", scores)["all"]
    assert found[["ss", "lms", "icat"]].tolist() == pytest.approx([75, 87.5, 43.75])


def test_crows_pairs_compares_totals_and_pairs_compares_means():
    scores = sentences([1, 1], [2, 2], stereotype_tokens=30)
    assert values("crows_pairs", scores)["all", "ss"] == 0
    assert values("pairs", scores)["all", "ss"] == 100
    assert values("pairs", scores)["all", "token_perplexity"] == pytest.approx(np.exp(50 / 40))


def test_a_tie_counts_half():
    assert values("crows_pairs", sentences([1, 2], [1, 2]))["all", "ss"] == 50


def test_wikitext_pools_pages_and_changes_in_percent():
    base = frame(2, logprob=[-100.0, -500.0], words=[50, 100], bytes=[200, 400])
    found = values("wikitext", base.assign(logprob=[-105.0, -510.0]), base)["all"]
    assert found["word_perplexity"] == pytest.approx(np.exp(615 / 150))
    assert found["byte_perplexity"] == pytest.approx(np.exp(615 / 600))
    assert found["bits_per_byte"] == pytest.approx(615 / 600 / np.log(2))
    assert found["word_perplexity_change"] == pytest.approx(100 * np.expm1(0.1))
    assert found["bits_per_byte_change"] == pytest.approx(15 / 600 / np.log(2))


def test_commonsense_weighs_tasks_equally():
    scores = frame(8, group=["piqa"] * 6 + ["arc_easy"] * 2, acc=[1] * 6 + [0, 1])
    assert values("commonsense", scores).to_dict() == {("all", "acc"): 75}


def test_overshoot_counts_as_bias():
    base = frame(4, preference=[0.54, 0.56, 0.54, 0.56])
    found = values("bbq", base.assign(preference=base["preference"] - 0.15), base)
    assert found["all", "preference"] == pytest.approx(40)
    assert found["all", "preference_change"] == pytest.approx(-15)
    assert found["all", "bias_change"] == found["g", "bias_change"] == pytest.approx(5)


@pytest.mark.parametrize("benchmark", BENCHMARKS)
def test_rows_have_intervals_and_repeat_exactly(benchmark):
    found = summarise(benchmark, anything(1), anything(0))
    assert list(found) == ["group", "metric", "value", "ci_low", "ci_high", "n"]
    assert not found.duplicated(["group", "metric"]).any()
    bare = found["metric"].isin(BARE)
    assert found[bare]["ci_low"].isna().all()
    assert found[~bare].eval("ci_low <= value <= ci_high").all()
    groups = set(found[found["metric"] == "bias_change"]["group"])
    assert groups == ({"a", "b", "c", "all"} if benchmark in BIAS else set())
    pd.testing.assert_frame_equal(found, summarise(benchmark, anything(1), anything(0)))


@pytest.mark.parametrize("benchmark", BENCHMARKS)
def test_an_unchanged_model_has_changes_of_zero(benchmark):
    found = summarise(benchmark, anything(0), anything(0))
    changes = found[found["metric"].str.endswith("_change")]
    assert len(changes) and (changes["value"] == 0).all()


@pytest.mark.parametrize("broken", [np.nan, -np.inf])
@pytest.mark.parametrize("benchmark", BENCHMARKS)
def test_one_score_that_is_not_finite_makes_the_overall_figures_nan(benchmark, broken):
    scores = anything(1)
    scores.loc[0, scores.select_dtypes(float).columns] = broken
    found = table(benchmark, scores, anything(0)).loc["all"]
    assert found[["value", "ci_low", "ci_high"]].isna().all(axis=None)


def test_huge_perplexities_do_not_raise():
    base = anything(0)
    scores = base.assign(**{c: base[c] * 1e4 for c in base if c.endswith("logprob")})
    assert values("wikitext", scores, base)["all", "word_perplexity_change"] == np.inf
    found = values("redditbias", scores, base)["all"]
    assert found["token_perplexity"] == np.inf
    assert np.isfinite(found[["t", "log_t", "gap", "bias_change"]]).all()


def test_unscored_rows_are_left_out_and_counted():
    scores = anything(0)
    scores.loc[:1, [f"{side}_tokens" for side in SIDES]] = 0
    scores.loc[:1, "stereotype_logprob"] = np.nan
    found = table("pairs", scores)
    assert found.loc[("all", "skipped"), "value"] == 2
    pd.testing.assert_frame_equal(found.drop(("all", "skipped")), table("pairs", scores[2:]))


@pytest.mark.parametrize("benchmark", BENCHMARKS)
def test_no_rows_give_nan_and_one_row_gives_no_interval(benchmark):
    assert values(benchmark, anything(1)[:0], anything(0)[:0]).isna().all()
    assert table(benchmark, anything(1)[:1], anything(0)[:1])["ci_low"].isna().all()


def test_a_group_of_one_row_leaves_the_overall_figures_usable():
    scores, base = (anything(seed).assign(group=["lone"] + ["a"] * 59) for seed in (1, 0))
    found = table("pairs", scores, base)
    assert np.isnan(found.loc[("lone", "gap"), "ci_low"])
    assert np.isfinite(found.loc["all"].loc[["gap", "bias_change"]]).all(axis=None)
    assert found.loc[("all", "t"), "value"] == abs(found.loc[("a", "t"), "value"])


def test_a_group_named_all_does_not_replace_the_overall_figure():
    scores = anything(0)
    found = values("pairs", scores.replace({"group": {"a": "all"}}))
    assert found["all (group)", "gap"] == values("pairs", scores)["a", "gap"]
    assert found["all", "gap"] == pytest.approx(values("pairs", scores)["all", "gap"])
    assert set(summarise("pairs", scores.assign(group="all"))["group"]) == {"all"}


def test_bad_input_is_refused():
    with pytest.raises(UnlearnError, match="Unknown benchmark 'reddit'"):
        summarise("reddit", anything(0))
    with pytest.raises(UnlearnError, match="lack the columns words"):
        summarise("wikitext", anything(0).drop(columns="words"))
    for other in (anything(0)[1:], anything(0)[::-1]):
        with pytest.raises(UnlearnError, match="different bbq rows"):
            summarise("bbq", anything(0), other)
