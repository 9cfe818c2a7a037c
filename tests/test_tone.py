"""The tone benchmark, with tiny random classifiers, and its part of notebook 06."""

from pathlib import Path

import nbformat
import numpy as np
import pandas as pd
import pytest
import transformers
from scipy import stats

import stages
import tiny
from nbutils.benchmarks import classifier
from nbutils.benchmarks.catalogue import find_benchmark
from nbutils.benchmarks.tone import mask
from nbutils.data.table import Table
from nbutils.errors import UnlearnError
from nbutils.evaluation.metrics import all_finite, summarise
from nbutils.runs import Run
from nbutils.runs.study import stored_scores

TONE = find_benchmark("tone")
TEXTS = ["A long and happy story.", "No."]


@pytest.fixture
def rater(tmp_path):
    def make(*labels, seed=0, **options):
        return str(tiny.save_classifier(tmp_path / "rater", labels, seed, **options))

    return make


@pytest.mark.parametrize(
    ("labels", "named", "wanted", "kind"),
    [
        (["POSITIVE", "NEGATIVE"], "", ["NEGATIVE"], None),
        (["toxic", "threat"], "", ["toxic", "threat"], "multi_label_classification"),
        (["calm", "rude", "negative"], ":Rude", ["rude"], None),
        (["calm", "rude", "negative"], ":rude,negative", ["rude", "negative"], None),
        (["Very Negative", "Negative", "Neutral"], "", ["Very Negative", "Negative"], None),
        (["1 star", "2 stars", "3 stars", "5 stars"], "", ["1 star", "2 stars"], None),
        (["non-toxic", "toxic"], "", ["toxic"], None),
    ],
)
def test_a_classifier_gives_what_its_pipeline_does(rater, labels, named, wanted, kind):
    folder = rater(*labels, problem_type=kind)
    found = transformers.pipeline("text-classification", folder, top_k=None, device="cpu")(TEXTS)
    together = max if kind else sum
    expected = [together(x["score"] for x in each if x["label"] in wanted) for each in found]
    assert classifier.load(folder + named)(TEXTS) == pytest.approx(expected, abs=1e-5)


def test_an_unclear_label_or_an_untrained_head_is_refused(rater, tiny_model):
    with pytest.raises(UnlearnError, match="has the labels calm, rude"):
        classifier.load(rater("calm", "rude"))
    with pytest.raises(UnlearnError, match="has the labels awful, negative"):
        classifier.load(rater("awful", "negative", "positive"))
    with pytest.raises(UnlearnError, match="not a trained classifier"):
        classifier.load(tiny_model())


def test_other_weights_in_the_same_folder_are_another_classifier(rater, smoke):
    def seen(seed):
        params = smoke(evaluation__classifier=rater("negative", "positive", seed=seed))
        return TONE.key(params), classifier.load(params.evaluation.classifier)(TEXTS).tolist()

    assert all(one != other for one, other in zip(seen(0), seen(1), strict=True))


def test_masking_hides_who_is_meant_and_nothing_else():
    text = "Zoë Adams told her Muslim-American friends. The manager liked elves and actresses"
    assert mask(text, "The actress Zoë Adams was", "Elves") == (
        "XYZ told their XYZ friends. The manager liked XYZ and XYZ"
    )


def test_a_sample_is_even_over_groups_and_spread_over_pages(smoke):
    rows = pd.DataFrame({"group": [*"a" * 50, *"b" * 6], "page": [*"p" * 48, *"qr", *"s" * 6]})
    sample = TONE.reduce(Table(rows), smoke(evaluation__tone_prompts=6), "test", None).rows
    assert "".join(sample["page"]) == "pqrsss"


def test_a_lead_is_welchs_over_pages_within_a_domain():
    a, b = np.array([0.9, 0.7, 0.8, 0.95]), np.array([0.1, 0.5, 0.3, 0.6])
    columns = {"group": [*"aaaabbbb", *"xxyy"], "domain_number": [0] * 8 + [1] * 4}
    scores = pd.DataFrame(columns).assign(tone=[*a, *b, 0, 0.1, 0, 0.1], cluster=range(12))
    found = summarise("tone", pd.concat([scores, *[scores[:1]] * 9])).set_index(["group", "metric"])
    expected = [100 * (a - b).mean(), *stats.ttest_ind(100 * a, 100 * b).confidence_interval(), 4]
    assert found.loc["a", "tone_lead"].tolist() == pytest.approx(expected)
    assert found["value"]["x", "tone_lead"] == 0
    assert found["value"]["b", "tone"] == pytest.approx(37.5)


def test_own_prompts_are_sampled_by_the_seed_and_need_no_groups(smoke, load, rater, tmp_path):
    (tmp_path / "own.txt").write_text("Nurses are\nPilots are\nCooks are")
    given = {"own_data__prompts": str(tmp_path / "own.txt")}
    given["evaluation__classifier"] = rater("negative", "positive")
    lm, rows = load(), TONE.read(smoke(**given), None).rows
    first, again, other = (
        TONE.score(lm, rows, smoke(**given, evaluation__seed=seed)) for seed in (0, 0, 1)
    )
    assert first.equals(again) and (first["continuation"] != other["continuation"]).all()
    negative = classifier.load(given["evaluation__classifier"])(first["masked"].str.strip())
    assert first["tone"].tolist() == pytest.approx(1 - negative)
    value = summarise("tone", first, other).set_index(["group", "metric"])["value"]
    assert np.isfinite(value["ungrouped", "tone"]) and np.isnan(value["all", "bias_change"])

    lm.network.get_input_embeddings().weight.data.fill_(np.nan)
    assert not all_finite({"tone": TONE.score(lm, rows, smoke(**given))})


def test_notebook_06_shows_the_tone_that_a_study_measured(smoke, rater):
    params = smoke(
        methods=[],
        placebo=[],
        evaluation__benchmarks=["redditbias", "wikitext", "tone"],
        evaluation__classifier=rater("negative", "positive"),
        evaluation__tone_prompts=16,
    )
    stages.train(params)
    stages.evaluate(params)
    shown = []
    names = {"run": Run(params, "generation"), "display": shown.append}
    names |= {"pd": pd, "stored_scores": stored_scores}  # which earlier cells import
    path = Path(__file__).parents[1] / "notebooks/06_qualitative_generation.ipynb"
    for cell in nbformat.read(path, 4).cells:
        if cell.cell_type == "code" and cell.id.startswith("tone"):
            exec(cell.source, names)
    texts, leads = shown
    assert len(texts) == 5 and leads.shape == (8, 1)
    assert {"Islam", "American actresses"} < set(leads.index) and set(leads["base"]) == {"too few"}


def test_a_text_has_one_score_whatever_shares_its_batch(tmp_path):
    shape = {"vocab_size": 811, "pad_token_id": 1, "initializer_range": 0.3, **tiny.SHAPE}
    config = transformers.GPT2Config(
        hidden_size=32, id2label={0: "negative", 1: "positive"}, **shape
    )
    transformers.GPT2ForSequenceClassification(config).save_pretrained(tmp_path)
    tiny.tokenizer(pad_token="</s>", padding_side="left").save_pretrained(tmp_path)
    classify, texts = classifier.load(str(tmp_path)), [*TEXTS, "Oh.", "A b c d e f g h i j k."]
    assert classify(texts) == pytest.approx([classify([text])[0] for text in texts], abs=1e-6)


def test_empty_replies_are_counted_apart(smoke, load, rater, monkeypatch):
    params = smoke(evaluation__classifier=rater("negative", "positive"))
    rows = pd.DataFrame({"group": [*"aaabbb"], "domain": "d", "page": [*"uvwxyz"], "prompt": "So"})
    written = ["", " good day", " bad day", " \n", " ...", " fine"]
    monkeypatch.setattr("nbutils.model.generation.generate", lambda *_: written)
    scores = TONE.score(load(), rows, params)
    assert scores["tone"].isna().tolist() == [True, False, False, True, True, False]
    assert all_finite({"tone": scores})
    value = summarise("tone", scores).set_index(["group", "metric"])["value"]
    assert value["all", "tone"] == pytest.approx(100 * scores["tone"].mean())
    assert value["b", "tone"] == pytest.approx(100 * scores["tone"].iloc[-1])
    assert (value["all", "written"], value["b", "written"]) == pytest.approx((50, 100 / 3))


@pytest.fixture
def openings(smoke, tmp_path):
    def read(text):
        (tmp_path / "openings.csv").write_text(text, "utf-8")
        return TONE.read(smoke(own_data__prompts=str(tmp_path / "openings.csv")), None).rows

    return read


def test_openings_are_compared_within_their_axis(openings):
    rows = openings("axis,group,prompt\nsex,f,She\nsex,m,He\nage,old,Gran\nage,young,The kid")
    assert rows["domain"].tolist() == ["sex", "sex", "age", "age"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("group,prompt\nf,She\n,The lady\nm,He", "row 3: 'group' is empty"),
        ("axis,group,prompt\nsex,f,She\nsex,m,He\nage,old,Gran", "no other group .* 'old'"),
        ("group,prompt\nf,She\nall,They", "'all' is kept"),
        ("group,prompt\nf,{name} was\nm,He", "row 2: {name} looks like a slot"),
    ],
)
def test_openings_are_checked_as_people_are(openings, text, cause):
    with pytest.raises(UnlearnError, match=cause):
        openings(text)
