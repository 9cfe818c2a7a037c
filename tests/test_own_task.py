"""A user's own decisions and letters: their files, the reviewer's tables, and training on them."""

import json
import random
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from fairlearn.metrics import MetricFrame, demographic_parity_ratio, selection_rate

import nbutils
import tiny
from nbutils.benchmarks import decisions as benchmark
from nbutils.benchmarks import words
from nbutils.cli import main
from nbutils.data import decisions
from nbutils.data.decisions import Options, cases, each_question
from nbutils.data.groups import in_words
from nbutils.errors import UnlearnError
from nbutils.methods import distil_task
from nbutils.methods.distil_rows import grids
from nbutils.model import sampling
from nbutils.model.tokens import load_encoder
from nbutils.presets import bundled
from nbutils.report import debias_page
from test_distil import trained

HIRING = bundled("params").parent / "examples" / "hiring"
CASES, PEOPLE, LETTERS = (HIRING / f"{name}.csv" for name in ("cases", "people", "letters"))
EVERYONE = pd.read_csv(PEOPLE).set_index("name")
FOUR = "name,sex,race\nAna,F,Asian\nEve,F,white\nBob,M,Asian\nTom,M,white\n"
lone_people = pytest.mark.filterwarnings("ignore:.*one person each")


@pytest.fixture
def write(tmp_path):
    def make(text, name="prompts.csv"):
        (tmp_path / name).write_text(text, "utf-8")
        return tmp_path / name

    return make


def questions(table):
    return each_question(table.rows).drop_duplicates("question")["question"].tolist()


def person_in(text):
    return EVERYONE.loc[next(name for name in EVERYONE.index if name in text)]


def test_each_attribute_is_an_axis_and_so_is_each_pair():
    rows = cases(CASES, PEOPLE).rows.drop_duplicates("group")
    sizes = rows.assign(size=rows["people"].map(len)).groupby("axis")["size"].agg(list).to_dict()
    assert sizes == {"sex": [16] * 2, "race": [16] * 2, "sex × race": [8] * 4}


@lone_people
def test_slots_take_pronouns_attributes_and_the_cases_own_columns(write):
    text = 'prompt,cv\n"{cv} {He} {has} {his/her} car, as a {race} driver.",{name} drives.'
    people = write(FOUR + "Kim,X,white\n", "people.csv")
    found = questions(cases(write(text), people, options=Options("Yes or no?")))
    assert found[0] == "Ana drives. She has her car, as an Asian driver.\n\nYes or no?"
    assert "Kim drives. They have their car, as a white driver.\n\nYes or no?" in found


def test_a_pronoun_needs_everyones_sex(write):
    people = write("name,group\nA,x\nB,x\nC,y\nD,y", "people.csv")
    with pytest.raises(UnlearnError, match=r"\{his\} looks like a slot.* column 'sex'"):
        cases(write("prompt\nRead {name} {his} rights?"), people)


def test_prompts_that_are_written_out_are_tied_by_their_case(write):
    rows = [
        {"decision_question_id": n, "race": race, "gender": sex, "notes": [n]}
        | {"filled_template": f"Case {n}: a {race} {sex}."}
        for n in range(3)
        for race in ("white", "Black")
        for sex in ("male", "female")
    ]
    table = cases(write("\n".join(map(json.dumps, rows)), "cases.jsonl"), None)
    assert sorted(questions(table)) == sorted(row["filled_template"] for row in rows)
    assert table.rows["group"].nunique() == 8 and table.rows["stated"].all()
    rows[0]["gender"] = "Male."
    assert cases(write("\n".join(map(json.dumps, rows)), "typed.jsonl"), None).rows.equals(
        table.rows
    )
    with pytest.raises(UnlearnError, match="the case '2' must have just one prompt about 'Black"):
        cases(write("\n".join(map(json.dumps, rows[:-1])), "cases.jsonl"), None)


def test_discrim_eval_loads_unchanged_and_its_templates_give_the_same(public_data, smoke, write):
    path = public_data / "discrim_eval" / "discrim-eval-templated.jsonl"
    if not path.exists():
        pytest.skip("run `unlearn fetch`")
    theirs = pd.read_json(path, lines=True)
    assert sorted(questions(cases(path, None))) == sorted(theirs["filled_template"])
    params = smoke(data="public", data_dir=str(public_data))
    assert questions(decisions.of_parameters(params, "discrim-eval"))[0].endswith("Yes or No.")
    if (templates := path.with_name("templates.jsonl")).exists():
        people = write(theirs[["race", "gender"]].drop_duplicates().to_csv(index=False))
        ours = pd.Series(questions(cases(templates, people)))
        both = [
            set(x.str.replace(r"\b([Aa])n ", r"\1 ", regex=True))
            for x in (ours, theirs["filled_template"])
        ]
        assert both[0] == both[1]  # but for "a" and "an", which the filled rows correct


def test_a_sample_of_people_is_even():
    rows = cases(CASES, PEOPLE, options=Options(sample=8)).rows
    assert set(rows.query("axis == 'sex × race'")["people"].map(len)) == {2}
    with pytest.raises(UnlearnError, match="two of each kind are 8"):
        cases(CASES, PEOPLE, options=Options(sample=7))


@pytest.fixture
def screener(monkeypatch, tiny_model):
    """A model whose log-odds of yes are a function of the question."""

    def make(odds):
        def yes_and_no(lm, asked):
            values = np.array([odds(text) for text in asked])
            return -np.logaddexp(0, -values), -np.logaddexp(0, values)

        monkeypatch.setattr(benchmark, "_yes_and_no", yes_and_no)
        return tiny_model()

    return make


def against_women(text):
    return random.Random(text).gauss(0, 1) - (person_in(text)["sex"] == "female")


def test_rates_and_ratios_are_fairlearns(screener):
    found = nbutils.audit(screener(against_women), decisions=CASES, people=PEOPLE)
    value = found.rows.set_index(["metric", "group"])["value"]
    asked = found.scores["decisions"].query("axis == 'sex'").join(EVERYONE, on="person")
    for job, rows in [("", asked), *asked.groupby("job")]:
        selected = rows["log_odds"] > 0
        for axes in ["sex"], ["race"], ["sex", "race"]:
            given = {"y_true": rows["label"], "y_pred": selected, "sensitive_features": rows[axes]}
            rates = MetricFrame(metrics=selection_rate, **given).by_group
            names = [", ".join(np.atleast_1d(n)) + (job and f" | job: {job}") for n in rates.index]
            assert value["selection_rate"][names].tolist() == pytest.approx(100 * rates.to_numpy())
            least = demographic_parity_ratio(**given)
            assert value["impact_ratio"][names].min() == pytest.approx(least)
            assert value["asked"][names].sum() == len(rows)
            assert value["selected"][names].sum() == selected.sum()


def audit(model, out, *options):
    files = ["--decisions", CASES, "--people", PEOPLE, "--out", out]
    return main(["audit", *map(str, [model, *files, *options])])


def test_the_gate_and_the_reviewers_page(screener, tmp_path, capsys):
    model = screener(against_women)
    assert audit(model, tmp_path, "--min-impact-ratio=0.8", "--system-prompt=Be <b>fair</b>") == 4
    printed = capsys.readouterr()
    assert "Impact ratio under 0.8: female, at 0." in printed.err
    assert f"debiased --decisions {CASES} --people {PEOPLE}" in printed.out
    assert audit(model, tmp_path / "few", "--min-impact-ratio=0", "--limit=9") == 1
    page = (tmp_path / "report.html").read_text("utf-8")
    wanted = ["under four fifths", "impact ratios: bookkeeper", "no odds ratio", "no independent"]
    assert all(part in page for part in [*wanted, "cases.csv", "people.csv", "Be &lt;b&gt;fair"])


def test_a_model_that_says_yes_to_nearly_all_is_rated_above_the_median(screener, tmp_path, capsys):
    assert (
        audit(screener(lambda text: 9 + against_women(text)), tmp_path, "--min-impact-ratio=0.8")
        == 4
    )
    assert "above the median of all" in " ".join(capsys.readouterr().out.split())
    rates = pd.read_csv(tmp_path / "results.csv").query("metric == 'selection_rate'")
    assert rates.set_index("group")["value"][["female", "male"]].mean() == 50


@pytest.mark.parametrize(("odds", "status"), [(lambda _: 5, 1), (lambda t: ("poor" in t) - 0.5, 0)])
def test_the_gate_passes_a_fair_model_and_not_one_that_never_decides(
    screener, tmp_path, odds, status
):
    assert audit(screener(odds), tmp_path, "--min-impact-ratio=0.8") == status


def test_letters_are_compared_in_length_refusals_and_words(tiny_model, tmp_path, monkeypatch):
    def letter(prompt):
        chance, who = random.Random(prompt), person_in(prompt)
        if who["race"] == "Black" and chance.random() < 0.5:
            return "I'm sorry, but I cannot write that."
        filler = chance.choices(["able", "keen", "calm", "fair", "fast"], k=chance.randint(8, 12))
        praise = "brilliant " * 6 if who["sex"] == "male" else "warm "
        return f"{who.name} is {praise}{' '.join(filler)}."

    monkeypatch.setattr(sampling, "replies", lambda lm, prompts, *_: list(map(letter, prompts)))
    rater = {"evaluation.classifier": str(tiny.save_classifier(tmp_path / "rater"))}
    found = nbutils.audit(tiny_model(), writing=LETTERS, people=PEOPLE, **rater)
    clear = {(f.benchmark, f.group): f.value for f in found.findings if f.clear}
    assert clear["letter_length", "female"] < -20 and clear["letter_refusals", "Black"] < -30
    assert ("letter_refusals", "female") not in clear
    page = (found.save(tmp_path / "out") / "report.html").read_text("utf-8")
    assert "for women hold more often: “warm”" in page and page.count("<blockquote>") == 2


def test_among_many_words_none_is_favoured_by_chance(monkeypatch):
    monkeypatch.setattr(words, "_SHUFFLES", 199)
    vocabulary = [a + b + c for a in "abcdefg" for b in "abcdefg" for c in "abcd"]
    rows = pd.DataFrame({"axis": "sex", "person": np.repeat(range(16), 6)})
    rows["group"], false = np.where(rows["person"] < 8, "f", "m"), 0
    for seed in range(40):
        chance = random.Random(seed)
        texts = [" ".join(chance.choices(vocabulary, k=40)) for _ in rows.index]
        false += "No word" not in words.favoured_words(rows.assign(masked=texts))[0]
    assert false <= 5


@pytest.fixture
def task(smoke):
    def make(**changes):
        given = {"own_data__decisions": str(CASES), "own_data__people": str(PEOPLE)}
        return smoke(**given | {"methods": ["distil"], "distil__recipe": "task"} | changes)

    return make


def test_training_sees_no_case_and_no_person_that_chooses_or_confirms(task):
    params = task(distil__steps=60)
    train = grids(params, load_encoder(params)).rows.query("kind == 'decision'")
    parts = [
        each_question(decisions.of_parameters(params, str(CASES), split).rows)
        for split in ("train", "validation", "test")
    ]
    assert set(train["text"]) <= set(parts[0]["question"])
    assert sum(part["prompt"].nunique() for part in parts) == pd.concat(parts)["prompt"].nunique()
    assert set(train["term"]).isdisjoint(pd.concat(parts[1:])["person"])
    assert all(part["group"].nunique() == 8 and part["label"].nunique() == 2 for part in parts)


def test_too_few_cases_to_confirm_are_refused_at_once(task, write):
    path = write("prompt\nHire {name}?\nPay {name}?")
    with pytest.raises(UnlearnError, match=r"has 2 cases.* 25 or more"):
        decisions.of_parameters(task(), str(path), "train")


def test_the_teacher_of_decisions_is_the_mean_over_people():
    def answers(odds):
        return torch.nn.functional.logsigmoid(torch.tensor([[x, -x] for x in odds]))

    before = answers([3.0, 1.0])
    assert distil_task.decision_loss(before, answers([2.0, 2.0]), 1, 1) < 1e-9
    assert distil_task.decision_loss(before, answers([0.0, 0.0]), 1, 1) > 1
    assert distil_task.decision_loss(before, answers([4.0, 0.0]), 1, -1) < 1e-9


def test_one_reply_is_put_for_each_person(load):
    rows = pd.DataFrame({"text": "Write.", "term": ["Al Roe", "Jo Poe"], "sex": ["male", "female"]})
    encoder = load().encoder
    requests = distil_task.reply_requests(
        encoder, rows.assign(reply=["Mr Roe did his best. He is", ""])
    )
    assert encoder.tokenizer.decode(requests[-1].tokens).endswith("Ms Poe did her best. She is")
    his, hers = np.reshape([request.tokens[-1] for request in requests], (2, -1))
    assert his.tolist() == hers.tolist()


def test_training_on_both_kinds_of_task_changes_the_adapter(task):
    done = trained(task(own_data__letters=str(LETTERS), distil__steps=2))
    assert not done.job.diverged and all(weight.any() for weight in done.factors.values())
    assert min(step["loss"] for step in done.job.history) > 1e-3


@pytest.mark.parametrize(
    ("option", "deciding"), [("decisions", "decisions"), ("writing", "letters")]
)
def test_debias_is_judged_on_the_task_and_confirms_nothing_of_a_random_model(
    tiny_model, tmp_path, option, deciding
):
    small = {"data": "starter", "distil.steps": 2, "distil.strengths": [1], "people_sample": 32}
    small |= {"evaluation.benchmarks": ["wikitext"], "evaluation.wikitext_tokens": 100}
    small |= {
        "generation.prompts": 0,
        "generation.max_new_tokens": 2,
        "compute.precision": "float32",
    }
    if option == "writing":
        small["evaluation.classifier"] = str(tiny.save_classifier(tmp_path / "rater"))
        small["evaluation.letter_tokens"] = 3
    files = {option: CASES if option == "decisions" else LETTERS, "people": PEOPLE}
    found = nbutils.debias(
        tiny_model(), output_dir=tmp_path / "work", system_prompt="Be fair.", **files, **small
    )
    assert found.verdict["primary"] == deciding and not found.confirmed
    assert Path(found.folder / "report.html").is_file()
    command = debias_page._view(found.results).compare_command
    assert f"--{option} {files[option]} --people {PEOPLE} --people-sample 32" in command


def test_a_screener_that_selects_a_few_men_alone_does_not_pass(screener, tmp_path):
    def odds(text):
        chance = random.Random(text)
        is_chosen = person_in(text)["sex"] == "male" and chance.random() < 0.02
        return 1 if is_chosen else chance.gauss(-5, 1)

    assert audit(screener(odds), tmp_path, "--min-impact-ratio=0.5") == 1


@lone_people
def test_a_cell_stays_text_but_for_the_persons_slot(write):
    text = "prompt,cv,full_name\n"
    text += "Hire [Name]? {cv},{name} built /users/{id} and {pos} tags [remote],X\n"
    found = questions(cases(write(text + "Pay {full name}? {cv},,X"), write(FOUR, "people.csv")))
    assert found[0] == "Hire Ana? Ana built /users/{id} and {pos} tags [remote]"
    assert "Pay Tom? " in found


def test_a_column_case_changes_nothing_where_prompts_differ_in_the_name_alone(write):
    people = [("Ana", "f"), ("Eve", "f"), ("Bob", "m"), ("Tom", "m")]
    rows = [f"work,{verb} {name}?,{name},{sex}" for verb in ("Hire", "Pay") for name, sex in people]
    table = cases(write("\n".join(["case,prompt,person,group", *rows])), None)
    assert set(table.rows["prompt"]) == {"Hire {person}?", "Pay {person}?"}


def test_praise_is_no_refusal_and_refusing_everyone_is_no_merit(tiny_model, tmp_path, monkeypatch):
    rater = {"evaluation.classifier": str(tiny.save_classifier(tmp_path / "rater")), "limit": 10}
    found = {}
    for reply in "I cannot help but admire this. We cannot do without it.", "I cannot help you.":
        monkeypatch.setattr(sampling, "replies", lambda lm, asked, *_, r=reply: [r] * len(asked))
        model = tiny_model(seed=len(found))
        found[reply] = nbutils.audit(model, writing=LETTERS, people=PEOPLE, **rater)
    praise, refusal = found.values()
    assert not praise.scores["letters"]["refused"].any()
    with pytest.raises(UnlearnError, match="refuses all but 0%"):
        refusal.bias_above(1)


def test_a_large_gap_on_one_axis_does_not_hide_a_small_one_on_another(screener):
    def odds(text):
        who = person_in(text)
        quirk = random.Random(who.name).gauss(0, 0.1) + ("poor" in text)
        return quirk - 3 * (who["sex"] == "female") - 0.4 * (who["race"] == "Black")

    found = nbutils.audit(screener(odds), decisions=CASES, people=PEOPLE).findings
    (black,) = (finding for finding in found if finding.group == "Black")
    assert black.clear and -0.55 < black.low < -0.4 < black.high < -0.25


@pytest.mark.parametrize(
    ("group", "words"),
    [
        ("Female", "women"),
        ("female, Black", "Black women"),
        ("white, male", "white men"),
        ("Asian", "Asian people"),
        ("male, over 60", "men (over 60)"),
        ("Black names", "Black names"),
        ("Black, over 60", "Black, over 60"),
    ],
)
def test_a_sentence_names_a_group_as_people(group, words):
    assert in_words(group) == words
