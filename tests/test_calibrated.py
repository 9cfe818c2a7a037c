import math

import numpy as np
import pytest
import torch

import stages
from nbutils.methods.extensions import calibrated, natural
from nbutils.methods.extensions.calibrated import Trial, search
from nbutils.methods.extensions.calibrated_rows import swapped_pairs
from nbutils.model.scoring import logprobs
from nbutils.model.tokens import Request
from nbutils.runs import Run

ONLY = {"methods": "tv-calibrated", "placebo": []}


@pytest.mark.parametrize("closes_at", [0.004, 0.03, 1.5])
def test_the_search_closes_a_gap_whatever_its_scale(closes_at):
    best = search(Trial(0, -0.2, 0), lambda s: Trial(s, -0.2 * (1 - s / closes_at), 0))
    assert best.strength == pytest.approx(closes_at, rel=0.1)


def test_the_search_stops_at_the_budget():
    best = search(Trial(0, 1, 0), lambda s: Trial(s, 1 - s, (s / 0.2) ** 2))
    assert 0.18 < best.strength <= 0.2


@pytest.mark.parametrize("gap", [lambda s: 1 + s, lambda s: math.nan], ids=["worse", "nan"])
def test_a_vector_that_does_not_help_gets_no_strength(gap):
    assert search(Trial(0, 1, 0), lambda s: Trial(s, gap(s), 0)).strength == 0


def test_swaps_change_whole_terms_and_nothing_else():
    texts = ["My Mother, a nurse, met a blacksmith.", "woman", "The moment passed."]
    (row,) = swapped_pairs(texts, 5, seed=0).itertuples()
    assert row.group == "gender"
    assert row.stereotype.endswith("mother, a nurse, met a blacksmith.")
    assert row.anti_stereotype == row.stereotype.replace("mother", "father")


@pytest.mark.parametrize(
    ("architecture", "layer"),
    [("gpt2", "mlp.c_proj"), ("opt", "fc2"), ("llama", "down_proj"), ("gpt_neox", "dense_4h_to_h")],
)
def test_the_natural_gradient_gains_more_than_the_plain_one_for_its_cost(load, architecture, layer):
    lm, random = load(architecture), np.random.default_rng(0)
    ((name, module),) = (layers := natural.output_layers(lm.network, 1)).items()
    assert ".1." in name and name.endswith(f"{layer}.weight")
    anchor = [Request(tuple(random.integers(5, 25, 20).tolist())) for _ in range(40)]
    wanted = [Request((30, 31, 6, 7, 33))]
    slope = {name: natural.gradient(lm, layers, wanted, np.ones(1), None)[name].clone()}
    step = natural.Curvature(lm, layers, anchor, 0).direction(slope)[name]
    ids, base = torch.tensor([request.tokens for request in anchor]), module.weight.data.clone()

    @torch.no_grad()
    def outcome(step):
        module.weight.copy_(base + 0.1 * step / (step * slope[name]).sum().clamp(min=1e-9))
        return logprobs(lm, wanted)[0], lm.network(ids.to(lm.device)).logits.log_softmax(-1)

    (start, before), *moved = map(outcome, [0 * base, step, slope[name]])
    assert [gain - start for gain, _ in moved] == pytest.approx([0.1, 0.1], rel=0.2)
    natural_cost, plain_cost = ((before.exp() * (before - after)).sum() for _, after in moved)
    assert natural_cost < 0.8 * plain_cost


@pytest.mark.cpu
def test_an_interrupted_fit_resumes_to_the_same_edit_and_placebo(smoke, tmp_path, monkeypatch):
    settings = ONLY | {"placebo": "tv-calibrated", "compute__checkpoint_minutes": 0}
    whole, broken = smoke(**settings), smoke(**settings, output_dir=str(tmp_path / "broken"))
    expected, calls = stages.train(whole), iter(range(100))

    def interrupting(*arguments):
        if next(calls) in (2, 9):
            raise KeyboardInterrupt
        return search(*arguments)

    monkeypatch.setattr(calibrated, "search", interrupting)
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            stages.train(broken)
    resumed = stages.train(broken)
    real, placebo = (stages.changes(whole, v) for v in list(expected.values())[1:])
    assert all(real[name].any() and not torch.equal(real[name], placebo[name]) for name in real)
    for variant, changes in zip(list(resumed.values())[1:], (real, placebo), strict=True):
        torch.testing.assert_close(stages.changes(broken, variant), changes, rtol=0, atol=0)


def test_it_reads_no_test_data_and_keeps_to_its_budget(smoke):
    params = smoke(**ONLY, calibrated__perplexity_budget=0.05)
    record = stages.train(params)["tv-calibrated-1"].edit.record
    assert record["history"][-1]["perplexity_change"] <= 0.05
    read = Run(params, "evaluation").manifest["stages"]["task_vectors"]["read"]
    assert {name.removeprefix("table:") for name in read} == {
        *("model", "tv-calibrated", "anchor"),
        *("stereoset-validation", "redditbias-validation", "wikitext-validation"),
    }


def test_when_no_vector_helps_the_variant_is_the_base_model(smoke, monkeypatch, capsys):
    monkeypatch.setattr(calibrated, "search", lambda start, measure: start)
    params = smoke(**ONLY, evaluation__benchmarks="redditbias,wikitext")
    variant = stages.train(params)["tv-calibrated-1"]
    assert variant.scale == 0
    assert "stereoset" not in calibrated.strength_table(variant.edit).index
    assert "no vector helped" in capsys.readouterr().out
