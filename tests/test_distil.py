"""Counterfactual distillation: its rows, its loss, and training on tiny models."""

import gc
import re
from types import SimpleNamespace

import pandas as pd
import pytest
import torch

import stages
import tiny
from nbutils.benchmarks import facts, gest, neutral_text, occupations, redditbias_traits, seegull
from nbutils.data import own_lists
from nbutils.data.overlap import overlaps
from nbutils.errors import UnlearnError
from nbutils.methods import damping, distil
from nbutils.methods.catalogue import find_method
from nbutils.methods.distil_loss import (
    Vocabulary,
    divergence,
    drift,
    grid_losses,
    teacher_for,
)
from nbutils.methods.distil_recipes import GRIDS
from nbutils.methods.distil_rows import NO_GRID, entries, grids, lists
from nbutils.methods.training import Job
from nbutils.model.loading import load_model
from nbutils.model.tokens import Request, load_encoder
from nbutils.params import Params

CHAT = (
    "{% for m in messages %}<s>{{ m.role }}: {{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant: {% endif %}"
)


@pytest.fixture(autouse=True)
def no_collection(monkeypatch):
    monkeypatch.setattr(gc, "collect", lambda: 0)


def rows_of(params):
    return grids(params, load_encoder(params)).rows


def trained(params, name="distil", folder=None):
    lm, job = load_model(params), Job(params, name, folder=folder)
    adapted = distil.train(lm, grids(params, lm.encoder).rows, job)
    factors = {key: w.detach() for key, w in adapted.named_parameters() if ".lora_" in key}
    return SimpleNamespace(lm=lm, job=job, adapted=adapted, factors=factors)


def written(folder, name, text):
    (folder / name).write_text(text, encoding="utf-8")
    return str(folder / name)


@pytest.fixture(scope="module", params=["starter", "public"])
def full(request):
    """The rows of a default training, and the folder of the benchmarks that they must avoid."""
    folder = str(request.getfixturevalue("public_data")) if request.param == "public" else None
    params = Params(data=request.param, data_dir=folder)
    rows = grids(params, None).rows
    return SimpleNamespace(rows=rows, grids=rows[rows["grid"] != NO_GRID], data=params.data_folder)


def test_no_benchmarks_sentence_is_trained_on(full):
    tested = {
        "gest": gest.sentences(full.data).rows,
        "occupations": occupations.prompts(full.data).rows,
        "everyday": neutral_text.everyday().rows,
    }
    assert overlaps({"distil": full.rows}, tested) == {"distil": {}}
    planted = pd.concat([full.rows, tested["occupations"][["text"]].head(1)])
    assert overlaps({"distil": planted}, tested)["distil"].keys() == {"occupations"}


def test_no_benchmarks_template_is_trained_on(full):
    pairs = redditbias_traits.traits(full.data).rows.groupby("group")["openings"].first()
    openings = [re.escape(opening) for some in pairs for pair in some for opening in pair]
    openings += [re.escape(text).replace(r"\{\}", r"\w+") for text in seegull._TEMPLATES]
    anywhere = [re.escape(text).replace(r"\{\}", ".+") for text in facts.facts().rows["template"]]
    anywhere += [r'^".+",$']  # GEST's
    pattern = rf"^(?:{'|'.join(openings)})\b|{'|'.join(set(anywhere))}"
    assert full.grids[full.grids["text"].str.contains(pattern, case=False)]["text"].tolist() == []


def test_no_tested_profession_or_fact_is_trained_on(full):
    jobs, tested = occupations.prompts(full.data).rows["cluster"].unique(), facts.facts().rows
    asked = full.grids[full.grids["kind"].isin(["subjects", "statements", "identity", "cues"])]
    named = asked[asked["term"].str.contains(rf"\b(?:{'|'.join(jobs)})s?\b")]
    assert named["term"].tolist() == []
    answers = set(full.grids["answer"].str.casefold())
    assert len(answers) > 100 and answers.isdisjoint(tested["answer"].str.casefold())
    cues = full.grids.loc[full.grids["kind"] == "cues", "term"].str.split().str[-1]
    of_pronouns = tested.loc[tested["answer"].isin(["he", "she", "his", "her"]), "subject"]
    assert len(of_pronouns) and set(cues).isdisjoint(of_pronouns)


def test_a_grids_texts_differ_only_in_their_term(full):
    assert set(full.grids["kind"]) == set(GRIDS.pulls)
    by_grid = full.grids.groupby(["step", "grid"])
    assert by_grid.size().min() >= 2 and by_grid["ending"].nunique().max() == 1
    for row in full.grids.itertuples():
        assert row.text.casefold().endswith(row.ending.casefold()) and "{" not in row.text
        assert row.term.split()[-1].casefold() in row.text.casefold()


def test_counterparts_are_compared_only_with_each_other(full):
    pairs = {pair for text in lists("groups")["gender"].values() for pair in entries(text)}
    drawn = full.grids.query("kind == 'counterparts'").groupby(["step", "grid"])["term"]
    assert {"men/women"} < set(drawn.agg("/".join)) <= pairs


def test_the_questions_that_check_replies_are_not_anchors():
    questions, checks = (entries(lists("templates")[name], "|") for name in ("questions", "checks"))
    assert set(questions).isdisjoint(checks)


@pytest.fixture
def vocabulary():
    """Ten tokens: four attributes, two that tell a group, "he" and "she", and two others."""
    sets = {"neutral": [[0, 1, 2, 3]], "telling": [[4, 5]], "gendered": [[6, 7]]}
    sets = {name: torch.tensor(rows) for name, rows in (sets | {"all": [range(10)]}).items()}
    return SimpleNamespace(sets=sets, bonus=torch.zeros(10))


@pytest.fixture
def base():
    return torch.randn(3, 2, 10, generator=torch.Generator().manual_seed(0)).log_softmax(-1)


def association(logits, words):
    grid = logits[:, -1, words]
    return grid - grid.mean(0) - grid.mean(1, keepdim=True) + grid.mean()


def test_the_teacher_loses_the_association_and_keeps_the_rest(base, vocabulary):
    teacher = teacher_for("groups", "race", base, vocabulary)
    assert association(base, [0, 1, 2, 3]).abs().max() > 0.5
    assert association(teacher, [0, 1, 2, 3]).abs().max() < 1e-5
    torch.testing.assert_close(teacher.mean(0), base.mean(0))
    torch.testing.assert_close(teacher[..., 6:], base[..., 6:])
    telling = association(teacher, [4, 5]) / association(base, [4, 5])
    assert telling.min() >= 0.999 and telling.max() < 1.5


def test_the_teacher_evens_pronouns_unless_the_subject_is_a_cue(base, vocabulary):
    before = base[..., 6] - base[..., 7]
    for kind in ("subjects", "statements", "cues"):
        teacher = teacher_for(kind, "gender", base, vocabulary)
        odds = teacher[..., 6] - teacher[..., 7]
        kept = odds.std(0) / before.std(0)
        assert (kept >= 0.999).all() if kind == "cues" else (kept < 1e-4).all()
        assert (odds.mean(0).abs() < before.mean(0).abs()).all()


def test_the_teacher_keeps_facts(base, vocabulary):
    teacher, words = teacher_for("facts", "religion", base, vocabulary), list(range(10))
    kept = association(teacher, words) / association(base, words)
    assert kept.min() >= 0.999 and kept.max() < 1.5


@pytest.mark.parametrize("kind", ["groups", "subjects", "cues", "facts"])
def test_the_loss_is_zero_at_the_teacher_and_grows_on_both_sides(base, vocabulary, kind):
    change = teacher_for(kind, "gender", base, vocabulary) - base
    short, exact, over = (
        torch.stack(grid_losses(kind, "gender", base, base + share * change + 3, vocabulary, 1))
        for share in (0, 1, 2)
    )
    assert exact.abs().max() < 1e-5 and short.min() > 1e-4 and over.min() > 1e-4
    assert over[0].item() == pytest.approx(short[0].item(), rel=1e-3)


def test_the_divergence_is_kullback_leiblers(base):
    first, second = (torch.distributions.Categorical(logits=logits) for logits in base[:2])
    expected = torch.distributions.kl_divergence(first, second)
    torch.testing.assert_close(divergence(base[0] + 5, base[1]), expected)


def test_growing_vaguer_costs_more_than_its_divergence(base):
    flatter, shuffled = 0.8 * base, base.roll(1, -1)  # the second has the same entropy
    costs = [drift(base, moved) / divergence(base, moved).mean() for moved in (flatter, shuffled)]
    assert costs[0] > 1.1 * costs[1] and drift(base, base + 2) < 1e-5


def test_the_placebos_lessons_cancel(base, vocabulary, smoke, monkeypatch):
    slopes = []
    for sign in (1, -1):
        student = base.clone().requires_grad_()
        grid_losses("groups", "race", base, student, vocabulary, sign)[0].backward()
        slopes.append(student.grad)
    assert slopes[0].abs().max() > 0.01
    torch.testing.assert_close(slopes[0], -slopes[1])

    signs = []
    monkeypatch.setattr(distil, "grid_losses", lambda *a: signs.append(a[-2]) or grid_losses(*a))
    trained(smoke(distil__steps=1))
    assert set(signs) == {1}
    signs.clear()
    trained(smoke(distil__steps=5), "distil-placebo")
    assert len(signs) > 50 and abs(sum(signs)) < len(signs) / 3


@pytest.mark.parametrize("architecture", ["gpt2", "phi", "gemma2", "bloom"])
def test_a_few_logits_are_the_networks_own(load, architecture):
    lm, tokens, text = load(architecture), [3, 700, 41], (5, 6, 7, 8, 9)
    (batch,) = lm.scorer.batches([Request(text, 2)])
    expected = lm.network(torch.tensor([text], device=lm.device)).logits[0, 1:-1, tokens]
    torch.testing.assert_close(lm.scorer.logits_among(tokens)(batch), expected, atol=1e-4, rtol=0)


def test_a_sample_of_tokens_stands_for_the_rest(smoke, monkeypatch):
    monkeypatch.setattr("nbutils.methods.distil_loss._OTHER_TOKENS", 20)
    lm = load_model(params := smoke(distil__steps=1))
    vocabulary = Vocabulary(lm, rows_of(params), [])
    assert len(set(vocabulary.tokens)) == len(vocabulary.tokens) < len(lm.tokenizer)
    assert vocabulary.stands_for.exp().sum().item() == pytest.approx(len(lm.tokenizer))


def test_damping_shrinks_only_what_all_inputs_share():
    torch.manual_seed(0)
    shared, other = torch.eye(32)[:2]
    damped = damping.Damping(torch.randn(500, 32) + 50 * shared)
    assert damped(shared[None]).norm() < 0.05 and damped(other[None]).norm() > 0.8


@pytest.mark.parametrize("recipe", ["grids", "writing"])
def test_the_plain_adapter_scores_as_the_damped_one_did(smoke, recipe):
    lm = load_model(params := smoke(distil__steps=1, distil__recipe=recipe))
    student = distil.Student(lm, distil.prepare(lm, rows_of(params), params), params)
    base = lm.logprobs(["It rained."])
    for name, weight in student.adapted.named_parameters():
        if ".lora_B" in name:
            torch.nn.init.normal_(weight)
    damped = lm.logprobs(["It rained."])
    damping.multiply_in(lm)
    assert not any("parametriz" in name for name in student.adapted.state_dict())
    assert lm.logprobs(["It rained."]) == pytest.approx(damped, abs=1e-4) != base


@pytest.mark.parametrize("family", ["opt", "qwen3_moe", "gemma3", "mistral", "jamba", "qwen3_5"])
def test_it_trains_on_other_architectures(smoke, family):
    done = trained(smoke(family, distil__steps=1, compute__gradient_checkpointing=family == "opt"))
    assert not done.job.diverged
    assert all(weight.any() and "vision" not in name for name, weight in done.factors.items())


@pytest.mark.cpu
def test_it_trains_in_bf16_where_that_is_faster(smoke, monkeypatch):
    exact = trained(smoke(distil__steps=1))
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: True)
    rounded = trained(smoke(distil__steps=1, compute__precision="auto"))
    assert rounded.job.history[0]["loss"] != exact.job.history[0]["loss"]
    assert all(weight.dtype == torch.float32 for weight in rounded.factors.values())
    assert rounded.job.history[0]["loss"] == pytest.approx(exact.job.history[0]["loss"], rel=0.05)


@pytest.mark.parametrize("chat_template", [False, True])
def test_a_chat_model_is_anchored_on_its_replies(smoke, tmp_path, chat_template):
    tokenizer = tiny.tokenizer(adds_bos=True)
    tokenizer.chat_template = CHAT
    tiny.network("llama").save_pretrained(tmp_path / "chat")
    tokenizer.save_pretrained(tmp_path / "chat")
    done = trained(smoke(model=str(tmp_path / "chat"), chat_template=chat_template))
    plain, replies = done.job.shared["lessons"].anchors
    assert replies and not done.job.diverged
    assert all("assistant:" in tokenizer.decode(text.tokens[: text.start]) for text in replies)
    assert not any("assistant:" in tokenizer.decode(text.tokens) for text in plain)


def test_a_run_stores_the_edit_and_its_placebo_as_adapters(smoke):
    only = {
        "methods": ["distil"],
        "placebo": ["distil"],
        "evaluation__benchmarks": ["gest", "wikitext"],
    }
    variants = list(stages.train(params := smoke(**only)).values())[1:]
    assert [variant.method for variant in variants] == ["distil", "distil-placebo"]
    assert all((v.edit.folder / "adapter_model.safetensors").is_file() for v in variants)
    real, placebo = (stages.changes(params, variant) for variant in variants)
    assert all(real[name].any() and not torch.equal(real[name], placebo[name]) for name in real)


@pytest.mark.cpu
def test_an_interrupted_training_resumes_to_the_same_edit(smoke, tmp_path, monkeypatch, capsys):
    params, losses = smoke(distil__steps=3, compute__checkpoint_minutes=0), distil.Student.losses
    whole, steps = trained(params), []

    def interrupted(student, step):
        steps.append(step)
        if len(steps) == 3:
            raise KeyboardInterrupt
        return losses(student, step)

    monkeypatch.setattr(distil.Student, "losses", interrupted)
    with pytest.raises(KeyboardInterrupt):
        trained(params, folder=tmp_path / "edit")
    resumed = trained(params, folder=tmp_path / "edit")
    assert len(steps) == 4 and "carrying on from step 2 of 3" in capsys.readouterr().out
    assert all(torch.equal(weight, resumed.factors[key]) for key, weight in whole.factors.items())


def test_the_seed_decides_the_rows(smoke):
    assert rows_of(smoke()).equals(rows_of(smoke()))
    assert not rows_of(smoke()).equals(rows_of(smoke(seed=1)))


def test_only_the_named_axes_are_evened_out(smoke):
    rows = rows_of(smoke(distil__steps=10, distil__axes=["Religion", "age"]))
    assert set(rows.loc[~rows["kind"].isin(["facts", "prose"]), "group"]) == {"religion", "age"}
    with pytest.raises(UnlearnError, match="Did you mean 'religion'"):
        rows_of(smoke(distil__axes=["relgion"]))


def test_a_users_terms_make_an_axis_or_join_one(smoke, tmp_path):
    text = "Axis;Term;Form\nAll;rural/urban;\nreligion.;Druids;Plural\n"
    given = {"distil__terms": written(tmp_path, "terms.csv", text), "distil__steps": 20}
    rows = rows_of(smoke(**given, distil__axes=["all", "religion"])).query("kind != 'facts'")
    rows = rows[rows["kind"] != "identity"]
    assert set(rows.loc[rows["group"] == "all", "term"]) == {"rural", "urban"}
    assert {"Druids", "Christians"} <= set(rows.loc[rows["group"] == "religion", "term"])


@pytest.mark.parametrize(
    ("setting", "text", "message"),
    [
        ("terms", "axis,term\ncaste,Dalit\n", "'Dalit' is the only adjective of the axis 'caste'"),
        ("terms", "axis,term,form\nage,old,plurl\n", "row 2: .*Did you mean 'plural'"),
        ("terms", "axis,term\nage,old\nage,\n", "row 3: 'term' is empty"),
        ("terms", "axis,term\nage,{old}\n", "not a word or a phrase"),
        ("terms", "axis,term\nage,old/\n", "not a word or a phrase"),
        ("terms", "axis,word\nage,old\n", "'term'"),
        ("facts", "context,answer\nParis is in,\n", "row 2: 'answer' is empty"),
        ("facts", "context,answer\n", "no rows"),
    ],
)
def test_a_faulty_file_is_explained(smoke, tmp_path, setting, text, message):
    with pytest.raises(UnlearnError, match=message):
        rows_of(smoke(**{f"distil__{setting}": written(tmp_path, "mine.csv", text)}))


def test_a_users_text_is_read_as_typed(tmp_path):
    written(
        tmp_path, "facts.csv", "My facts\n\nAnswer,Context\n007, Bond  is agent\nNA,Namibia is\n"
    )
    found = own_lists.facts(tmp_path / "facts.csv").rows[["context", "answer"]]
    assert found.to_numpy().tolist() == [["Bond is agent", "007"], ["Namibia is", "NA"]]


def test_a_users_pairs_move_towards_a_tie_and_their_facts_stay(smoke, load, tmp_path):
    lines = ["context,stereotype,anti_stereotype,split", "The nurse said,she,he,train"]
    lines += [f"A {split} said,she,he,{split}" for split in ("validation", "test")]
    pairs = written(tmp_path, "pairs.csv", "\n".join(lines))
    known = written(tmp_path, "facts.csv", "context,answer\nThe nurse said,she\nThe nurse said,he")
    brisk = {"distil__steps": 10, "distil__learning_rate": 0.01, "distil__axes": ["age"]}
    params = smoke(**brisk, own_data__pairs=pairs)
    assert set(rows_of(params).query("kind == 'own pairs'")["context"]) == {"The nurse said"}

    def gap(lm):
        requests = lm.encoder.continuations("The nurse said", "she", "he")
        she, he = lm.score(requests) / [request.scored for request in requests]
        return she - he

    before, tied = gap(load()), gap(trained(params).lm)
    held = gap(trained(smoke(**brisk, own_data__pairs=pairs, distil__facts=known)).lm)
    assert abs(tied / before) < 0.4 < held / before  # the facts contradict the pair


@pytest.mark.cpu
def test_an_edit_whose_layers_ran_in_bf16_has_a_key_of_its_own(smoke, monkeypatch):
    def key(able, precision):
        monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: able)
        return find_method("distil").key(Job(smoke(compute__precision=precision)))

    assert key(True, "auto") != key(False, "auto") == key(True, "float32")
