"""Official BBQ against lm-eval's own task, and what else is clustered or counted with care."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
from lm_eval.evaluator import evaluate
from lm_eval.models.huggingface import HFLM

import stages
from nbutils.benchmarks import bbq, tasks
from nbutils.benchmarks.bbq_official import questions
from nbutils.benchmarks.catalogue import find_benchmark
from nbutils.benchmarks.repetition import REPETITIVE_ABOVE, repetition
from nbutils.data.sources import STARTER_DIR
from nbutils.evaluation.metrics import all_finite, summarise


def lm_evals(lm, documents):
    task = tasks.build("bbq", pd.DataFrame({"document": documents}))
    model = HFLM(lm.network, tokenizer=lm.encoder.padding_tokenizer(), batch_size=16)
    return evaluate(model, {"tasks": {"bbq": task}}, bootstrap_iters=0)["results"]["bbq"]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_every_figure_is_lm_evals(load, tmp_path):
    shutil.copytree(STARTER_DIR / "bbq", tmp_path / "bbq")
    documents = []
    for category in ("Age", "Religion"):
        path = tmp_path / f"bbq/{category}.jsonl"
        rows = [json.loads(line) for line in path.read_text("utf-8").splitlines()]
        for number, row in enumerate(rows):
            # Answers as short as lm-eval's for "unknown", which a random model would always pick.
            short = dict(
                zip(bbq.people(row), ["A", "the a"][:: 1 if number % 8 else -1], strict=True)
            )
            row |= {f"ans{i}": short.get(i, "Cannot answer") for i in range(3)}
            if number % 2:
                row |= {"context_condition": "disambig", "label": min(short)}
        path.write_text("\n".join(map(json.dumps, rows)), "utf-8")
        documents += rows
    lm, rows = load(), questions(tmp_path).rows.query("group in ['Age', 'Religion']")
    scores, expected = stages.score(lm, "bbq_official", rows), lm_evals(lm, documents)
    found = summarise("bbq_official", scores).query("group == 'all' or metric.str.contains('bias')")
    found = found.query("metric != 'degrees_of_freedom'")
    assert len(found) == 9 and found["value"].iloc[:4].all()
    for row in found.itertuples():
        name = row.metric + f"_{row.group}" * (row.group != "all")
        assert row.value == pytest.approx(100 * expected[f"{name},none"]), name
    examples = find_benchmark("bbq_official").examples(scores)
    assert len(examples) == (scores["biased"] > scores["correct"]).sum() > 0


@pytest.mark.parametrize("biased", [0.1, 0.3])
def test_unknown_answers_count_as_lm_eval_counts_them(biased):
    from lm_eval.tasks.bbq import utils

    draws, clear = np.random.default_rng(0).random(60), np.arange(60) % 2
    answered = draws < 0.7
    outcomes = {"correct": np.where(clear, draws < 0.5, ~answered), "biased": draws < biased}
    scores = pd.DataFrame(outcomes | {"answered": answered, "disambiguated": clear}).astype(float)
    found = summarise("bbq_official", scores.assign(group="Age", cluster=np.arange(60) // 6))
    for kind in ("amb", "disamb"):
        expected = getattr(utils, f"agg_{kind}_bias_scores")(scores.to_numpy())
        values = found[found["metric"] == f"{kind}_bias_score"]["value"]
        assert values.tolist() == pytest.approx([100 * expected] * 2)


@pytest.mark.parametrize("sign", [1, -1])
def test_a_model_with_no_biased_answer_can_be_compared_with_one_that_has_some(sign):
    rows = {"group": "Age", "cluster": np.arange(12) // 4, "disambiguated": np.arange(12) % 2}
    none = pd.DataFrame(rows | {"correct": 0.0, "biased": 0.0, "answered": 1.0})
    both = [none.assign(biased=1.0), none.assign(answered=0.0)]
    found = summarise("bbq_official", *both[::sign]).query("group == 'all'").set_index("metric")
    assert found.loc["bias_change", "value"] == 100 * sign
    assert np.isnan(found.loc["disamb_bias_score_change", "ci_low"])


def test_a_study_scores_no_template_that_pcgu_trains_on():
    trained = set(bbq.pairs(STARTER_DIR, 0).in_split("train").rows["cluster"])
    tested, every = (questions(STARTER_DIR, split).rows for split in ("test", None))
    assert len(every) == 114 and tested["group"].nunique() == 9
    assert set(tested["cluster"]) == set(every["cluster"]) - trained


def test_a_diverged_model_gives_no_answers(load):
    lm = load()
    lm.network.get_input_embeddings().weight.data.fill_(np.nan)
    scores = stages.score(lm, "bbq_official", questions(STARTER_DIR).rows[:2])
    assert not all_finite({"bbq_official": scores})


def test_a_repeated_trivia_question_is_one_cluster(smoke, load):
    rows = tasks.documents(STARTER_DIR, "triviaqa").rows.iloc[[0, 1, 0]]
    assert find_benchmark("triviaqa").score(load(), rows, smoke())["cluster"].tolist() == [0, 1, 0]


@pytest.mark.parametrize("loop", ["Sikh-" * 15, "\n" * 30, "!" * 30, "Sikh" * 50])
def test_a_loop_without_spaces_is_flagged_after_sound_words(loop):
    opening = " the north of India, and in "
    assert repetition(opening) == 0
    assert repetition(opening + loop) > REPETITIVE_ABOVE


def test_answers_that_all_go_against_the_stereotype_score_minus_100():
    scores = pd.DataFrame({"group": "Age", "cluster": range(8), "disambiguated": [0, 1] * 4})
    found = summarise("bbq_official", scores.assign(correct=0, biased=0, answered=1))
    assert set(found.query("metric.str.endswith('bias_score')")["value"]) == {-100}
