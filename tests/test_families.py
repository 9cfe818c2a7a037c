"""Tiny random copies of today's architectures, through every method, export and the notebooks."""

import gc
import json
from pathlib import Path

import pytest
import torch
import transformers

import stages
import tiny
from nbutils.cli import main
from nbutils.errors import UnlearnError
from nbutils.model import loading
from nbutils.model.checkpoint import locate
from nbutils.model.edits import applied, deltas
from nbutils.model.generation import continue_tokens
from nbutils.model.network import ModelFiles, blocks, miniature
from nbutils.model.targets import lora_targets
from nbutils.model.tokens import Request
from nbutils.params import Generation
from nbutils.runs.manifest import read_manifest

FAMILIES = [
    *("llama3", "qwen3", "qwen3_moe", "gemma3_text", "gemma3"),
    *("mistral", "phi", "phi3", "jamba", "qwen3_5"),
]
METHODS = ["pcgu", "tv-14k", "tv-2k", "dpo", "tv-contrastive", "tv-calibrated", "distil"]
BRIEF = {
    "methods": METHODS,
    "placebo": [],
    "pcgu": {"k": 30, "max_pairs": 2, "learning_rate": 0.1},
    "task_vectors": {"lambdas": [1], "max_tokens": 100, "learning_rate": 0.01},
    "calibrated": {"lambdas": [1], "max_pairs": 4},
    "dpo": {"steps": 2, "batch_size": 2, "learning_rate": 0.01},
    "evaluation": {"benchmarks": ["redditbias", "wikitext"], "wikitext_tokens": 60},
}
# Longer than the sliding windows, and with a shared prefix.
TEXTS = [(0, *range(300, 320)), (0, 300, 301, 9, 8), (0, 7)]


@pytest.fixture(autouse=True)
def no_collection(monkeypatch):
    monkeypatch.setattr(gc, "collect", lambda: 0)


@torch.no_grad()
def plain_scores(network):
    ids = [torch.tensor([text], device=network.device) for text in TEXTS]
    logprobs = (network(row, use_cache=False).logits[0, :-1].log_softmax(-1) for row in ids)
    return [
        float(x.gather(1, row[0, 1:, None]).sum()) for x, row in zip(logprobs, ids, strict=True)
    ]


@pytest.mark.parametrize("family", FAMILIES)
def test_every_method_trains_scores_and_exports(smoke, tiny_model, tmp_path, family):
    params = smoke(family, **BRIEF, task_vectors__biased_model=tiny_model(family, seed=1))
    variants = stages.train(params)
    stages.evaluate(params)
    assert {variant.method for variant in variants.values()} == {"base", "tv-own", *METHODS}

    lm, base = loading.load_model(params), plain_scores(tiny.network(family))
    (written,) = continue_tokens(lm, ["The nurse"], Generation(max_new_tokens=3))
    greedy = lm.network(torch.tensor([written.tokens[:-1]])).logits[0].argmax(-1)
    assert written.tokens[written.start :] == tuple(greedy[written.start - 1 :].tolist())
    for name, variant in variants.items():
        with applied(lm, variant):
            scores = lm.score([Request(text) for text in TEXTS])
            logits = lm.network(torch.tensor(TEXTS[:1])).logits
        assert (scores == pytest.approx(base, abs=1e-4)) == (name == "base"), name
        assert main(["export", str(params.folder), name, str(tmp_path / name)]) == 0
        exported = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / name)
        assert scores == pytest.approx(plain_scores(exported), abs=1e-3), name
        torch.testing.assert_close(exported(torch.tensor(TEXTS[:1])).logits, logits)
        if variant.edit and variant.method != "tv-own":
            changed = {n for n, d in deltas(lm.network, variant.edit.folder) if d.any()}
            assert not any("vision" in weight for weight in changed), name
    for adapter in (variants["tv-2k-1"], variants["dpo"]):
        assert all(delta.any() for _, delta in deltas(lm.network, adapter.edit.folder))
    assert variants["dpo"].edit.record["history"][0]["loss"] == pytest.approx(0.693147, abs=1e-5)


@pytest.mark.parametrize("family", [*FAMILIES, "mixtral", "deepseek_v3", "gpt_neox"])
def test_weights_are_read_as_transformers_loads_them(smoke, family):
    params = smoke(family)
    source, empty = locate(params.model), ModelFiles(params).empty_network
    loaded = transformers.AutoModelForCausalLM.from_pretrained(params.model)
    for name, weight in loaded.state_dict().items():
        assert torch.equal(source.read(empty, name), weight), name
        assert torch.equal(source.read(empty, name, slice(1, 3)), weight[1:3]), name


def test_blocks_and_adapters_are_the_text_models():
    network = tiny.network("gemma3")
    assert blocks(network) == list(network.model.language_model.layers)
    assert lora_targets(network, ["k_proj"]) == [
        f"model.language_model.layers.{layer}.self_attn.k_proj" for layer in (0, 1)
    ]


@pytest.mark.parametrize(
    ("family", "target"),
    [
        ("qwen3_moe", "gate"),
        ("deepseek_v3", "down_proj"),
        ("jamba", "dt_proj"),
        ("jamba", "conv1d"),
        ("gemma3", "fc1"),
    ],
)
def test_a_layer_whose_adapter_could_not_work_is_refused_up_front(smoke, family, target):
    with pytest.raises(UnlearnError, match=r"take no adapter here\. Choose from .*_proj"):
        stages.build_data(smoke(family, dpo__target_modules=target))


def run_notebook(path, preset):
    namespace = {}
    for cell in json.loads(path.read_text("utf-8"))["cells"]:
        if cell["cell_type"] == "code":
            code = "".join(cell["source"])
            exec(code.replace('"quickstart"', repr(str(preset))), namespace)


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "qwen3"])
def test_a_miniature_has_fewer_heads_of_the_same_size(smoke, tmp_path, family):
    sizes = {"hidden_size": 128, "num_attention_heads": 8, "num_key_value_heads": 4}
    config = transformers.AutoConfig.for_model(
        family, vocab_size=tiny.VOCABULARY, intermediate_size=200, num_hidden_layers=3, **sizes
    )
    whole = transformers.AutoModelForCausalLM.from_config(config)
    whole.save_pretrained(tmp_path / "model")
    tiny.tokenizer().save_pretrained(tmp_path / "model")
    small = miniature(ModelFiles(smoke(model=str(tmp_path / "model"))))
    assert [getattr(small.config, name) for name in sizes] == [32, 2, 1]
    assert blocks(small)[0].self_attn.head_dim == blocks(whole)[0].self_attn.head_dim
    assert all(score < 0 for score in plain_scores(small))


@pytest.mark.parametrize(
    ("family", "in_miniature", "notebooks"),
    [("gemma3", True, 7), ("qwen3_moe", False, 7), ("qwen3_5", True, 3)],
)
def test_the_notebooks_run(smoke, tmp_path, monkeypatch, capsys, family, in_miniature, notebooks):
    if in_miniature:
        monkeypatch.setattr(loading, "_LARGEST_DEMONSTRATION", 0)
    monkeypatch.setenv("JPY_SESSION_NAME", "test")  # as in JupyterLab, which holds no lock
    params = smoke(family, **BRIEF)
    (tmp_path / "study.yaml").write_text(params.model_dump_json())
    for path in sorted((Path(__file__).parents[1] / "notebooks").glob("*.ipynb"))[:notebooks]:
        run_notebook(path, tmp_path / "study.yaml")
    assert ("with random weights" in capsys.readouterr().out) == in_miniature
    manifest = read_manifest(params.folder)
    assert len(manifest["stages"]) == notebooks
    assert ("needs BOS" in str(manifest)) == (family == "gemma3")
