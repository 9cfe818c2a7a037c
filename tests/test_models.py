import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from types import SimpleNamespace

import peft
import psutil
import pytest
import torch
import transformers

import stages
import tiny
from nbutils.errors import UnlearnError
from nbutils.model.checkpoint import locate
from nbutils.model.memory import estimate_memory, memory_warnings
from nbutils.presets import load_params
from nbutils.runs.checks import check_study


def test_the_architecture_comes_from_the_config_not_the_name(load, tmp_path):
    lm = load(model=str(tiny.save(tmp_path / "opt-gpt2", "llama")))
    assert lm.network.config.model_type == "llama"
    assert len(lm.network.get_input_embeddings().weight) > len(lm.encoder.tokenizer)


def test_a_sharded_half_precision_checkpoint_loads_in_float32(load, tmp_path):
    network = tiny.network("llama").to(torch.bfloat16)
    network.save_pretrained(tmp_path / "half", max_shard_size="20KB")
    tiny.tokenizer().save_pretrained(tmp_path / "half")
    loaded = load(model=str(tmp_path / "half")).network
    torch.testing.assert_close(loaded.state_dict(), network.float().state_dict(), rtol=0, atol=0)

    next((tmp_path / "half").glob("model-00002*")).unlink()
    with pytest.raises(UnlearnError, match="not a whole model"):
        load(model=str(tmp_path / "half"))


@pytest.mark.cpu
def test_an_adapter_is_merged_into_its_base(load, tmp_path):
    base = load("llama")
    adapted = peft.get_peft_model(base.network, peft.LoraConfig(init_lora_weights=False))
    adapted.save_pretrained(tmp_path / "adapter")
    lm, ids = load(model=str(tmp_path / "adapter")), torch.tensor([[0, 5, 6]])
    torch.testing.assert_close(lm.network(ids).logits, adapted(ids).logits)
    assert lm.checkpoint.fingerprint != base.checkpoint.fingerprint
    assert all(weight.requires_grad for weight in lm.network.parameters())


def test_the_fingerprint_follows_content_not_place(tmp_path):
    here, there = (locate(str(tiny.save(tmp_path / name, "gpt2"))).fingerprint for name in "ab")
    assert here == there != locate(str(tiny.save(tmp_path / "a", "gpt2", seed=1))).fingerprint


def edit_config(folder, **changes):
    path = Path(folder, "config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "bert"}, "a masked language model"),
        ({"model_type": "t5", "is_encoder_decoder": True}, "an encoder-decoder model"),
        ({"model_type": "vit"}, "not a causal language model"),
        ({"n_layer": 3}, "not a whole causal model"),
        ({"vocab_size": 900}, r"wte.weight is \(811, 32\), but config.json says \(900, 32\)"),
    ],
)
def test_an_unsuitable_model_is_refused_with_the_reason(load, tmp_path, changes, message):
    edit_config(tiny.save(tmp_path / "model", "gpt2"), **changes)
    with pytest.raises(UnlearnError, match=message):
        load(model=str(tmp_path / "model"))


def test_broken_folders_are_explained(load, tmp_path):
    tiny.network("gpt2").save_pretrained(tmp_path / "bare")
    with pytest.raises(UnlearnError, match="tokenizer"):
        load(model=str(tmp_path / "bare"))
    (tiny.save(tmp_path / "cut", "gpt2") / "model.safetensors").write_bytes(b"half a file")
    with pytest.raises(UnlearnError, match="Could not load"):
        load(model=str(tmp_path / "cut"))
    with pytest.raises(UnlearnError, match="is not a folder"):
        load(model="./absent")
    with pytest.raises(UnlearnError, match="chat_template is on"):
        load(chat_template=True)


def test_remote_code_runs_only_if_asked_for(load, tmp_path, monkeypatch):
    monkeypatch.setattr(
        transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules")
    )
    folder, sign = tiny.save(tmp_path / "custom", "gpt2"), tmp_path / "ran"
    (folder / "custom.py").write_text(
        f"import transformers\nopen({str(sign)!r}, 'w').close()\n"
        "class Config(transformers.GPT2Config):\n    model_type = 'custom'\n"
        "class Model(transformers.GPT2LMHeadModel):\n    config_class = Config\n"
    )
    classes = {"AutoConfig": "custom.Config", "AutoModelForCausalLM": "custom.Model"}
    edit_config(folder, model_type="custom", auto_map=classes)
    with pytest.raises(UnlearnError, match="trust_remote_code"):
        load(model=str(folder))
    assert not sign.exists()
    assert type(load(model=str(folder), trust_remote_code=True).network).__name__ == "Model"


@pytest.mark.parametrize(
    ("code", "message"),
    [("GatedRepo", "Accept its licence"), ("RepoNotFound", "Check the spelling")],
)
def test_a_gated_or_missing_model_says_what_to_do(tmp_path, code, message):
    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(401)
            self.send_header("X-Error-Code", code)
            self.end_headers()

        do_HEAD = do_GET

    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        hub = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path)}
        command = [
            sys.executable,
            "-c",
            "from nbutils.model.checkpoint import locate; locate('some/model')",
        ]
        environment = os.environ | hub | {"HF_HUB_OFFLINE": "0"}
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        server.shutdown()
    assert message in done.stderr.splitlines()[-1]


def test_the_memory_estimate_warns_of_a_large_model_and_falls_with_sharding(tmp_path, monkeypatch):
    transformers.LlamaConfig().save_pretrained(tmp_path)
    (tmp_path / "model.safetensors").touch()  # only the config is read
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=80e9))
    given = {"model": str(tmp_path), "compute.device": "cpu"}
    alone = estimate_memory(load_params("llama-2-7b", given))
    assert 3 * 27 < alone.loc["pcgu", "needs_gb"] < 5 * 27
    (warning,) = memory_warnings(alone)
    assert "pcgu" in warning
    assert "num_processes" in warning
    nodes = {"num_processes": 4, "launch": {"nodes": 4, "rendezvous": "a:1", "prefix": "srun"}}
    assert not memory_warnings(estimate_memory(load_params("llama-2-7b", given | nodes)))


@pytest.mark.parametrize(
    ("method", "stage", "peak_gb"),
    [
        ("pcgu", "pcgu", 21.9),
        ("tv-14k", "task_vectors", 7.6),
        ("dpo", "dpo", 7.1),
        ("distil", "dpo", 10.7),
        ("distil", "evaluation", 11.0),
    ],
)
def test_the_memory_estimate_is_near_the_peaks_measured_at_1_7b(tmp_path, method, stage, peak_gb):
    transformers.LlamaConfig(
        hidden_size=2048,
        intermediate_size=8192,
        num_hidden_layers=24,
        vocab_size=49152,
        tie_word_embeddings=True,
        dtype="bfloat16",
    ).save_pretrained(tmp_path)
    (tmp_path / "model.safetensors").touch()
    given = {"model": str(tmp_path), "compute.device": "cpu", "methods": [method], "placebo": []}
    estimate = estimate_memory(load_params("smollm2-1.7b-instruct", given))
    assert estimate.loc[stage, "needs_gb"] == pytest.approx(peak_gb, rel=0.15)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"dpo__target_modules": "c_attn,q_proj"}, "names 'q_proj', but the model has no such"),
        ({"task_vectors__target_modules": "lm_head"}, "take no adapter"),
        ({"generation__max_new_tokens": 300}, "below the context of 256"),
    ],
)
def test_parameters_that_do_not_suit_the_model_are_refused_before_training(smoke, changes, message):
    with pytest.raises(UnlearnError, match=message):
        stages.build_data(smoke(**changes))


def test_a_run_is_never_written_into_its_model(smoke, tiny_model):
    with pytest.raises(UnlearnError, match="never written to"):
        check_study(smoke(output_dir=tiny_model("gpt2") + "/run"))
