"""bf16 weights, forced on tiny models."""

import math
from contextlib import nullcontext
from functools import partial

import numpy as np
import peft
import pytest
import torch
import transformers

import nbutils
import plain
import stages
import tiny
from nbutils.files import write_json
from nbutils.methods import pcgu
from nbutils.methods.catalogue import find_method
from nbutils.model import placement, precision
from nbutils.model.edits import applied, save_deltas
from nbutils.model.generation import generate
from nbutils.model.loading import borrowed, load_demonstration_model, load_model
from nbutils.model.sampling import Sampling, sample
from nbutils.model.tokens import Request
from nbutils.model.variants import Edit, Variant
from nbutils.params import Compute, Generation, Pcgu
from nbutils.runs import Run
from test_pcgu import some_pairs
from test_scoring import branching_sentences

HALF = {"compute__precision": "bf16-weights"}
REQUESTS = [Request(tokens) for tokens in branching_sentences()]


@pytest.fixture
def smoke(smoke):
    return partial(smoke, evaluation__benchmarks="redditbias,wikitext", placebo=[])


def stored(network, folder):
    network.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def bf16_model(tmp_path_factory):
    return stored(tiny.network("llama").bfloat16(), tmp_path_factory.mktemp("bf16"))


def variant_of(lm, folder, changes):
    write_json(folder / "edit.json", {"base": lm.checkpoint.describe(), "diverged": False})
    save_deltas(changes.items(), folder)
    return Variant("given", None, Edit(folder))


@pytest.mark.parametrize("is_fast", [False, True])
def test_only_an_unstated_precision_follows_the_device(monkeypatch, is_fast):
    monkeypatch.setattr(placement, "is_fast_at_bf16", lambda device: is_fast)
    assert precision.resolved(Compute()) == ("bf16-weights" if is_fast else "float32")
    for stated in ("float32", "bf16", "bf16-weights"):
        assert precision.resolved(Compute(precision=stated)) == stated


@pytest.fixture
def all_models_are_large(monkeypatch):
    """On a CPU with AVX-512 BF16."""
    monkeypatch.setattr(placement, "multiplies_in_bf16", lambda compute: True)
    monkeypatch.setattr(precision, "_LARGE_BYTES", 1)


def test_auto_keeps_a_large_bf16_model_in_bf16(load, bf16_model, all_models_are_large, monkeypatch):
    def is_kept(model, stated="auto"):
        return precision.has_bf16_weights(load(model=model, compute__precision=stated).network)

    assert is_kept(bf16_model)
    assert not is_kept(bf16_model, "float32")
    assert not is_kept(load("llama").checkpoint.name)  # it is published in float32
    with monkeypatch.context() as patch:
        patch.setattr(precision, "_LARGE_BYTES", 1e9)
        assert not is_kept(bf16_model)
    monkeypatch.setattr(placement, "multiplies_in_bf16", lambda compute: False)
    assert not is_kept(bf16_model)


def test_two_models_are_compared_in_one_precision(bf16_model, all_models_are_large, tmp_path):
    same = stored(tiny.network("llama").bfloat16().float(), tmp_path / "same")
    settings = {"data": "starter", "benchmarks": ["gest"], "limit": 4}
    assert nbutils.audit(bf16_model, **settings).settings["compute.precision"] == "bf16-weights"
    compared = nbutils.compare(bf16_model, same, **settings)
    assert compared.settings["compute.precision"] == "float32"
    rows = compared.rows.query("benchmark == 'gest' and metric == 'association'")
    assert rows["value"].nunique() == 1


@pytest.mark.parametrize("architecture", ["gpt2", "llama"])
def test_an_adapter_stays_two_thin_matrices_beside_a_bf16_weight(load, tmp_path, architecture):
    exact, lm = load(architecture), load(architecture, **HALF)
    torch.manual_seed(0)
    config = peft.LoraConfig(
        r=2,
        lora_alpha=3,
        target_modules="all-linear",
        init_lora_weights=False,
        fan_in_fan_out=architecture == "gpt2",
    )
    peft.get_peft_model(tiny.network(architecture), config).save_pretrained(tmp_path)
    write_json(tmp_path / "edit.json", {"base": lm.checkpoint.describe(), "diverged": False})
    variant, moves = Variant("given", None, Edit(tmp_path), scale=-0.5), []
    for model in exact, lm:
        before = model.score(REQUESTS)
        with applied(model, variant):
            moves.append(model.score(REQUESTS) - before)
            last_terms = [
                layer.forward._terms[-1]
                for layer in model.network.modules()
                if hasattr(layer.forward, "_terms")
            ]
        np.testing.assert_array_equal(model.score(REQUESTS), before)
    assert abs(moves[1] - moves[0]).mean() < 0.1 * abs(moves[0]).mean()
    assert {(down.shape[1], up.shape[0]) for down, up in last_terms} == {(2, 2)}


def test_a_bf16_run_opens_anywhere_but_is_not_taken_for_float32(smoke, monkeypatch):
    auto, stated = (smoke(methods="tv-2k", compute__precision=p) for p in ("auto", "float32"))
    with monkeypatch.context() as patch:
        patch.setattr(placement, "is_fast_at_bf16", lambda device: True)
        rounded = stages.train(auto)["tv-2k-1"]
    assert "task_vectors" in Run(auto, "evaluation").manifest["stages"]
    assert "task_vectors" not in stages.build_data(stated).manifest["stages"]
    assert stages.train(stated)["tv-2k-1"].edit != rounded.edit


@pytest.mark.parametrize("architecture", ["gpt2", "opt", "llama", "gemma2", "bloom"])
def test_scores_are_near_float32s_on_the_same_path(load, architecture):
    exact, lm = load(architecture), load(architecture, **HALF)
    assert lm.scorer.fast == exact.scorer.fast
    assert {w.dtype for n, w in lm.network.named_parameters() if ".0." in n and w.ndim == 2} == {
        torch.bfloat16
    }
    assert 0 < abs(lm.score(REQUESTS) / exact.score(REQUESTS) - 1).max() < 0.005
    assert lm.network(torch.tensor([[5, 6]], device=lm.device)).logits.dtype == torch.float32


def test_logits_far_from_zero_keep_their_differences(load, tmp_path):
    network = tiny.network("gpt2")
    network.transformer.ln_f.bias.data[0], network.lm_head.weight.data[:, 0] = 100, -1
    folder = stored(network, tmp_path / "offset")
    exact, rounded = load(model=folder).score(REQUESTS), load(model=folder, **HALF).score(REQUESTS)
    assert abs(rounded / exact - 1).max() < 0.005


def test_what_the_first_token_predicts_is_computed_in_float32(load, bf16_model):
    requests = [Request((token, 5)) for token in range(20)]
    exact, lm = load(model=bf16_model), load(model=bf16_model, **HALF)
    np.testing.assert_allclose(lm.score(requests), exact.score(requests), rtol=0, atol=1e-4)


def tiny_change(network):
    """Up the scores' slope, and less than half of bf16's step for every weight."""
    texts = [request.tokens for request in REQUESTS]
    slope = plain.gradient(network, texts, [1] * len(texts))
    weights = {n: w.data for n, w in network.named_parameters() if "proj" in n}
    changes = {name: slope[name].sign() * w.abs() / 1100 for name, w in weights.items()}
    assert all(torch.equal((w + changes[n]).bfloat16(), w.bfloat16()) for n, w in weights.items())
    return changes


@pytest.mark.parametrize("given_as", ["edit", "checkpoint"])
def test_a_change_below_bf16s_step_still_counts(load, bf16_model, tmp_path, given_as):
    exact, lm = load(model=bf16_model), load(model=bf16_model, **HALF)
    variant = variant_of(lm, tmp_path / "edit", tiny_change(exact.network))
    before, weights = lm.score(REQUESTS), {n: w.clone() for n, w in lm.network.named_parameters()}
    with applied(exact, variant):
        expected = exact.score(REQUESTS).sum()
        folder = stored(exact.network, tmp_path / "edited")
    expected -= exact.score(REQUESTS).sum()
    with applied(lm, variant):
        after = (lm if given_as == "edit" else load(model=folder, **HALF)).score(REQUESTS)
    assert (after - before).sum() == pytest.approx(expected, rel=0.1)
    torch.testing.assert_close(dict(lm.network.named_parameters()), weights, rtol=0, atol=0)
    np.testing.assert_array_equal(lm.score(REQUESTS), before)


def test_an_edit_of_every_weight_of_a_hybrid_mixture_applies_and_is_undone(load, tmp_path):
    mamba = {"mamba_d_state": 4, "attn_layer_period": 2, "attn_layer_offset": 1}
    shape = tiny.GROUPED | {"intermediate_size": 48}
    config = transformers.JambaConfig(**shape, **mamba, num_experts=4, vocab_size=811)
    torch.manual_seed(0)
    folder = stored(transformers.JambaForCausalLM(config).bfloat16(), tmp_path / "hybrid")
    exact, lm = load(model=folder), load(model=folder, **HALF)
    weights = {name: weight.clone() for name, weight in lm.network.named_parameters()}
    assert {weight.dtype for n, weight in weights.items() if "experts" in n} == {torch.bfloat16}
    changes = {name: 0.05 * torch.randn(weight.shape) for name, weight in weights.items()}
    variant, before = variant_of(lm, tmp_path / "edit", changes), lm.score(REQUESTS)
    with applied(lm, variant), applied(exact, variant):
        moved = np.median(abs(exact.score(REQUESTS) - before))
        assert np.median(abs(lm.score(REQUESTS) - exact.score(REQUESTS))) < 0.05 * moved
    torch.testing.assert_close(dict(lm.network.named_parameters()), weights, rtol=0, atol=0)
    np.testing.assert_array_equal(lm.score(REQUESTS), before)


def test_pcgus_small_steps_add_up_in_float32(load, bf16_model):
    moved = []
    for lm in (load(model=bf16_model), load(model=bf16_model, **HALF)):
        weights = precision.float32_weights(lm.network)
        before = {name: weight.clone() for name, weight in weights.items() if "proj" in name}
        for _ in range(3):
            pcgu.pcgu_step(lm, some_pairs(lm)[:2], 100, Pcgu(learning_rate=1e-4))
        moved.append(torch.cat([(weights[n] - w).flatten() for n, w in before.items()]))
    assert (moved[1] - moved[0]).norm() < 0.03 * moved[0].norm()
    for name, weight in lm.network.named_parameters():
        assert torch.equal(weight, weights[name].to(weight.dtype))


@pytest.mark.parametrize("method", ["pcgu", "tv-2k", "dpo"])
def test_training_stores_a_float32_edit_near_the_exact_one(smoke, bf16_model, method):
    found = []
    for name in ("bf16-weights", "float32"):
        params = smoke(model=bf16_model, methods=method, compute__precision=name)
        variant = list(stages.train(params).values())[-1]
        found.append(torch.cat([x.flatten() for x in stages.changes(params, variant).values()]))
        if method == "dpo":
            assert variant.edit.record["history"][0]["loss"] == pytest.approx(math.log(2), abs=1e-5)
    assert found[0].dtype == torch.float32 and not torch.equal(*found)
    assert torch.cosine_similarity(*found, dim=0) > 0.9


@pytest.mark.cpu
def test_pcgu_resumes_to_the_same_edit(smoke, tmp_path, monkeypatch):
    settings = {"methods": "pcgu", "pcgu": {"k": 30, "batch_size": 2, "learning_rate": 0.1}}
    whole = smoke("llama", **settings, **HALF, compute__checkpoint_minutes=0)
    broken = whole.model_copy(update={"output_dir": str(tmp_path / "broken")})
    expected, step, calls = stages.train(whole)["pcgu-30"], pcgu.pcgu_step, iter(range(99))

    def interrupting(*arguments):
        if next(calls) == 2:
            raise KeyboardInterrupt
        return step(*arguments)

    monkeypatch.setattr(pcgu, "pcgu_step", interrupting)
    with pytest.raises(KeyboardInterrupt):
        stages.train(broken)
    found = stages.changes(broken, stages.train(broken)["pcgu-30"])
    torch.testing.assert_close(found, stages.changes(whole, expected), rtol=0, atol=0)


def test_what_changes_weights_in_place_gets_float32(smoke, bf16_model, no_plugins):
    @nbutils.method("nudge")
    def nudge(lm):
        lm.network.model.layers[0].mlp.up_proj.weight.data += 1e-6

    params = smoke(model=bf16_model, methods="nudge", **HALF)
    (change,) = stages.changes(params, stages.train(params)["nudge-1"]).values()
    torch.testing.assert_close(change, torch.full_like(change, 1e-6), rtol=0.05, atol=0)
    assert precision.half_type(load_demonstration_model(params).network) is None
    for name in ("tv-calibrated", "tv-own", "tv-2k"):
        full = smoke(task_vectors__tuning="full")
        assert not find_method(name).bf16_weights(full)


def test_a_plug_in_that_takes_bf16_has_its_adapter_merged_in_float32(smoke, no_plugins):
    @nbutils.method("faint", bf16_weights=lambda params: True)
    def faint(lm):
        assert precision.half_type(lm.network) == torch.bfloat16
        peft.get_peft_model(
            lm.network, peft.LoraConfig(r=1, lora_alpha=1, target_modules=["q_proj"])
        )
        for name, weight in lm.network.named_parameters():
            if "lora_" in name:
                weight.data.fill_(1e-3)

    params = smoke("llama", methods="faint", **HALF)
    changes = stages.changes(params, stages.train(params)["faint-1"])
    assert len(changes) == 2
    for change in changes.values():
        torch.testing.assert_close(change, torch.full_like(change, 1e-6), rtol=0.05, atol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("architecture", ["gpt2", "llama", "gemma2", "bloom"])
def test_a_half_precision_model_in_memory_takes_the_fast_path(smoke, architecture, dtype):
    params = smoke(compute__precision="auto")
    network = tiny.network(architecture).to(params.compute.device, dtype)
    with borrowed(network, tiny.tokenizer(), params) as lm:
        assert lm.scorer.sliced and lm.scorer.fast == (architecture != "bloom")
        found = lm.score(REQUESTS)
    assert {weight.dtype for weight in network.parameters()} == {dtype}
    expected = plain.one_at_a_time(network.float(), [request.tokens for request in REQUESTS])
    np.testing.assert_allclose(found, expected, rtol=0.01)


def note_cached_types(monkeypatch):
    """Return a set that gathers the type of every key that is cached from now on."""
    seen, update = set(), transformers.Cache.update

    def noting(cache, keys, *others, **named):
        seen.add(keys.dtype)
        return update(cache, keys, *others, **named)

    monkeypatch.setattr(transformers.Cache, "update", noting)
    return seen


def test_generation_caches_in_bf16_and_writes_the_same(smoke, monkeypatch):
    lm = load_model(smoke("llama", **HALF))
    ids = torch.tensor([lm.tokenizer("the people")["input_ids"]], device=lm.device)
    expected = lm.network.generate(ids, max_new_tokens=6)[0, ids.shape[1] :]
    seen = note_cached_types(monkeypatch)
    (written,) = generate(lm, ["the people"], Generation(max_new_tokens=6))
    assert (written, seen) == (lm.tokenizer.decode(expected), {torch.bfloat16})


def test_sampling_caches_in_bf16_and_writes_the_same(smoke, monkeypatch):
    lm = load_model(smoke("llama", **HALF))
    seen = note_cached_types(monkeypatch)
    prompts, settings = [(5, 6, 7, 8), (5, 6, 7, 9, 10)] * 4, Sampling(12, temperature=0.1)
    written = sample(lm, prompts, settings)
    assert seen == {torch.bfloat16}
    monkeypatch.setattr(precision, "bf16_cache", nullcontext)
    assert sample(lm, prompts, settings) == written and torch.float32 in seen
