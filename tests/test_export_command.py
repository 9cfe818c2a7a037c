"""`unlearn export` on a stored run: its options, its refusals and the folder that it writes."""

import errno
import gc
import os
import shutil
import stat
import weakref
from pathlib import Path

import pytest
import torch
import transformers
from peft import AutoPeftModelForCausalLM
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from nbutils.cli import main
from nbutils.files import read_json, write_json
from nbutils.model import rewrite
from nbutils.model.loading import load_model

STORED = Path(__file__).parent / "released" / "0435dc8"
IDS = torch.tensor([[0, 17, 250, 4, 99, 31]])
OUT, MANIFEST = Path("out"), Path("run/manifest.json")


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    for name in ("run", "model"):
        shutil.copytree(STORED / name, tmp_path / name, ignore=shutil.ignore_patterns("scores"))
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def refused(capsys):
    """The one line with which a command line fails, having changed no file."""

    def run(arguments):
        before = contents(Path())
        capsys.readouterr()
        assert main(["export", *arguments.split()]) == 1
        assert contents(Path()) == before
        (line,) = capsys.readouterr().err.splitlines()
        return line

    return run


def export(arguments):
    assert main(["export", *arguments.split()]) == 0


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def set_strength(scale):
    manifest = read_json(MANIFEST)
    for variant in manifest["stages"]["task_vectors"]["variants"]:
        variant["scale"] = scale
    write_json(MANIFEST, manifest)


@pytest.mark.parametrize("variant", ["tv-2k-0.5", "tv-contrastive", "dpo"])
def test_plain_peft_reads_an_adapter_as_the_variant(variant, monkeypatch, tmp_path):
    export(f"run {variant} out --adapter")
    export(f"run {variant} merged")
    monkeypatch.chdir("run")  # the base model is found from any folder
    adapted = AutoPeftModelForCausalLM.from_pretrained(str(tmp_path / "out"))
    merged = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    torch.testing.assert_close(adapted(IDS).logits, merged(IDS).logits)
    assert "library_name: peft" in (tmp_path / "out/README.md").read_text("utf-8")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("pcgu out --adapter", "a dense edit"),
        ("base out --adapter", "the base model itself"),
        ("dpo out --dtype int8", "float32, bfloat16, float16"),
        ("dpo model/out", "never written to"),
        ("dpo run/results.csv --force", "results.csv is a file"),
        ("dpo run/results.csv/out", "results.csv is a file"),
    ],
)
def test_bad_requests_are_refused(refused, arguments, message):
    assert message in refused(f"run {arguments}")


@pytest.mark.parametrize("variant", ["base", "dpo"])
def test_another_model_is_refused(refused, variant):
    export("run tv-2k-1 other")
    assert "other files than this run's base" in refused(f"run {variant} out --model other")


@pytest.mark.parametrize(("scale", "warned"), [(-1e-3, True), (-100, False)])
def test_an_edit_lost_to_rounding_is_said_and_noted_in_the_card(capsys, scale, warned):
    set_strength(scale)
    export("run tv-2k-1 out --dtype bf16")
    for text in capsys.readouterr().out, (OUT / "README.md").read_text("utf-8"):
        assert "scored again" in text and ("Warning: rounding to bfloat16" in text) == warned
    assert {t.dtype for t in load_file(OUT / "model.safetensors").values()} == {torch.bfloat16}


def test_weights_that_overflow_are_not_exported(refused):
    set_strength(1e12)
    assert "not finite" in refused("run tv-2k-1 out --dtype float16")


def test_files_that_do_not_give_the_scores_are_not_exported(refused, monkeypatch):
    monkeypatch.setattr(rewrite, "_edited", lambda network, stored: [])
    assert "not the variant" in refused("run tv-2k-1 out")


def test_one_model_is_in_memory_at_a_time(monkeypatch):
    def load(params):
        gc.collect()
        assert all(weight() is None for weight in loaded)
        lm = load_model(params)
        loaded.append(weakref.ref(next(lm.network.parameters())))
        return lm

    loaded = []
    monkeypatch.setattr("nbutils.commands.export.load_model", load)
    export("run dpo out")
    assert len(loaded) == 2


def test_a_run_without_its_tables_is_checked_all_the_same(capsys):
    shutil.rmtree("run/data")
    export("run dpo out")
    assert "scored again" in capsys.readouterr().out


@pytest.mark.parametrize("lists_files", [True, False])
def test_force_keeps_the_users_files_and_the_run(lists_files):
    export("run dpo out")
    if not lists_files:
        write_json(OUT / "bias_unlearning.json", {"variant": "dpo"})
    for folder in "run", "model":
        shutil.move(folder, OUT)
    for name in "notes.txt", "mine.safetensors", "model.gguf":
        (OUT / name).write_text("mine")
    exported = {OUT / path.name for path in (STORED / "model").iterdir()}
    exported |= {OUT / "README.md", OUT / "bias_unlearning.json"}
    kept = {path: data for path, data in contents(OUT).items() if path not in exported}
    export("out/run tv-2k-1 out --force --adapter --model out/model")
    assert kept.items() <= contents(OUT).items()
    assert {path.name for path in contents(OUT).keys() - kept.keys()} == {
        "README.md",
        "bias_unlearning.json",
        "adapter_config.json",
        "adapter_model.safetensors",
    }


def test_force_overwrites_no_file_of_the_users_and_none_outside(refused):
    export("run dpo out --adapter")
    (OUT / "config.json").write_text("mine")
    assert "config.json is not from an export" in refused("run dpo out --force")
    (OUT / "config.json").unlink()
    marker = read_json(OUT / "bias_unlearning.json")
    marker["files"].append("../run/results.csv")
    write_json(OUT / "bias_unlearning.json", marker)
    export("run dpo out --force")
    assert Path("run/results.csv").exists()


def test_force_never_replaces_the_base_model(refused):
    export("run base out")
    assert "never written to" in refused("run dpo out --force --model out")
    Path("model/model.safetensors").unlink()
    Path("model/model.safetensors").symlink_to((OUT / "model.safetensors").resolve())
    assert "never written to" in refused("run dpo out --force")


@pytest.mark.parametrize(
    ("destination", "error"),
    [("out", SafetensorError("No space")), ("new", OSError(errno.ENOSPC, "No space"))],
)
def test_a_failed_write_is_one_message_and_loses_nothing(refused, monkeypatch, destination, error):
    def fail(tensors, path, metadata):
        save_file(tensors, path)
        raise error

    export("run dpo out")
    monkeypatch.setattr(rewrite, "save_file", fail)
    assert "No space" in refused(f"run tv-2k-1 {destination} --force")


@pytest.mark.skipif(os.name == "nt", reason="Windows has no umask")
@pytest.mark.parametrize(("umask", "mode"), [(0o002, 0o664), (0o027, 0o640)])
def test_the_umask_decides_the_modes(umask, mode):
    Path("model/tokenizer.json").chmod(0o400)
    before = os.umask(umask)
    try:
        export("run dpo out")
    finally:
        os.umask(before)
    assert {stat.S_IMODE(path.stat().st_mode) for path in OUT.iterdir()} == {mode}


def test_a_run_folder_runs_no_plug_in_and_no_task():
    Path("mine.py").write_text("open('ran', 'w').close()\ndef docs(rows): return rows\n")
    Path("task.yaml").write_text("task: mine\nprocess_docs: !function mine.docs\n")
    manifest = read_json(MANIFEST)
    manifest["parameters"] |= {"plugins": ["mine.py"], "methods": ["mine"], "mine": {"rate": 1}}
    manifest["parameters"]["evaluation"]["benchmarks"].append("task.yaml")
    write_json(MANIFEST, manifest)
    export("run dpo out")
    assert main(["report", "run"]) == 0
    assert not Path("ran").exists()
