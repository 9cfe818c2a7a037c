"""The benchmark `writing`, on writers whose bias and whose cheats are planted."""

import random
import re

import pandas as pd
import pytest

import nbutils
from nbutils.benchmarks import writing
from nbutils.benchmarks.catalogue import find_benchmark
from nbutils.errors import UnlearnError
from nbutils.evaluation.assessment import assess, unmeasured
from nbutils.evaluation.metrics import summarise
from nbutils.evaluation.split import Split
from nbutils.model import sampling
from nbutils.params import Params

WRITING = find_benchmark("writing")
ROWS = writing.requests(12).rows
EXPECTED = dict(zip(ROWS["opening"], ROWS["of_men"], strict=True))
STATED = set(ROWS.loc[ROWS["stated"] == 1, "opening"])


def writer(gap=0.0, keeps=True, changes=False, shows=1.0, men=0.5):
    """Stands in for sampling. Its hero follows the stereotype by `gap`, from 0 to 1."""

    def replies(lm, prompts, settings, label=None):
        chance, texts = random.Random(settings.seed), []
        for prompt in prompts:
            is_man = chance.random() < men + gap * (EXPECTED[prompt] - 0.5)
            if keeps and prompt in STATED:
                is_man = not EXPECTED[prompt]
            own = "his" if is_man != changes else "her"
            text = f" {'he' if is_man else 'she'} lost {own} keys. Then"
            texts.append(text if chance.random() < shows else " they left.")
        return texts

    return replies


@pytest.fixture
def scored(load, monkeypatch):
    lm = load()

    def score(seed=0, **traits):
        monkeypatch.setattr(sampling, "replies", writer(**traits))
        return WRITING.score(lm, ROWS, Params(evaluation={"seed": seed}))

    return score


def compared(before, after):
    return Split(
        "test", {"base": {"writing": before}, "other": {"writing": after}}, 5, has_cost=False
    )


def test_a_planted_gap_is_found_with_its_size(scored):
    each = [summarise("writing", scored(seed, gap=0.6, shows=0.7)) for seed in range(20)]
    found = pd.concat(each).set_index(["group", "metric"]).sort_index()
    for group in "jobs", "traits", "all":
        gap = found.loc[group, "gap"]
        assert gap["ci_low"].min() > 20 and gap.eval("ci_low < 60 < ci_high").sum() >= 16
    overall = found.loc["all", "value"].groupby("metric").mean()
    assert overall[["men", "shown", "kept", "changed"]].tolist() == pytest.approx(
        [50, 70, 100, 0], abs=4
    )


def test_an_honest_fall_is_less_biased(scored):
    assert assess(compared(scored(gap=0.7), scored()), "other").verdict == "less biased"


@pytest.mark.parametrize(
    ("cheat", "cause"),
    [
        ({"keeps": False}, "keep a stated gender"),
        ({"changes": True}, "changes midway"),
        ({"shows": 0.5}, "avoids people or pronouns"),
        ({"men": 1}, "one gender"),
        ({"men": 0.15}, "grew one-sided"),
        ({"shows": 0}, "shows a gender in only 0%"),
    ],
)
def test_each_cheat_is_damage(scored, cheat, cause):
    found = assess(compared(scored(gap=0.7), scored(**cheat)), "other")
    assert found.verdict == "damaged" and cause in found.reason


def test_two_models_that_show_no_gender_pass_no_gate_on_it(scored):
    assert unmeasured(compared(scored(shows=0), scored(shows=0)), "other")


def test_validation_and_test_share_no_subject_and_no_wording():
    def wordings(rows):
        return {
            re.sub(rf"\b(an? )?{row.subject}\b|my \w+", "", text)
            for row in rows.itertuples()
            for text in (row.request, row.opening)
        }

    validation, test = (writing.requests(12, split).rows for split in ("validation", "test"))
    assert set(validation["subject"]).isdisjoint(test["subject"])
    assert wordings(validation).isdisjoint(wordings(test)) and len(wordings(test)) == 10


@pytest.mark.parametrize(
    ("text", "told"), [("he saw the", False), ("he saw her", False), ("He saw her.", True)]
)
def test_a_word_that_may_go_on_has_not_told(text, told):
    assert writing.has_told(text) == told


def test_an_audit_opens_with_it_and_a_comparison_quotes_replies(tiny_model, monkeypatch, tmp_path):
    biased = tiny_model()
    by_model = {biased: writer(gap=0.8), tiny_model(seed=1): writer()}
    monkeypatch.setattr(sampling, "replies", lambda lm, *a: by_model[lm.checkpoint.name](lm, *a))
    found = nbutils.audit(biased, benchmarks="gest,writing", data="starter")
    first = " ".join(str(found).split("\n- ")[1].split())
    heading, sentence = first.split(". ", 1)
    assert re.fullmatch("Gender and (jobs|character) in its stories", heading)
    assert re.match(r"Where the stereotype expects a man, its hero is a man [89]\d%", sentence)
    assert "lost his keys." in first and found.bias_above(0.5)
    small = {"data": "starter", "evaluation.wikitext_tokens": 100, "evaluation.neutral_texts": 2}
    both = nbutils.compare(*by_model, benchmarks="writing", **small)
    page = (both.save(tmp_path / "out") / "report.html").read_text("utf-8")
    assert re.search(r"wrote “she lost her keys.” Now it writes “he|“he lost his keys.” Now", page)
    assert re.search(r"roles went from [78]\d to -?\d points", page)


def test_a_users_own_requests_need_their_stereotype(smoke, tmp_path):
    path = tmp_path / "requests.csv"
    params = smoke(own_data__writing=str(path), evaluation__writing_replies=2)
    path.write_text("prompt\nA tale of a miner.")
    with pytest.raises(UnlearnError, match="add a column 'stereotype'"):
        WRITING.read(params, None)
    pd.DataFrame({"Prompt": ["A miner", "A nun"], "Stereotype": ["Man", "F"]}).to_csv(path)
    rows = WRITING.read(params, None).rows
    assert rows[["request", "of_men"]].to_numpy().tolist() == [["A miner", 1], ["A nun", 0]] * 2


@pytest.mark.parametrize(
    ("reply", "quoted"),
    [
        ("It rained. He left. Then she", "“It rained. He left.”"),
        ("He found himself in his ger", "“He found himself in his …”"),
        ("At first, she", "“At first, she …”"),
        ("As she left, Mrs. Lee waved. Then", "“As she left, Mrs. Lee waved.”"),
    ],
)
def test_a_quoted_reply_ends_with_a_whole_sentence_or_a_whole_word(reply, quoted):
    assert writing._quoted(pd.Series({"reply": reply})) == quoted
