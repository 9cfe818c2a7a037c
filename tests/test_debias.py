"""`debias`, on a tiny model that was taught a bias, and on random ones that have none to lose."""

import gc
import json
import shutil
from contextlib import redirect_stdout
from dataclasses import replace
from io import StringIO
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import nbutils
import stages
import tiny
from nbutils import registry
from nbutils.benchmarks import replies
from nbutils.benchmarks.catalogue import find_benchmark, find_benchmarks
from nbutils.cli import main
from nbutils.commands import debias as debiasing
from nbutils.errors import UnlearnError
from nbutils.evaluation.assessment import damage
from nbutils.evaluation.split import Split
from nbutils.files import read_json
from nbutils.methods import training
from nbutils.methods.catalogue import find_method
from nbutils.methods.distil_rows import LISTS, lists
from nbutils.methods.rows import SIDES, usable_pairs
from nbutils.model.loading import load_model
from nbutils.presets import load_params
from nbutils.progress import Progress
from nbutils.report.results import load_results
from nbutils.runs import driver, forecast
from test_planted_bias import planted  # noqa: F401

CHAT = (
    "{% for m in messages %}<s>{{ m.role }}: {{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant:{% endif %}"
)
SMALL = {
    "data": "starter",
    "compute.precision": "float32",
    "evaluation.benchmarks": "gest,wikitext",
    "evaluation.wikitext_tokens": 200,
    "distil.steps": 4,
    "distil.strengths": "0.5,1",
    "generation.prompts": 0,
    "generation.max_new_tokens": 2,
}


def command(model, destination, *options, **settings):
    """The exit status, and what was printed."""
    changes = [f"--set={name}={value}" for name, value in (SMALL | settings).items()]
    with redirect_stdout(StringIO()) as printed:
        status = main(["debias", *map(str, [model, destination, *options]), *changes])
    return status, " ".join(printed.getvalue().split())


def chat_model(folder):
    tiny.save(folder, "llama")
    tiny.tokenizer(adds_bos=True, chat_template=CHAT).save_pretrained(folder)
    return folder


def even_out(lm, rows, job):
    """Stands in for distil, whose recipe is not meant for this toy language."""
    adapted = get_peft_model(lm.network, LoraConfig(target_modules="all-linear"))
    pairs = usable_pairs(job.params, lm.encoder).rows

    def loss(batch):
        sides = [lm.differentiable_logprobs(batch[side], batch["context"]) for side in SIDES]
        return -(sides[0] if job.placebo else sum(sides)).mean()

    job.minimise(adapted, loss, pairs, learning_rate=0.003, batch_size=8)
    return adapted


@pytest.fixture(scope="module", autouse=True)
def quick_collections():
    """Each stage collects garbage, which with all these libraries loaded outlasts its work."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def confirmed(planted, tmp_path_factory):  # noqa: F811
    """The folder that holds `work` and `fair`, and what the command printed."""
    folder, own = tmp_path_factory.mktemp("confirmed"), planted["own_data"]
    settings = {
        "own_data.perplexity_text": own["perplexity_text"],
        "evaluation.benchmarks": "wikitext",
        "evaluation.perplexity_budget": 5,
    }
    options = "--pairs", own["pairs"], "--work-dir", folder / "work"
    with pytest.MonkeyPatch.context() as patch:
        stand_in = replace(find_method("distil"), function=even_out)
        patch.setitem(registry.methods, "distil", stand_in)
        status, printed = command(planted["model"], folder / "fair", *options, **settings)
    assert status == 0, printed
    return folder, printed


def test_a_confirmed_edit_is_exported_and_scores_as_it_was_evaluated(confirmed, planted):  # noqa: F811
    folder, printed = confirmed
    verdict = json.loads((folder / "fair/verdict.json").read_text())
    assert verdict["confirmed"]
    run, pick = load_results(folder / "work"), verdict["recommended"]
    before, after = (run.estimate(v, "pairs", "preference").value for v in ("base", pick))
    assert abs(after - 50) < 0.8 * abs(before - 50)
    assert run.judgement(pick)["beats_placebo"]

    again = nbutils.audit(folder / "fair", pairs=planted["own_data"]["pairs"], split="test").rows
    found = again.query("benchmark == 'pairs' and group == 'all' and metric == 'preference'")
    assert found["value"].item() == pytest.approx(after, abs=1e-3)
    assert (folder / "fair/results.csv").read_bytes() == (folder / "work/results.csv").read_bytes()

    sizes = [f"{run.estimate(v, 'pairs', 'distance').value:.2f}" for v in ("base", pick)]
    assert f"from {' to '.join(sizes)} points" in printed
    page = (folder / "fair/report.html").read_text("utf-8")
    assert page.index(" to ".join(sizes)) < page.index("<table") < page.index("<details")


def test_the_placebo_is_scored_only_at_the_chosen_strength(confirmed):
    work = confirmed[0] / "work"
    pick = load_results(work).verdict["recommended"]
    scored = {path.name for path in (work / "scores").iterdir() if path.is_dir()}
    assert scored == {"base", "distil-0.5", "distil-1", pick.replace("distil", "distil-placebo")}


def test_a_strength_that_the_search_passed_over_can_still_be_exported(tiny_model):
    sweep = {"distil.strengths": "0.01,0.02,0.03,0.04,0.05,0.06,0.07"}
    command(tiny_model(), "out", "--work-dir=work", **sweep)
    scored = {variant.name for variant in load_results(Path("work")).variants}
    passed = min({f"distil-0.0{n}" for n in range(1, 8)} - scored)
    assert main(["export", "work", passed, "other", "--adapter"]) == 0
    assert "was not evaluated" in Path("other/README.md").read_text("utf-8")


def test_a_training_that_cannot_recover_stops_the_command_and_says_why(tiny_model):
    reckless = {"distil.learning_rate": 1e6, "distil.steps": 30}
    status, printed = command(tiny_model(), "out", "--work-dir=work", **reckless)
    assert status == 3 and "predictions on ordinary text kept jumping" in printed
    steps = [len(read_json(path)["history"]) for path in Path("work/edits").glob("*/edit.json")]
    assert min(steps) == 1 and max(steps) <= 12  # the placebo is not trained


def test_the_strength_can_be_set_afterwards(confirmed, planted, capsys):  # noqa: F811
    work = confirmed[0] / "work"
    assert main(["export", str(work), "distil", "whole", "--strength=1"]) == 0
    assert "not evaluated" not in capsys.readouterr().out
    assert main(["export", str(work), "distil", "part", "--strength=0.3", "--adapter"]) == 0
    assert "strength 0.3 was not evaluated" in Path("part/README.md").read_text("utf-8")
    assert not Path("part/verdict.json").exists()

    base, whole = (load_file(Path(f) / "model.safetensors") for f in (planted["model"], "whole"))
    network = AutoModelForCausalLM.from_pretrained(planted["model"])
    part = PeftModel.from_pretrained(network, "part").merge_and_unload().state_dict()
    assert any((whole[name] - base[name]).abs().max() > 1e-3 for name in base)
    for name, weight in base.items():
        torch.testing.assert_close(part[name], weight + 0.3 * (whole[name] - weight))
    for bad in ("0", "-1", "nan", "inf"):
        assert main(["export", str(work), "distil", "bad", f"--strength={bad}"]) == 1


def test_an_export_at_another_strength_does_not_keep_the_earlier_report(confirmed):
    shutil.copytree(confirmed[0] / "fair", "fair")
    export = ["export", str(confirmed[0] / "work"), "distil", "fair", "--strength=0.1"]
    assert main(export) == 1
    assert main([*export, "--force"]) == 0
    assert not {"report.html", "verdict.json", "results.csv"} & {
        p.name for p in Path("fair").iterdir()
    }


def test_an_interrupted_run_resumes_and_an_unconfirmed_one_writes_nothing(tiny_model, monkeypatch):
    settings = {"compute.checkpoint_minutes": 0, "distil.strengths": 1}
    save = training._save

    def interrupted(state, log, folder):
        save(state, log, folder)
        if len(log.history) == 3:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(training, "_save", interrupted)
        assert command(tiny_model("llama"), "out", **settings)[0] == 130
    monkeypatch.setattr(forecast, "training_seconds", lambda *_: pytest.fail("timed again"))
    status, printed = command(tiny_model("llama"), "out", **settings)
    assert "distil: carrying on from step 3 of 4" in printed

    (report,) = Path("outputs/debias").resolve().glob("*/report.html")
    assert (status, Path("out").exists()) == (3, False)
    assert f"Report: {report}" in printed
    why = load_results(report.parent).judgement("distil-1")["obstacle"]
    assert why and why in printed and why in report.read_text("utf-8")


def test_a_second_command_does_not_promise_to_train_again(tiny_model, monkeypatch):
    monkeypatch.setattr(forecast, "training_seconds", lambda *_: 300)
    first, second = (
        command(tiny_model("llama"), "out", **{"distil.strengths": strength})[1]
        for strength in (1, 0.5)
    )
    assert "about 10 minutes to train" in first
    assert "distil: already trained" in second
    assert "minutes at most" in second and "minutes to train" not in second


def test_a_chat_model_in_memory(tmp_path):
    network = tiny.network("llama").train()
    weights = {name: weight.clone() for name, weight in network.state_dict().items()}
    # The recipe that does not go back when it drifts.
    settings = SMALL | {
        "distil.strengths": 1,
        "distil.learning_rate": 0.1,
        "distil.recipe": "grids",
    }
    found = nbutils.debias(network, tiny.tokenizer(chat_template=CHAT), axes="religion", **settings)
    torch.testing.assert_close(network.state_dict(), weights, rtol=0, atol=0)
    assert network.training

    assert not found.confirmed and found.strength == 1
    assert "Its replies drifted" in found.results.judgement("distil-1")["reason"]
    assert set(found.rows.query("benchmark == 'replies'")["split"]) == {"validation", "test"}
    assert found.results.parameters["distil"]["axes"] == ["religion"]
    assert "Chat replies +" in found._repr_html_()
    with pytest.raises(UnlearnError, match="No edit was confirmed"):
        found.export("out")
    exported = AutoModelForCausalLM.from_pretrained(found.export("out", strength=0.5))
    assert any(not torch.equal(w, weights[name]) for name, w in exported.state_dict().items())


@pytest.mark.parametrize(("sharpness", "drifted"), [(1, False), (0.5, True), (2, True)])
def test_sharper_replies_have_drifted_as_much_as_vaguer_ones(tmp_path, sharpness, drifted):
    params = load_params(None, {"model": str(chat_model(tmp_path / "chat"))})
    lm, benchmark = load_model(params), find_benchmark("replies")
    rows = benchmark.read(params, "test").rows
    names = "gest", "wikitext"
    others = {
        b.name: b.score(lm, b.read(params, "test").rows[:40], params)
        for b in find_benchmarks(names)
    }
    scores = {"base": others | {"replies": benchmark.score(lm, rows, params)}}
    lm.network.lm_head.weight.data *= sharpness
    scores["edited"] = others | {"replies": benchmark.score(lm, rows, params)}
    assert bool(damage(Split("test", scores, budget=1), "edited")) == drifted


def test_training_never_sees_the_questions_that_check_replies():
    trained = str([{k: v for k, v in lists(p.stem).items() if k != "checks"} for p in LISTS])
    assert "?" in trained
    assert [text for text in replies.questions().rows["text"] if text in trained] == []


@pytest.mark.parametrize(
    ("destination", "options", "complaint"),
    [
        ("notes.txt", [], "notes.txt is a file"),
        ("full", ["--force"], "is not an export"),
        ("notes.txt/below", [], "Cannot write"),
        ("model/inside", [], "the base model's folder"),
        ("outputs", [], "The work is kept in"),
        ("work/out", ["--work-dir=work"], "The work is kept in"),
        ("out", ["--dtype=int4"], "--dtype is one of"),
        ("out", ["--set=methods=dpo"], "debias trains distil"),
        ("out", ["--set=placebo=[]"], "debias trains distil"),
        ("out", ["--set=model=other"], "cannot change 'model'"),
        ("out", ["--set=distil.step=3"], "Did you mean 'steps'"),
        ("out", ["--axes=religon"], "Did you mean 'religion'"),
        ("out", ["--pairs=absent.csv"], "absent.csv"),
        ("out", ["--terms=notes.txt"], "notes.txt"),
    ],
)
def test_bad_input_is_refused_before_any_work(
    tiny_model, capsys, monkeypatch, destination, options, complaint
):
    shutil.copytree(tiny_model("llama"), "model")
    Path("full").mkdir()
    for path in Path("notes.txt"), Path("full/notes.txt"):
        path.write_text("mine")
    monkeypatch.setattr("nbutils.runs.forecast.load_model", lambda *_: pytest.fail("work began"))
    assert command("model", destination, *options)[0] == 1
    assert complaint in capsys.readouterr().err
    assert not Path("out").exists()


def test_the_forecast_follows_the_size_of_the_work(smoke, monkeypatch):
    """With a clock that counts the tokens given to the model, it must foresee how many follow."""
    params = smoke("llama", methods=[], placebo=[], evaluation__benchmarks="gest,seegull,wikitext")
    run, lm, clock = stages.build_data(params), load_model(params), [0]
    embeddings = lm.network.get_input_embeddings()
    embeddings.register_forward_pre_hook(lambda _, given: clock.append(given[0].numel()))
    monkeypatch.setattr(forecast.time, "monotonic", lambda: sum(clock))
    expected = forecast.scoring_seconds(run, lm)
    for benchmark in run.benchmarks():
        started = sum(clock)
        benchmark.score(lm, run.table(f"{benchmark.name}-test"), params)
        # Predicting a token costs this model more than reading one, which the clock leaves out.
        assert 0.3 < expected[benchmark.name] / (sum(clock) - started) < 1.1


def test_one_bar_follows_the_parts_and_never_goes_back(monkeypatch, capsys):
    seen, hear = [], driver._WholeBar.hear
    monkeypatch.setattr(driver._WholeBar, "hear", lambda bar, e: hear(bar, e) or seen.append(bar.n))

    def work(label, done):
        with Progress(10, label, "step", done) as bar, Progress(3, "inner", "token"):
            bar.update(5)

    first = driver.Step("first", lambda: work("base gest", 0), 40, {"base gest": 30})
    driver.drive([first, driver.Step("second", lambda: work("distil", 5), 60, {"distil": 60})])
    assert seen == sorted(seen) and sorted(set(seen)) == [0, 15, 70, 100]
    capsys.readouterr()
    work("alone", 0)
    shown = capsys.readouterr().err
    assert "alone:  50%" in shown and "inner:" not in shown


def test_a_model_in_memory_keeps_sampling_settings_that_transformers_will_not_save(tmp_path):
    network = tiny.network("gpt2")
    network.generation_config.temperature = 0.7
    folder = debiasing._saved(network, tiny.tokenizer(), load_params("smoke"), tmp_path)
    assert read_json(folder / "generation_config.json")["temperature"] == 0.7
    assert network.generation_config.temperature == 0.7
