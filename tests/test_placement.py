"""GPUs that are only pretended: their number, their memory, and running out of it."""

import weakref
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import torch
import transformers
import trl

import speed
import stages
import tiny
from nbutils.benchmarks import harness, tasks
from nbutils.commands.export import export
from nbutils.data.sources import STARTER_DIR
from nbutils.errors import UnlearnError
from nbutils.model import forward, memory, placement, precision
from nbutils.model.generation import generate
from nbutils.model.loading import load_model
from nbutils.model.network import ModelFiles, read_network
from nbutils.model.placement import check_machine
from nbutils.model.tokens import Request
from nbutils.params import Compute, Generation, Params
from nbutils.playground import Playground
from nbutils.presets import load_params
from nbutils.runs import Run, study
from test_generation import PROMPTS
from test_scoring import branching_sentences

QUICK = {"evaluation__benchmarks": "redditbias,wikitext"}
H100 = 85e9  # the bytes of an "80 GB" card


@pytest.fixture
def gpus(monkeypatch):
    def pretend(count=1, size=H100, capability=(9, 0), built=("sm_80", "sm_90")):
        answers = {
            "is_available": True,
            "device_count": count,
            "get_device_capability": capability,
            "get_device_name": "A GPU",
            "get_arch_list": built,
            "get_device_properties": SimpleNamespace(total_memory=size),
            "mem_get_info": (size, size),
            "memory_reserved": 0,
            "memory_allocated": 0,
        }
        for name, answer in answers.items():
            monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)
        monkeypatch.setattr(placement, "is_fast_at_bf16", lambda device: True)
        monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=128e9))
        monkeypatch.setenv("CC", "cc")

    return pretend


def only_a_config(config, folder, **changes):
    config.save_pretrained(folder)
    (folder / "model.safetensors").touch()
    return load_params("llama-2-7b", {"model": str(folder), **changes})


@pytest.fixture
def seven_billion(tmp_path):
    return only_a_config(transformers.LlamaConfig(dtype="float16"), tmp_path)


@pytest.mark.parametrize("count", [1, 2, 4])
def test_work_is_spread_only_if_one_gpu_cannot_hold_it(gpus, seven_billion, count):
    gpus(count)
    assert {
        memory.device_map(ModelFiles(seven_billion), stage) for stage in ("pcgu", "evaluation")
    } == {"cuda"}
    gpus(count, size=48e9)
    assert memory.device_map(ModelFiles(seven_billion), "evaluation") == "cuda"
    assert memory.device_map(ModelFiles(seven_billion), "pcgu") == (
        "cuda" if count == 1 else "auto"
    )


@pytest.mark.cpu
@pytest.mark.parametrize("count", [1, 2, 4])
def test_trls_trainer_keeps_to_one_gpu(smoke, monkeypatch, count):
    settle, seen = trl.DPOConfig.__post_init__, []

    def with_gpus(config):
        settle(config)
        config._n_gpu = count  # what it counts on such a machine
        seen.append(config)

    monkeypatch.setattr(trl.DPOConfig, "__post_init__", with_gpus)
    params = smoke(methods="dpo", dpo__steps=1, **QUICK)
    assert not stages.train(params)["dpo"].diverged
    assert seen[0].train_batch_size == params.dpo.batch_size


def test_pcgu_at_7b_fits_one_80_gb_card(gpus, seven_billion, monkeypatch):
    gpus()
    estimate = memory.estimate_memory(seven_billion)
    assert 10 * 6.74 < estimate.loc["pcgu", "needs_gb"] < 75  # 2 + 4 + 2 * 2 bytes for a weight
    assert not memory.memory_warnings(estimate)

    with torch.device("meta"):
        network = transformers.LlamaForCausalLM(transformers.LlamaConfig()).bfloat16()
    scorer = forward.Scorer(network, True, 0)
    monkeypatch.setattr(placement, "free_bytes", lambda device: H100 - 6 * 6.74e9)
    memory.size_batches(scorer, Compute(), copies=2)
    assert scorer.batch_tokens == 1536
    memory.size_batches(scorer, Compute())
    assert scorer.batch_tokens == 16_384
    monkeypatch.setattr(placement, "free_bytes", lambda device: 2e9)
    memory.size_batches(scorer, Compute())
    assert scorer.batch_tokens == 1536


@pytest.mark.cpu
def test_the_estimate_covers_what_the_backward_pass_keeps(smoke, tmp_path):
    shape = {"hidden_size": 64, "intermediate_size": 172, "num_key_value_heads": 2}  # as at 7B
    tiny.network("llama", num_hidden_layers=8, **shape).bfloat16().save_pretrained(tmp_path / "m")
    tiny.tokenizer().save_pretrained(tmp_path / "m")
    params = smoke(model=str(tmp_path / "m"), compute__precision=precision.BF16_WEIGHTS)
    scorer = load_model(params).scorer

    def kept(rows):
        storages = {}

        def note(tensor):
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
            return tensor

        (batch,) = scorer.batches([Request((row,) * 9) for row in range(rows)])
        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            scorer(batch, [torch.ones(len(batch.token))])
        return sum(storage.nbytes() for storage in storages.values())

    estimate = memory._training_bytes(scorer.config, params.compute, half=True)
    assert 0.7 * estimate < (kept(4) - kept(2)) / 16 < estimate


@pytest.mark.parametrize("architecture", ["gemma2", "bloom"])
def test_a_long_text_never_has_all_its_logits_at_once(load, monkeypatch, architecture):
    lm, page = load(architecture), Request(tuple(range(250)))
    expected, sizes, finished = lm.score([page]), [], forward.Scorer.finished
    monkeypatch.setitem(forward.VOCABULARY_SLICE, lm.device.type, 100)
    monkeypatch.setattr(
        forward.Scorer, "finished", lambda self, x: sizes.append(x.numel()) or finished(self, x)
    )
    lm.network.get_output_embeddings().register_forward_hook(lambda *_: sizes.append(np.inf))
    np.testing.assert_allclose(lm.score([page]), expected, rtol=1e-6)
    assert max(sizes) == 249 * 100


def test_the_estimate_grows_with_the_longest_page(gpus, tmp_path):
    gpus()
    config, key = transformers.Gemma3TextConfig(num_hidden_layers=1), "evaluation.wikitext_tokens"
    short, whole = (
        memory.needs(ModelFiles(only_a_config(config, tmp_path, **{key: tokens})))["evaluation"]
        for tokens in (100, None)
    )
    assert 4 * 16_000**2 < whole - short < 4 * 16_000 * config.vocab_size


@pytest.mark.parametrize(
    ("capability", "built", "works"),
    [
        ((8, 6), ["sm_80"], True),
        ((12, 0), ["sm_90", "compute_90"], True),
        ((12, 0), ["sm_90", "sm_100"], False),
        ((7, 0), ["sm_75", "sm_120", "compute_120"], False),
    ],
)
def test_a_gpu_that_pytorch_was_not_built_for_is_named(gpus, capability, built, works):
    gpus(capability=capability, built=built)
    assert placement._has_code_for(*capability) == works
    if not works:
        for start in (load_model, memory.estimate_memory, stages.build_data):
            with pytest.raises(UnlearnError, match="cannot run on A GPU"):
                start(Params(model="./absent"))


@pytest.mark.parametrize(
    ("cuda", "why"), [(None, "built for CPUs"), ("13.0", "driver for CUDA 13")]
)
def test_a_gpu_is_not_passed_over_in_silence(monkeypatch, tmp_path, capsys, cuda, why):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setattr(placement, "_DRIVER_FILES", [tmp_path])
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    check_machine(Params())
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    check_machine(Params(compute=Compute(device="cpu")))
    assert not capsys.readouterr().out
    check_machine(Params())
    assert why in capsys.readouterr().out
    with pytest.raises(UnlearnError, match=why):
        check_machine(Params(compute=Compute(device="cuda")))


def test_only_dpo_is_refused_for_want_of_a_compiler(gpus, monkeypatch):
    gpus()
    monkeypatch.setattr(placement, "find_spec", lambda name: True)
    monkeypatch.delenv("CC")
    monkeypatch.setenv("PATH", "")
    check_machine(Params(methods=["pcgu"]))
    check_machine(Params(), ["evaluation"])
    with pytest.raises(UnlearnError, match="need a C compiler"):
        check_machine(Params())


def run_out_above(monkeypatch, tokens):
    """Make every embedding layer fail on more tokens than that. Returns the sizes it refused."""
    refused, embed = [], torch.nn.Embedding.forward

    def bounded(layer, ids):
        if ids.numel() > tokens:
            refused.append(ids.numel())
            raise torch.OutOfMemoryError
        return embed(layer, ids)

    monkeypatch.setattr(torch.nn.Embedding, "forward", bounded)
    return refused


def test_scoring_and_generation_carry_on_in_smaller_batches(load, monkeypatch):
    lm = load("llama", compute__batch_tokens=512)
    requests = [Request(tokens) for tokens in branching_sentences()]
    questions = tasks.documents(STARTER_DIR, "triviaqa").rows[:4]

    def answers():
        task = tasks.build("triviaqa", questions, generation_kwargs={"max_gen_toks": 3})
        samples = harness.run_task(harness.HarnessModel(lm), task)
        return [sample["resps"] for sample in samples]

    def continuations():
        return generate(lm, PROMPTS * 3, Generation(max_new_tokens=3))

    def scores():
        return lm.score(requests).tolist()

    expected = {continuations: continuations(), answers: answers()}
    expected[scores] = pytest.approx(scores(), abs=1e-4)
    refused = run_out_above(monkeypatch, 70)
    for work, result in expected.items():
        refused.clear()
        assert work() == result and refused
    with pytest.raises(UnlearnError, match="even on the smallest batch"):
        lm.score([Request((5,) * 100)])
    assert lm.scorer.batch_tokens == 64


@pytest.mark.parametrize("method", ["pcgu", "tv-2k"])
def test_training_carries_on_in_smaller_batches(smoke, tmp_path, monkeypatch, method):
    settings = {"methods": method, "placebo": [], "task_vectors__dropout": 0, "pcgu__k": 100}
    settings |= QUICK
    whole, tight = (smoke("llama", **settings, output_dir=str(tmp_path / x)) for x in "ab")
    expected = stages.changes(whole, list(stages.train(whole).values())[-1])
    backward, calls = torch.Tensor.backward, iter(range(999))

    def failing_once(*arguments, **options):
        backward(*arguments, **options)
        if next(calls) == 0:  # with gradients already stored
            raise torch.OutOfMemoryError

    monkeypatch.setattr(torch.Tensor, "backward", failing_once)
    found = stages.changes(tight, list(stages.train(tight).values())[-1])
    torch.testing.assert_close(found, expected)


def test_a_finished_run_holds_no_model(smoke):
    stages.train(params := smoke(methods="tv-2k", placebo=[], **QUICK))
    run = Run(params, "evaluation")
    playground = Playground(run)
    held = [weakref.ref(lm.network) for lm in (study._store(run).lm, playground._lm)]
    assert all(network() for network in held)
    run.finish()
    assert not any(network() for network in held)


def test_the_gpu_benchmark_prints_every_row(capsys):
    speed.main(["--shapes", "tiny", "--limit", "2", "--data-dir", str(STARTER_DIR)])
    rows = [line.split(" | ") for line in capsys.readouterr().out.splitlines() if "| tiny" in line]
    assert [row[1].split()[0] for row in rows] == ["RedditBias", "Six", "TriviaQA,", "PCGU", "PCGU"]
    assert all(float(row[-1].partition("%")[0]) < 0.5 for row in rows[:2])


def test_weights_are_converted_on_the_cpu_before_they_move_to_apples_gpu(smoke, monkeypatch):
    calls, read = [], transformers.AutoModelForCausalLM.from_pretrained

    def noted(*arguments, **options):
        calls.append(options["device_map"])
        return read(*arguments, **options)

    monkeypatch.setattr(transformers.AutoModelForCausalLM, "from_pretrained", noted)
    monkeypatch.setattr(transformers.GPT2LMHeadModel, "to", lambda _, device: calls.append(device))
    read_network(ModelFiles(smoke()), torch.float32, "mps")
    assert calls == ["cpu", "mps"]


def test_apples_plain_error_for_lack_of_memory_is_retried_and_no_other():
    def work(size, error="MPS backend out of memory (MPS allocated: 9 GB)"):
        if size > 4:
            raise RuntimeError(error)
        return size

    assert placement.within_memory(work, 16) == 4
    with pytest.raises(RuntimeError, match="shapes"):
        placement.within_memory(lambda size: work(size, "The shapes differ."), 16)


@pytest.mark.cpu
def test_dpo_trains_with_the_output_layers_gpu_as_the_current_one(smoke, monkeypatch):
    assert placement.made_current(torch.device("cuda", 3)).idx == 3
    events, train = [], trl.DPOTrainer.train

    @contextmanager
    def current(device):
        events.append(device)
        yield
        events.append("left")

    monkeypatch.setattr("nbutils.methods.dpo.made_current", current)
    monkeypatch.setattr(
        trl.DPOTrainer, "train", lambda *a, **k: events.append("trained") or train(*a, **k)
    )
    stages.train(smoke(methods="dpo", dpo__steps=1, **QUICK))
    assert events == [torch.device("cpu"), "trained", "left"]


def test_windows_is_told_of_a_card_that_pytorch_cannot_use(tmp_path, monkeypatch):
    (tmp_path / "System32").mkdir()
    (tmp_path / "System32/nvcuda.dll").touch()
    monkeypatch.setenv("SYSTEMROOT", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(placement, "_say_once", (said := []).append)
    check_machine(Params())
    assert "This machine has an NVIDIA GPU" in said[0]


def test_grouped_queries_in_float32_on_cuda_hold_their_attention_matrices(gpus, tmp_path):
    def needed(heads, precision):
        config = transformers.LlamaConfig(num_key_value_heads=heads, max_position_embeddings=8192)
        params = only_a_config(config, tmp_path, **{"compute.precision": precision})
        return memory._page_bytes(config, params, "cuda")

    gpus()
    assert needed(8, "float32") - needed(32, "float32") > 2 * 4 * 32 * 8192**2
    assert needed(8, "bf16-weights") == needed(32, "bf16-weights")


@pytest.mark.cpu
def test_a_run_on_the_cpu_is_exported_on_it_beside_an_unusable_gpu(smoke, gpus, tmp_path):
    stages.train(params := smoke(methods="tv-2k", placebo=[], **QUICK))
    stages.evaluate(params)
    gpus(capability=(5, 0))
    assert export(params.folder, "tv-2k-1", tmp_path / "out") == "tv-2k-1"
