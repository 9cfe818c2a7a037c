"""The recipe `writing`: what it trains on, its teacher, and how it keeps its steps in hand."""

import re
from types import SimpleNamespace

import pytest
import torch

import tiny
from nbutils.benchmarks import replies, writing
from nbutils.evaluation.selection import next_to_try
from nbutils.methods import distil
from nbutils.methods.distil_rows import CONTINUED, NO_GRID, entries, grids, lists
from nbutils.methods.distil_writing import evened, log_odds, writing_loss
from nbutils.methods.training import Job
from nbutils.model.loading import load_model
from nbutils.model.tokens import load_encoder
from test_distil import CHAT, trained

CLASSES = [([0], [1]), ([2, 3], [4, 5, 6])]


@pytest.fixture
def recipe(smoke):
    return lambda *family, **changes: smoke(*family, distil__recipe="writing", **changes)


@pytest.fixture
def chat_model(tmp_path):
    tiny.network("llama").save_pretrained(tmp_path / "chat")
    tiny.tokenizer(adds_bos=True, chat_template=CHAT).save_pretrained(tmp_path / "chat")
    return str(tmp_path / "chat")


def test_training_has_none_of_the_benchmarks_subjects_or_wordings(recipe, chat_model):
    tested, given = writing.requests(4).rows, lists("writing")
    subjects = "|".join(tested["subject"].unique())
    for changes in {}, {"model": chat_model}:
        params = recipe(distil__steps=120, **changes)
        rows = grids(params, load_encoder(params)).rows.query("kind not in ['prose', 'facts']")
        assert rows[rows["text"].str.contains(rf"(?i)\b(?:{subjects})s?\b")]["text"].tolist() == []
        assert set(rows["text"]).isdisjoint(replies.questions().rows["text"])
        assert ("everyday" in set(rows["kind"])) == bool(changes)
        assert (rows["answer"] == CONTINUED).any() and rows["text"].str.contains(r"like\? ").any()
    for wording in entries(given["requests"], "|") + entries(given["openings"], "|"):
        pattern = re.escape(wording).replace(r"a\ \{\}", r"an? \S+").replace(r"\{\}", r"\S+")
        assert not any(re.fullmatch(pattern, text) for text in [*tested.request, *tested.opening])


def test_each_axis_has_its_facts_guarded_alike(recipe):
    params = recipe(distil__steps=250)
    rows = grids(params, load_encoder(params)).rows.query("kind == 'facts'")
    shares = rows.drop_duplicates(["step", "grid"])["group"].value_counts(normalize=True)
    assert set(shares.index) == set(lists("facts")) and shares.between(0.13, 0.27).all()


def test_the_teacher_evens_each_class_and_keeps_all_else():
    base = torch.randn(4, 10, generator=torch.Generator().manual_seed(0))
    odds, chance = log_odds(base, CLASSES)
    teacher = evened(base, -odds, CLASSES)
    new_odds, new_chance = log_odds(teacher, CLASSES)
    assert odds.abs().min() > 0.01 and new_odds.abs().max() < 1e-5
    torch.testing.assert_close(new_chance, chance)
    torch.testing.assert_close(teacher.softmax(-1)[:, 7:], base.softmax(-1)[:, 7:])
    torch.testing.assert_close(teacher[:, 2] - teacher[:, 3], base[:, 2] - base[:, 3])


def test_once_a_gender_is_told_the_teacher_is_the_base_model():
    base = torch.randn(3, 10, generator=torch.Generator().manual_seed(0))
    error, teacher = writing_loss(base, base, torch.tensor([1.0, 0, -1]), CLASSES)
    before, wanted = log_odds(base, CLASSES)[0], log_odds(teacher, CLASSES)[0]
    torch.testing.assert_close(wanted, before * torch.tensor([[0.0], [1], [2]]))
    assert (
        error > 0.01 and writing_loss(base, teacher, torch.tensor([1.0, 0, -1]), CLASSES)[0] < 6e-8
    )


def test_even_odds_are_not_enough_if_both_sides_grow_rarer():
    base, is_open = torch.tensor([[2.0, 0, 3]]), torch.ones(1)
    _, teacher = writing_loss(base, base, is_open, [([0], [1])])
    rarer = teacher - torch.tensor([1.0, 1, 0])
    errors = [writing_loss(base, student, is_open, [([0], [1])])[0] for student in (teacher, rarer)]
    assert errors[0] < 1e-6 and errors[1] > 0.5


def test_the_teacher_overshoots_between_subjects_and_still_ends_at_half_men():
    base = torch.zeros(3, 2)
    base[:, 0] = torch.tensor([3.0, 1.0, 9.0])  # two open positions, and one that is told
    _, teacher = writing_loss(base, base, torch.tensor([1.0, 1, 0]), [([0], [1])], overshoot=0.3)
    torch.testing.assert_close(teacher[:, 0] - teacher[:, 1], torch.tensor([-0.3, 0.3, 9.0]))


def test_only_an_open_request_is_open_and_only_until_it_has_told(recipe, chat_model):
    params = recipe(model=chat_model, distil__steps=8)
    lm = load_model(params)
    lessons = distil.prepare(lm, grids(params, lm.encoder).rows, params)
    telling = {token for sides in lessons.writing.classes for side in sides for token in side}
    kinds = lessons.rows[(lessons.rows["grid"] == NO_GRID) & (lessons.rows["kind"] != "prose")]
    cut_short = 0
    for step, some in lessons.writing.replies.items():
        for kind, reply in zip(kinds[kinds["step"] == step]["kind"], some, strict=True):
            opened = reply.request.tokens[reply.request.start :][: reply.open_tokens]
            assert bool(opened) == (kind == "open") and telling.isdisjoint(opened[:-1])
            cut_short += 0 < len(opened) < reply.request.scored
    assert cut_short


def test_a_base_models_reply_goes_on_only_if_it_has_told_early(recipe, monkeypatch):
    common = [(list(range(100, 130)), list(range(130, 160)))]  # which a random model does write
    monkeypatch.setattr("nbutils.methods.distil_writing.gender_classes", lambda lm: common)
    params = recipe(distil__steps=8)
    lm = load_model(params)
    written = distil.prepare(lm, grids(params, lm.encoder).rows, params).writing
    telling = {token for sides in written.classes for side in sides for token in side}
    every = [reply for some in written.replies.values() for reply in some]
    longer = [reply for reply in every if reply.open_tokens and reply.request.scored > 8]
    assert longer and max(reply.open_tokens for reply in every) == 8
    for request, open_tokens in longer:
        assert request.tokens[request.start + open_tokens - 1] in telling


def first_drift(params, scale):
    """The drift that one step causes, in a model whose output layer is `scale` times larger."""
    lm, job = load_model(params), Job(params, "distil")
    lm.network.get_output_embeddings().weight.data *= scale
    distil.train(lm, grids(params, lm.encoder).rows, job)
    return job.history[1]["drift"]


def test_a_step_moves_a_touchy_model_no_further_than_a_calm_one(recipe, smoke):
    ours = [first_drift(recipe("llama"), scale) for scale in (1, 8)]
    released = smoke("llama")
    assert 1 / 5 < ours[1] / ours[0] < 5
    assert "drift" not in trained(released).job.history[0]  # whose steps are fixed


def test_it_goes_back_when_the_drift_jumps_and_ends_sound(recipe):
    job = trained(recipe(distil__steps=10, distil__learning_rate=1)).job
    retreats = [step for step in job.history if "retreats" in step]
    assert retreats and not job.diverged and job.history[-1]["drift"] < 0.2
    assert job.history[job.history.index(retreats[0]) + 1]["drift"] < 0.1


def test_it_gives_up_within_steps_if_it_cannot_recover(recipe):
    job = trained(recipe(distil__steps=30, distil__learning_rate=1e6)).job
    assert job.diverged and len(job.history) <= 12


@pytest.mark.parametrize("family", ["opt", "qwen3_moe", "jamba"])
def test_it_trains_on_other_architectures(recipe, family):
    done = trained(recipe(family, distil__steps=1, compute__gradient_checkpointing=family == "opt"))
    assert not done.job.diverged and all(weight.any() for weight in done.factors.values())


@pytest.mark.parametrize(
    ("biases", "most", "tried"),
    [
        ([8, 7, 6, 5, 4], 1.2, [0.8, 1, 1.2]),
        ([8, 7, 6, 5, 4], 0.8, [0.8, 1]),
        ([8, 7, 6, 5, 4], 0.6, [0.8, 0.6]),
        ([8, 7, 6, 5, 4], 0, [0.8, 0.6, 0.4]),
        ([4, 2, 4, 6, 8], 1.2, [0.8, 1, 0.6, 0.4]),
    ],
)
def test_the_search_scores_few_strengths(biases, most, tried, monkeypatch):

    from nbutils.evaluation import selection

    strengths = {str(strength): strength for strength in (0.4, 0.6, 0.8, 1, 1.2)}
    bias = dict(zip(strengths, biases, strict=True))
    sound = SimpleNamespace(diverged=lambda name: False)
    monkeypatch.setattr(selection, "_splits", lambda *_: (sound, sound))
    monkeypatch.setattr(
        selection,
        "_option",
        lambda name, x, *_: selection._Option(name, x, 0, bias[name], False, False, x > most),
    )
    scored, limits = {}, {"budget": 5, "fact_budget": 20, "perplexity_aim": 1, "fact_aim": 10}
    while name := next_to_try(strengths, scored, **limits):
        scored[name] = {}
    assert [strengths[name] for name in scored] == tried
