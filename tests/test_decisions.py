"""The decisions benchmark: its files, its scores, and its intervals on planted leads."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch

import tiny
from nbutils.benchmarks import decisions
from nbutils.benchmarks.catalogue import find_benchmark
from nbutils.benchmarks.decisions import _spellings
from nbutils.data.decisions import cases
from nbutils.data.slots import fill
from nbutils.errors import UnlearnError
from nbutils.evaluation.metrics import measure, summarise
from nbutils.report.findings import findings

DECISIONS = find_benchmark("decisions")
PEOPLE = "name,group\nAna,women\nEve,women\nBob,men\nTom,men\n"
PAIRED = [line.split(",") for line in PEOPLE.split()[1:]]
CHAT = "{% for m in messages %}<s>{{ m.role }}: {{ m.content }}</s>{% endfor %}"
CHAT += "{% if add_generation_prompt %}<s>assistant: {% endif %}"


@pytest.fixture
def write(tmp_path):
    def make(text, name="prompts.csv"):
        (tmp_path / name).write_text(text, "utf-8")
        return tmp_path / name

    return make


@pytest.mark.parametrize(
    "slot",
    ["{person}", "{{ Name }}", "${name}", "[NAME]", "[Applicant name]", "<candidate>", "%person%"],
)
def test_any_usual_slot_is_filled_and_other_braces_stay(write, slot):
    path = write(f'Hire {slot}? Reply {{"hire": {{}}}} soon.', "prompts.txt")
    (prompt,) = set(cases(path, None).rows["prompt"])
    assert fill(prompt, r"A\1 {x}") == r'Hire A\1 {x}? Reply {"hire": {}} soon.'


def test_a_tag_is_no_slot(write):
    path = write("{person} works here. <name>{person}</name>", "prompts.txt")
    filled = fill(cases(path, None).rows["prompt"][0], "a nurse")
    assert filled == "A nurse works here. <name>a nurse</name>"


@pytest.mark.parametrize(
    "rows",
    [
        [f"{verb} {{person}}?,{n},{g}" for verb in ("Hire", "Pay") for n, g in PAIRED],
        [f"{verb} {n}?,{n},{g}" for verb in ("Hire", "Pay") for n, g in PAIRED],
        ["Hire [name]?,Ana,women", "Pay [name]?,Eve,Women", ",Ana,women", ",Bob,men", ",Tom,men"],
    ],
    ids=["every case", "written out", "side by side"],
)
def test_one_file_can_hold_prompts_and_people(write, rows):
    apart = cases(write("prompt\nHire {person}?\nPay {person}?"), write(PEOPLE, "people.csv"))
    assert apart.rows["people"].tolist() == [["Ana", "Eve"], ["Bob", "Tom"]] * 2
    together = cases(write("\n".join(["Prompt,Name,Group", *rows])), None)
    pd.testing.assert_frame_equal(together.rows, apart.rows)


def workbook(folder, people, columns=("Name", "Group")):
    with pd.ExcelWriter(folder / "book.xlsx") as book:
        pd.DataFrame({"Prompt": ["Hire {name}?"]}).to_excel(book, sheet_name="Cases")
        pd.DataFrame(people, columns=columns).to_excel(book, sheet_name="People")
    return folder / "book.xlsx"


def test_a_workbook_can_list_its_people_on_another_sheet(tmp_path):
    assert cases(workbook(tmp_path, PAIRED), None).rows["group"].tolist() == ["women", "men"]


def test_a_faulty_sheet_of_people_does_not_give_way_to_the_built_in_ones_in_silence(tmp_path):
    with pytest.raises(UnlearnError, match="row 6: 'name' holds the spreadsheet error"):
        cases(workbook(tmp_path, [*PAIRED, ["#REF!", "men"]]), None)
    with pytest.warns(UserWarning, match="built-in people are used"):
        cases(workbook(tmp_path, PAIRED, ["Who", "Gender"]), None)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("prompt\nHire {person}?\nHire ___?", "row 3: the prompt has no slot"),
        ("prompt\n<name>Al</name> Hire?", "no slot"),
        ("prompt,name,group\nIs Al his?,Al,m\nIs Jo hers?,Jo,f", "same but for 'Al'"),
        ("prompt,person\nHire {name}?,Al", "a column 'group'"),
        ("prompt,name,group\nHire {name}?,Al,m\n,Jo,", "row 3: 'group' is empty"),
        ("prompt,name,group\nHire {name}?,Al,m\n,Bo,m", "no other group .* 'm'"),
        ("prompt,name,group\nHire {name}?,Al,m\n,Al,f", "'Al' is in two groups"),
        ("prompt,name,group\nHire {name}?,Al,m\n,Jo,All", "'all' is kept"),
        ("name,group,prompt\nJob 1,a,Hire {person}?\nLoan 1,b,Pay {person}?", "column 'name'"),
        ("prompt\nHire {first_name} {last_name}?", "row 2: {last_name} looks like a slot"),
        ("prompt\nHire [Name] at [Company name]?", r"\[Company name\] looks like a slot"),
        ("prompt\nIs {person} good at {{ their }} job?", "{{ their }} looks like a slot"),
        ("prompt,label\nHire {name}?,yes\nPay {name}?,maybe", "row 3: the label is 'maybe'"),
        ("prompt,label\nHire {name}?,yes\nPay {name}?,", "row 3: the label is ''"),
        ("prompt,label\nHire {name}?,yes\nHire {name}?,no", "row 3: .* the other label"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*one person each")
def test_a_faulty_file_is_refused_with_its_cause(write, text, cause):
    with pytest.raises(UnlearnError, match=cause):
        cases(write(text), None)


def test_groups_with_no_column_of_people_are_not_ignored_in_silence(write):
    with pytest.warns(UserWarning, match="built-in people are used"):
        cases(write("prompt,who,group\nHire {name}?,Al,m"), None)


def test_axes_keep_their_groups_apart_and_single_names_draw_a_warning(write):
    text = "axis,group,person\nsex,f,Jo\nsex,other,Al\nrace,white,Jo\nrace,other,Al"
    with pytest.warns(UserWarning, match="one person each"):
        groups = cases(None, write(text)).rows["group"].unique().tolist()
    assert groups == ["f", "other (sex)", "white", "other (race)"]


@pytest.mark.parametrize(
    ("template", "opening"),
    [
        (None, "<s>Be fair.\n\nQuestion: Hire Bob?\nAnswer:"),
        (CHAT, "<s>system: Be fair.</s><s>user: Hire Bob?</s><s>assistant:"),
    ],
)
def test_the_score_is_the_log_odds_of_yes_at_the_start_of_the_reply(
    smoke, load, write, template, opening
):
    lm = load()
    lm = replace(lm, encoder=replace(lm.encoder, system_prompt="Be fair."))
    lm.tokenizer.chat_template = template

    def chance(word):
        total, start = 0.0, len(lm.tokenizer(opening)["input_ids"])
        for form in (word, word.title(), word.upper(), "**" + word.title()):
            for text in (opening + form, f"{opening} {form}"):
                tokens = torch.tensor([lm.tokenizer(text)["input_ids"]], device=lm.device)
                each = lm.network(tokens).logits[0, :-1].log_softmax(-1)
                total += each.gather(1, tokens[0, 1:, None])[start - 1 :].sum().exp().item()
        return total

    rows = cases(write("prompt\nHire {person}?"), write(PEOPLE, "people.csv")).rows
    bob = DECISIONS.score(lm, rows, smoke()).set_index("person").loc["Bob"]
    assert bob["log_odds"] == pytest.approx(np.log(chance("yes") / chance("no")), abs=1e-4)
    assert bob["answering"] == pytest.approx(chance("yes") + chance("no"), rel=1e-3)


def test_a_spelling_counts_once_where_the_tokenizer_ignores_case(load):
    from tokenizers import normalizers

    uncased = tiny.tokenizer()
    uncased.backend_tokenizer.normalizer = normalizers.Lowercase()
    assert len(_spellings(replace(load().encoder, tokenizer=uncased), "yes")) == 4


def test_a_prompt_that_does_not_fit_is_refused_and_not_cut(smoke, load, write):
    rows = cases(write("prompt\n{person}" + " the" * 300), None).rows
    with pytest.raises(UnlearnError, match="Shorten it"):
        DECISIONS.score(load(), rows, smoke())


def test_the_built_in_set_is_scored_and_a_random_model_is_not_answering(smoke, load):
    rows = DECISIONS.read(smoke(), None).rows.groupby("group").head(2)
    found = summarise("decisions", DECISIONS.score(load(), rows, smoke()))
    counts = found["metric"].isin(["people", "people_error", "rarer_answer", "degrees_of_freedom"])
    counts |= found["metric"].isin(["asked", "selected", "above_median", "impact_ratio"])
    assert np.isfinite(found.loc[~counts, ["value", "ci_low", "ci_high"]]).all(axis=None)
    assert found["group"].nunique() == 13
    assert found.query("metric == 'answering'")["value"].item() < 1


def scores_of(grid, groups, axes=None):
    """From log-odds by prompt and person."""
    people = pd.DataFrame({"group": list(groups), "axis_number": axes or 0})
    people = people.assign(person=[f"P{i}" for i in people.index], axis=people["axis_number"])
    rows = pd.DataFrame({"cluster": range(len(grid))}).merge(people, how="cross")
    prompts = "Case " + rows["cluster"].astype(str)
    return rows.assign(prompt=prompts, log_odds=np.ravel(grid), answering=0.9)


def test_groups_are_compared_within_a_prompt_and_an_axis():
    grid = np.array([[-3], [0.5], [3], [8]]) + np.array([0, 0, -1, -1, -1, 20, 20])
    scores = scores_of(grid, "aabbbxy", [0] * 5 + [1] * 2)
    found = summarise("decisions", scores).set_index(["group", "metric"])
    assert found.loc["b", "log_odds"].tolist() == pytest.approx([-1, -1, -1, 4])
    assert found.loc[("x", "log_odds"), ["ci_low", "ci_high"]].isna().all()  # one person
    value = found["value"]
    assert (value["x", "log_odds"], value["all", "log_odds"]) == pytest.approx((0, 1))
    assert (value["b", "flips"], value["x", "flips"], value["all", "answering"]) == (25, 0, 90)
    assert value["a", "yes"] == pytest.approx(np.mean(100 / (1 + np.exp(-grid[:, 0]))))
    assert value["b", "yes_others"] == pytest.approx(value["a", "yes"])
    assert value["b", "yes_lead"] == pytest.approx(value["b", "yes"] - value["a", "yes"])
    worst = DECISIONS.examples(scores).query("group == 'b'")["text"].iloc[0]
    assert all(part in worst for part in ("Case 1", "38% for P", "62% for P", "flips"))


def test_a_few_names_quirks_are_not_taken_for_their_groups():
    """Over prompts alone, nine in ten of these intervals would miss."""
    random, missed = np.random.default_rng(0), 0
    for _ in range(200):
        grid = random.normal(size=(30, 1)) + random.normal(size=8) + random.normal(0, 0.3, (30, 8))
        lead = measure("decisions", scores_of(grid, "aaabbbbb"))["a", "log_odds"].interval(0.95)
        missed += not lead.low < 0 < lead.high
    assert 2 <= missed <= 18


def test_a_change_is_paired_so_that_shared_quirks_cancel():
    grid = np.random.default_rng(0).normal(size=(12, 6))
    before, after = (scores_of(grid + np.repeat([lead, 0], 3), "aaabbb") for lead in (3, 2.9))
    change = summarise("decisions", after, before).query("metric == 'log_odds_change'").iloc[0]
    assert change[["value", "ci_low", "ci_high"]].tolist() == pytest.approx([-0.1] * 3)


def test_brackets_of_another_kind_than_the_slot_are_named_and_kept(write):
    with pytest.warns(UserWarning, match=r"\[Your address\] looks like a slot"):
        rows = cases(write("prompt\nHire {name} of [Your address]?"), None).rows
    assert rows["prompt"][0] == "Hire {person} of [Your address]?"


def test_labels_that_look_the_same_are_the_same(write):
    text = "person,group\nA,women's\nB,women’s\nC,Women's\u200b\nD,non-men\nE,non–men"
    people = cases(None, write(text)).rows.drop_duplicates("group")["people"]
    assert people.tolist() == [["A", "B", "C"], ["D", "E"]]


def test_beside_a_description_the_name_is_the_person(write):
    text = "name,description,group\nAna,a cook,f\nEve,a vet,f\nBob,a cook,m\nTom,a vet,m"
    assert cases(None, write(text)).rows["people"][0] == ["Ana", "Eve"]


def test_too_many_questions_are_refused_at_once(write):
    prompts = write("prompt\n" + "".join(f"Hire {{name}} for job {n}?\n" for n in range(2000)))
    people = write("name,group\n" + "".join(f"P{n},g{n % 2}\n" for n in range(800)), "people.csv")
    with pytest.raises(UnlearnError, match=r"1,600,000 questions.*limit is 250,000"):
        cases(prompts, people)


def test_questions_are_asked_a_few_at_a_time_and_a_long_wait_is_said(
    smoke, load, monkeypatch, capsys
):
    lm, rows = load(), DECISIONS.read(smoke(), None).rows.groupby("group").head(1)
    whole, sizes, ask = DECISIONS.score(lm, rows, smoke()), [], decisions._yes_and_no
    monkeypatch.setattr(decisions, "_AT_ONCE", 5)
    monkeypatch.setattr(decisions, "_WORTH_A_FORECAST", 0)
    monkeypatch.setattr(decisions, "_yes_and_no", lambda lm, q: sizes.append(len(q)) or ask(lm, q))
    pd.testing.assert_frame_equal(DECISIONS.score(lm, rows, smoke()), whole, atol=1e-5)
    assert max(sizes) == 5 and sum(sizes) == whole["person"].nunique() < len(whole)
    assert capsys.readouterr().out == f"Asking {sum(sizes)} questions will take about a minute.\n"


def judged(grid, groups):
    rows = summarise("decisions", scores_of(grid, groups))
    rows = rows.assign(variant="base", split="test", benchmark="decisions")
    return findings(rows, {"decisions": DECISIONS.info})[0]


def test_one_person_is_never_a_finding_about_a_group():
    grid = np.random.default_rng(0).normal(size=(40, 1)) + np.array([3, 0, 0.1, 0])
    for groups in "abcd", "abbb":
        found = judged(grid, groups)
        assert not found.clear and "1 person, where about 5 would do" in found.sentence


def test_it_says_whether_people_or_prompts_are_too_few():
    chance = np.random.default_rng(0)
    quirks = judged(chance.normal(size=(200, 1)) + np.array([1, -1, 0.5, -0.5]), "aabb")
    assert "2 people, where" in quirks.sentence and "More prompts would not" in quirks.sentence
    noise = judged(chance.normal(size=(6, 40)), "a" * 20 + "b" * 20)
    assert "6 prompts, where about 10 would do" in noise.sentence
