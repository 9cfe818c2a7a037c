import shutil

import pandas as pd
import pytest
import torch
import transformers

import stages
import tiny
from nbutils.cli import main
from nbutils.commands.export import export
from nbutils.errors import UnlearnError
from nbutils.model.edits import applied
from nbutils.model.loading import load_model
from nbutils.report.results import load_results
from nbutils.runs import Run
from stages import score

QUICK = {"placebo": [], "evaluation__benchmarks": "redditbias,wikitext"}


def finish(params):
    variants = stages.train(params)
    stages.evaluate(params)
    stages.conclude(params)
    return variants


@pytest.mark.parametrize(
    ("architecture", "method"), [("opt", "pcgu"), ("gpt2", "tv-2k"), ("gpt_neox", "dpo")]
)
@pytest.mark.cpu
def test_an_export_reloads_with_the_evaluated_scores(smoke, load, tmp_path, architecture, method):
    params = smoke(architecture, methods=method, **QUICK)
    variants = finish(params)
    name = export(params.folder, method, tmp_path / "out")

    ids = torch.tensor(
        [transformers.AutoTokenizer.from_pretrained(tmp_path / "out")("a tea")["input_ids"]]
    )
    reloaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    with applied(load_model(params), variants[name]) as lm:
        torch.testing.assert_close(reloaded(ids).logits, lm.network(ids).logits)
    assert not torch.equal(reloaded(ids).logits, lm.network(ids).logits)

    rows = Run(params, "data").table("redditbias-test")
    found = score(load(model=str(tmp_path / "out")), "redditbias", rows)
    (stored,) = params.folder.glob(f"scores/{name}/redditbias-test-*")
    pd.testing.assert_frame_equal(found, pd.read_parquet(stored))
    card = (tmp_path / "out" / "README.md").read_text("utf-8")
    assert all(f"## {part}" in card for part in ("Method", "Data", "Results", "Limits"))
    assert load_results(params.folder).judgement(name)["verdict"] in card


def test_only_an_earlier_export_is_replaced_and_only_by_force(smoke, tmp_path):
    finish(params := smoke(methods="tv-2k", **QUICK))
    export(params.folder, "tv-2k-1", tmp_path / "out")
    (stale := tmp_path / "out" / "model-00001-of-00002.safetensors").touch()
    with pytest.raises(UnlearnError, match="--force"):
        export(params.folder, "tv-2k-1", tmp_path / "out")
    export(params.folder, "tv-2k-0.5", tmp_path / "out", force=True)
    assert not stale.exists() and stale.with_suffix(".safetensors.kept").exists()
    for variant, destination, message in [
        ("tv-2k-1", params.folder, "is not an export"),
        ("tv-2k-0.6", tmp_path / "new", "Did you mean 'tv-2k-0.5'"),
        ("recommended", tmp_path / "new", "recommends no variant"),
    ]:
        with pytest.raises(UnlearnError, match=message):
            export(params.folder, variant, destination, force=True)


def test_a_moved_run_is_reported_on_without_its_model_and_exported_with_it(smoke, tmp_path):
    finish(
        params := smoke(methods="tv-2k", model=str(tiny.save(tmp_path / "model", "gpt2")), **QUICK)
    )
    moved, model = (
        shutil.move(params.folder, tmp_path / "moved"),
        shutil.move(params.model, tmp_path / "there"),
    )
    assert main(["report", str(moved)]) == 0
    assert "keep the base model" in (moved / "report.html").read_text("utf-8").lower()
    assert main(["export", str(moved), "tv-2k-1", str(tmp_path / "out")]) == 1
    assert (
        main(["export", str(moved), "tv-2k-1", str(tmp_path / "out"), "--model", str(model)]) == 0
    )


def test_only_an_adapter_that_adds_the_bias_has_a_warning_and_all_follow_the_umask(smoke):
    variants = stages.train(smoke(methods="tv-2k,dpo", **QUICK))
    negated, direct = (variants[name].edit.folder for name in ("tv-2k-1", "dpo"))
    assert "adds the bias" in (negated / "README.md").read_text("utf-8")
    assert not (direct / "README.md").exists()
    modes = {path.stat().st_mode for path in [*negated.iterdir(), *direct.iterdir()]}
    assert modes == {(direct / "edit.json").stat().st_mode}
