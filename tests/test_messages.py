"""Settings that a command cannot use, or that are known to do harm, are named."""

import shutil
import warnings

import pytest

import nbutils
from nbutils.cli import main
from nbutils.methods.catalogue import find_method
from nbutils.model.tokens import load_encoder
from nbutils.presets import load_params
from nbutils.runs import construction
from nbutils.runs.checks import check_study

STARTER = ["--set", "data=starter"]


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("name", ["limit", "model", "tokenizer"])
def test_an_argument_given_as_a_setting_gets_a_message(tiny_model, capsys, name):
    assert main(["audit", tiny_model(), "--set", f"{name}=5"]) == 1
    assert f"--set cannot change '{name}'" in capsys.readouterr().err


@pytest.mark.parametrize("command", ["audit", "evaluate"])
def test_benchmarks_can_be_named_in_a_setting(tiny_model, capsys, command):
    assert main([command, tiny_model(), *STARTER, "--set", "evaluation.benchmarks=gest"]) == 0
    assert "wikitext" not in capsys.readouterr().out


def test_a_model_under_outputs_can_be_audited(tiny_model):
    shutil.copytree(tiny_model(), "outputs/mine")
    assert main(["audit", "outputs/mine", *STARTER, "--benchmarks", "gest"]) == 0


@pytest.mark.parametrize(
    "name", ["generation.max_new_tokens", "seed", "evaluation.tone_prompts", "dpo.steps"]
)
def test_an_audit_names_a_setting_that_it_does_not_use(tiny_model, name):
    settings = {"benchmarks": "gest", "data": "starter", "evaluation.gest_sentences": 32}
    with pytest.warns(UserWarning, match=f"^This audit does not use {name}.$"):
        nbutils.audit(tiny_model(), **settings, **{name: 5})


def test_a_study_names_the_settings_of_what_is_switched_off():
    used = {"methods": ["dpo"], "dpo": {"steps": 2}, "seed": 1, "evaluation.task_rows": 2}
    with warnings.catch_warnings(action="error"):
        check_study(load_params(None, used), used)
    unused = used | {"pcgu.k": [10], "evaluation": {"tone_prompts": 3}}
    with pytest.warns(UserWarning, match="does not use pcgu.k, evaluation.tone_prompts.$"):
        check_study(load_params(None, unused), unused)


@pytest.mark.parametrize("method", ["pcgu", "dpo"])
def test_the_default_rates_on_the_default_model_name_a_preset(tiny_model, capsys, method):
    shutil.copytree(tiny_model(), "distilgpt2")
    params = load_params(None, {"model": "distilgpt2"})
    construction.training_tables(params, load_encoder(params), method)
    assert "start from the preset `distilgpt2`" in capsys.readouterr().out
    assert not any(
        find_method(method).warning(load_params(p)) for p in ("distilgpt2", "quickstart")
    )


@pytest.mark.parametrize(
    ("machine", "cause"),
    [
        (((3, 11), "", "x86_64"), ""),
        (((3, 14), "15.1", "arm64"), ""),
        (((3, 15), "", "x86_64"), "Python 3.11 to 3.14"),
        (((3, 12), "14.0", "x86_64"), "Intel Macs"),
        (((3, 12), "13.6", "arm64"), "macOS 14"),
    ],
)
def test_a_machine_with_no_pytorch_is_told_why(machine, cause):
    import check_platform

    found = check_platform.obstacle(*machine)
    assert cause in found and bool(found) == bool(cause)
