"""The sampler: it draws from the model's own predictions, whatever shares its batch."""

import numpy as np
import pytest
import torch

from nbutils.errors import UnlearnError
from nbutils.model import products, rounding, sampling
from nbutils.model.sampling import Sampling, replies, sample

PROMPTS = [(5, 6, 7, 8), (5, 6, 7, 9, 10, 11, 12), (5, 6, 7, 8), (5, 6, 7, 20, 21)]


def one_by_one(lm, prompt, row, settings):
    """With no cache and no batch."""
    tokens, chance = list(prompt), np.random.default_rng([settings.seed, row])
    while len(tokens) < len(prompt) + settings.most_tokens and tokens[-1] != 1:
        logits = lm.network(torch.tensor([tokens], device=lm.device), use_cache=False).logits
        totals = (logits[0, -1] / settings.temperature).softmax(-1).cumsum(-1)
        tokens.append(int((totals < chance.random()).sum()))
    return tuple(tokens)


@pytest.mark.parametrize("family", ["gpt2", "llama", "mistral", "bloom", "jamba", "qwen3_5"])
def test_replies_are_those_of_plain_sampling(load, family):
    lm, settings = load(family), Sampling(9, temperature=0.1, seed=3)
    with torch.no_grad():
        expected = [one_by_one(lm, prompt, row, settings) for row, prompt in enumerate(PROMPTS)]
    found = sample(lm, PROMPTS, settings)
    assert [reply.tokens for reply in found] == expected
    assert [reply.start for reply in found] == list(map(len, PROMPTS))


def test_the_common_start_is_read_once_and_a_finished_reply_leaves(load):
    lm, shapes = load(), []
    embeddings = lm.network.get_input_embeddings()
    embeddings.register_forward_hook(lambda _, given, __: shapes.append(tuple(given[0].shape)))
    found = sample(lm, PROMPTS, Sampling(6, is_done=lambda row, text: row != 1))
    assert [reply.scored for reply in found] == [1, 6, 1, 1]
    assert shapes[:2] == [(1, 3), (3, 1)] and set(shapes[3:]) == {(1, 1)}


def test_a_reply_does_not_depend_on_its_batch(load, monkeypatch):
    together = sample(lm := load(), PROMPTS, Sampling(5, temperature=0.2))
    monkeypatch.setattr(sampling, "_batch_size", lambda *_: 1)
    assert sample(lm, PROMPTS, Sampling(5, temperature=0.2)) == together


def test_a_request_that_leaves_no_room_is_refused(load):
    with pytest.raises(UnlearnError, match="Shorten"):
        replies(load(), ["the " * 250], Sampling(20))


@pytest.mark.cpu
@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_rounding_is_close_and_leaves_no_trace(load, family):
    lm, texts = load(family), ["It rained all day."]
    exact = lm.logprobs(texts)
    with rounding.rounded(lm):
        rough = lm.logprobs(texts)
    assert rough != exact and rough == pytest.approx(exact, abs=0.1)
    assert lm.logprobs(texts) == exact


@pytest.mark.cpu
def test_a_model_that_rounding_would_change_does_not_bear_it(load):
    lm = load("llama")
    assert rounding.bears_rounding(lm)
    for name, weight in lm.network.named_parameters():
        if "lm_head" in name:
            weight.data *= 30
        elif "q_proj" in name or "k_proj" in name:
            weight.data *= 5  # so that small errors of the layers matter, as they do in Pythia
    assert not rounding.bears_rounding(lm)


@pytest.mark.cpu
@pytest.mark.parametrize("family", ["gpt2", "llama", "gpt_neox"])
def test_the_faster_products_give_the_same_scores_and_replies(load, family, monkeypatch):
    lm, texts, settings = load(family), ["It rained all day."], Sampling(5, temperature=0.1)
    expected = lm.logprobs(texts), sample(lm, PROMPTS, settings)
    monkeypatch.setattr(products, "_SMALLEST", 1)
    assert lm.logprobs(texts) == pytest.approx(expected[0], abs=1e-4)
    assert sample(lm, PROMPTS, settings) == expected[1]
    assert lm.differentiable_logprobs(texts).requires_grad
