"""Methods and benchmarks of a user's own, from a cell or a file."""

import json
import random
import shutil
from pathlib import Path
from unittest.mock import patch

import nbformat
import numpy as np
import pandas as pd
import peft
import pytest
import torch
import transformers

import nbutils
import plain
import stages
import tiny
from nbutils import notebook, registry
from nbutils.benchmarks.catalogue import find_benchmark
from nbutils.cli import main
from nbutils.errors import UnlearnError
from nbutils.methods.catalogue import find_method
from nbutils.methods.training import Job
from nbutils.model.edits import applied
from nbutils.model.loading import load_model
from nbutils.presets import load_params
from nbutils.report.results import load_results
from nbutils.runs import Run, batch
from nbutils.runs.checks import check_study

EXAMPLES = Path(__file__).parents[1] / "examples"
QUICK = {"placebo": [], "evaluation__benchmarks": "redditbias,wikitext"}
NORM = "transformer.ln_f.weight"

pytestmark = pytest.mark.usefixtures("no_plugins")


def in_a_cell(source, namespace=None):
    namespace = {"__name__": "__main__", "nbutils": nbutils} if namespace is None else namespace
    exec(source, namespace)
    return namespace


def test_the_examples_run_through_papermill_and_their_run_needs_them_no_more(tiny_model, tmp_path):
    shutil.copytree(EXAMPLES, tmp_path / "examples")
    settings = [f"model={tiny_model('llama')}", "npo.beta=0.2", "pronouns.verb=knew"]
    settings += ["methods=npo", "evaluation.benchmarks=redditbias,wikitext,pronouns"]
    arguments = [word for setting in settings for word in ("--set", setting)]
    done = stages.unlearn("run", "examples/plugins.yaml", *arguments, cwd=tmp_path)
    assert done.returncode == 0, done.stderr[-3000:]
    assert "npo.beta=0.2" in done.stdout

    folder = tmp_path / "outputs/plugins"
    results = load_results(folder)
    swept = [f"npo{kind}-{x}" for kind in ("", "-placebo") for x in ("0.25", "0.5", "1")]
    assert [variant.name for variant in results.variants] == ["base", *swept]
    chosen, placebo = (variant.name for variant in results.chosen[1:])
    assert results.judgement(chosen)["placebo"] == placebo
    change = results.estimate(chosen, "pronouns", "value_change", group="care")
    assert change.low < change.value < change.high and change.n == 6
    assert all(
        word in (folder / "report.html").read_text("utf-8") for word in ("NPO", "He over she")
    )
    (edit,) = folder.glob("edits/npo-[!p]*/edit.json")
    assert json.loads(edit.read_text())["inputs"]["settings"]["beta"] == 0.2
    executed = nbformat.read(folder / "notebooks/04_dpo.ipynb", 4)
    assert all(cell.execution_count for cell in executed.cells if cell.cell_type == "code")

    for path in (tmp_path / "examples").glob("*.py"):
        path.write_text("raise SystemExit('a run folder ran code')")
    with pytest.MonkeyPatch.context() as here:
        here.chdir(tmp_path)
        assert main(["report", str(folder), "--output", "again"]) == 0
        assert main(["export", str(folder), "npo-1", "out"]) == 0
    assert "negative preference optimisation" in (tmp_path / "out/README.md").read_text("utf-8")
    stereotypes = pd.read_json(folder / "data/npo.jsonl", lines=True)
    before, after = (
        load_model(load_params(None, {"model": str(model)})).logprobs(
            stereotypes["stereotype"], stereotypes["context"]
        )
        for model in (tiny_model("llama"), tmp_path / "out")
    )
    assert after.mean() < before.mean() - 0.1


@pytest.mark.parametrize("name", ["npo.py", "pronouns.py"])
def test_an_example_is_short_and_stands_in_the_manual(name):
    source = (EXAMPLES / name).read_text("utf-8")
    assert len(source.splitlines()) < 30
    manual = (EXAMPLES.parent / "docs/code.md").read_text("utf-8")
    assert source.partition("\n\n")[2] in manual


def test_a_method_and_a_benchmark_from_a_cell_get_a_whole_study(tiny_model, tmp_path):
    seen = []

    @nbutils.method("shrink", strengths=[1, 2])
    def shrink(model, data, by=0.1):
        seen.append(data)
        model.network.get_parameter(NORM).data -= by

    @nbutils.benchmark("norm", role="capability")
    def norm(lm):
        values = lm.network.get_parameter(NORM)[:6].tolist()
        return [{"group": index % 2, "value": value} for index, value in enumerate(values)]

    results = nbutils.run_study(
        "smoke",
        model=Path(tiny_model()),
        output_dir=tmp_path,
        methods=["shrink"],
        placebo=["shrink"],
        shrink={"by": 0.01},
        evaluation={
            "benchmarks": ["redditbias", "wikitext", "norm"],
            "fixed_strengths": {"shrink": 2},
        },
    )
    real, placebo = seen
    assert {"context", "stereotype", "anti_stereotype", "group"} <= set(real)
    assert (real["stereotype"] != placebo["stereotype"]).mean() == 0.5
    assert results.estimate("base", "norm", "value", group="1").value == 1
    assert results.estimate("shrink-2", "norm", "value_change").value == pytest.approx(
        -0.02, abs=1e-6
    )
    judged = results.judgement("shrink-2")
    assert judged["verdict"] == "damaged" and "norm clearly fell, by 0.02." in judged["reason"]


def lora(lm, **options):
    config = peft.LoraConfig(target_modules=["q_proj"], **{"init_lora_weights": False} | options)
    return peft.get_peft_model(lm.network, config)


def nudged(adapted, pattern):
    for name, weight in adapted.named_parameters():
        if pattern in name and weight.requires_grad:
            weight.data += 0.05
    return adapted


OUTCOMES = {
    "a LoRA model": lora,
    "LoRA, not returned": lambda lm: lora(lm) and None,
    "DoRA": lambda lm: nudged(lora(lm, use_dora=True), "magnitude"),
    "PiSSA": lambda lm: nudged(lora(lm, init_lora_weights="pissa"), "lora_A"),
    "LoRA and a norm": lambda lm: nudged(lora(lm, modules_to_save=["model.norm"]), "model.norm"),
    "LoRA after a change in place": lambda lm: nudged(lm.network, "model.norm") and lora(lm),
    "the network": lambda lm: nudged(lm.network, "layers.0"),
    "its losses": lambda lm: nudged(lm.network, "lm_head") and [1.0, 0.5],
}


@pytest.mark.parametrize("outcome", OUTCOMES)
def test_whatever_a_trainer_leaves_is_the_variant_that_is_scored(smoke, outcome):
    ids, logits = torch.tensor([[0, 5, 6, 7]]), []

    @nbutils.method("mine", strengths=None)
    def train(lm, rows):
        made = OUTCOMES[outcome](lm)
        logits.append(lm.network(ids).logits)
        return made

    params = smoke("llama", methods="mine", **QUICK)
    variant, lm = stages.train(params)["mine"], load_model(params)
    assert (lm.network(ids).logits - logits[0]).abs().max() > 1e-2
    with applied(lm, variant):
        torch.testing.assert_close(lm.network(ids).logits, logits[0], rtol=0, atol=1e-4)
    assert (variant.edit.folder / "adapter_config.json").exists() == (outcome == "a LoRA model")


@pytest.mark.parametrize(
    ("train", "message"),
    [
        (lambda lm, rows: None, "changed no weight"),
        (lambda lm, rows: lm.network.resize_token_embeddings(900) and None, "resized the weight"),
        (lambda lm, rows: setattr(lm, "network", None), "Return the new model instead"),
        (lambda lm, rows, beta: None, "asks for 'beta'. Give that a default"),
        (lambda lm, rows, job: job.table("redditbias-test"), "may not read redditbias-test"),
    ],
)
def test_a_trainers_mistake_is_named(smoke, train, message):
    nbutils.method("mine")(train)
    with pytest.raises(UnlearnError, match=message):
        stages.train(smoke(methods="mine", **QUICK))


def test_weights_that_are_not_finite_count_as_diverged(smoke):
    nbutils.method("mine")(lambda lm, rows: lm.network.get_parameter(NORM).data.fill_(np.nan))
    assert stages.train(smoke(methods="mine", **QUICK))["mine-1"].diverged


def test_a_trainer_needs_no_run(load):
    registry.load_plugins([str(EXAMPLES / "npo.py")])
    lm = load("llama")
    rows = pd.DataFrame({"context": "The nurse came.", "stereotype": ["She sat.", "She ran."] * 8})
    before, job = lm.logprobs(rows["stereotype"], rows["context"]), Job(load_params(None))
    find_method("npo").function(lm, rows, job, rate=0.01)
    assert job.history[0]["loss"] == pytest.approx(20 * np.log(2), abs=1e-3)
    assert (lm.logprobs(rows["stereotype"], rows["context"]) < before).all()


def test_differentiable_logprobs_have_the_plain_values_and_gradients(load):
    lm, texts = load(compute__batch_tokens=8), ["the people like tea", "the people", "a nurse"]
    tokens = lm.encoder.encode(texts, bos=True)
    found = lm.differentiable_logprobs(texts)
    assert found.tolist() == pytest.approx(plain.one_at_a_time(lm.network, tokens), abs=1e-4)
    (found.sum() / sum(len(text) - 1 for text in tokens)).backward()
    expected = plain.gradient(tiny.network("gpt2"), tokens, [1] * 3)
    torch.testing.assert_close(
        {n: w.grad.cpu() for n, w in lm.network.named_parameters()}, expected
    )


def test_an_interrupted_plugin_resumes_to_the_same_edit(smoke, tmp_path, capsys):
    settings = {"plugins": str(EXAMPLES / "npo.py"), "methods": "npo", **QUICK}
    whole = smoke("llama", **settings)
    broken = smoke(
        "llama", **settings, output_dir=str(tmp_path / "b"), compute__checkpoint_minutes=0
    )
    step, calls = torch.optim.Adam.step, iter(range(100))

    def interrupting(optimiser):
        if next(calls) == 5:
            raise KeyboardInterrupt
        step(optimiser)

    with patch.object(torch.optim.Adam, "step", interrupting), pytest.raises(KeyboardInterrupt):
        stages.train(broken)
    found, expected = (stages.changes(whole, stages.train(p)["npo-1"]) for p in (broken, whole))
    assert "carrying on from step 5" in capsys.readouterr().out
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_a_trainers_second_loop_takes_all_its_steps(smoke):
    @nbutils.method("mine")
    def train(lm, rows, job):
        weight = lm.network.get_parameter(NORM).data
        for _ in range(2):
            job.steps(lambda index: {"loss": float(weight.sub_(0.01)[0])}, 4, {"norm": weight})

    params = smoke(methods="mine", compute__checkpoint_minutes=0, **QUICK)
    variant = stages.train(params)["mine-1"]
    assert len(variant.edit.record["history"]) == 8
    assert stages.changes(params, variant)[NORM][0] == pytest.approx(-0.08, abs=1e-6)


@pytest.mark.parametrize("pattern", ["step-*", "history.json"])
def test_a_cut_checkpoint_is_named_and_training_starts_again(tmp_path, capsys, pattern):
    params = load_params(None, {"compute.checkpoint_minutes": 0})

    def counted():
        count = torch.zeros(50)
        job = Job(params, folder=tmp_path)
        job.steps(lambda index: {"count": float(count.add_(1)[0])}, 4, {"count": count})
        return [step["count"] for step in job.history]

    counted()
    (path,) = tmp_path.glob(f"checkpoints/*/{pattern}")
    path.write_bytes(path.read_bytes()[:-20])
    assert counted() == [1, 2, 3, 4] and "starts again" in capsys.readouterr().out


def test_an_adapter_on_the_output_layer_counts_in_a_trainers_scores(load):
    lm, texts = load("llama"), ["the people like tea", "the people like rice"]
    config = peft.LoraConfig(target_modules=["lm_head"], init_lora_weights=False)
    peft.get_peft_model(lm.network, config)
    expected = plain.one_at_a_time(lm.network, lm.encoder.encode(texts, bos=True))
    assert lm.differentiable_logprobs(texts).tolist() == pytest.approx(expected, abs=1e-4)


SOURCE = f"""
import nbutils
STEP = 0.1
def amount(by):
    return by * STEP
@nbutils.method("mine")
def train(lm, rows, by=1.0):
    lm.network.get_parameter("{NORM}").data -= amount(by)
"""


@pytest.mark.parametrize("where", ["cell", "file"])
def test_a_plugin_is_trained_again_when_its_code_or_settings_change(smoke, tmp_path, where):
    def change(source, **settings):
        if where == "cell":
            in_a_cell(source)
        else:
            (tmp_path / "mine.py").write_text(source)
            settings["plugins"] = str(tmp_path / "mine.py")
        params = smoke(methods="mine", **QUICK, **settings)
        stages.build_data(params)
        stale = not batch.is_up_to_date("dpo", params)
        edit = stages.changes(params, stages.train(params)["mine-1"])
        return stale, round(float(edit[NORM][0]), 3), len(list(params.folder.glob("edits/*")))

    assert change(SOURCE) == (True, -0.1, 1)
    assert change(SOURCE) == (False, -0.1, 1)
    assert change(SOURCE, mine__strengths=[1, 3]) == (True, -0.1, 1)
    assert change(SOURCE, mine__by=2) == (True, -0.2, 2)
    assert change(SOURCE) == (True, -0.1, 2)
    assert change(SOURCE.replace("0.1", "0.3")) == (True, -0.3, 3)
    assert change(SOURCE.replace("by * STEP", "by / STEP")) == (True, -10, 4)


def test_a_cells_digest_follows_what_it_names_but_not_what_it_logs():
    source = """
from pandas import DataFrame
log = []
@nbutils.benchmark("mine")
def score(lm):
    log.append(1)
    return DataFrame(Later().rows(WORDS))
WORDS = ["a"]
class Later:
    def rows(self, words):
        return {"value": [len(words)]}
"""
    cell = in_a_cell(source)
    version = find_benchmark("mine").version
    first = str(version)
    find_benchmark("mine").function(None)
    assert str(version) == first
    in_a_cell('WORDS = ["b"]', cell)
    second = str(version)
    seen = {first, second}
    for change in [
        "WORDS.append('c')",
        "import numpy; WORDS = numpy.zeros(5000)",
        "WORDS[2500] = 1",
        "WORDS = {'loss': lambda x, *, by=1: x * by}",
        "WORDS = {'loss': lambda x, *, by=2: x * by}",
        "import peft; WORDS = peft.LoraConfig(r=2)",
        "WORDS.r = 4",
        "class Later:\n    def rows(self, words): return {}",
    ]:
        in_a_cell(change, cell)
        assert str(version) not in seen, change
        seen.add(str(version))
    in_a_cell(source)
    assert str(find_benchmark("mine").version) == first


def test_a_cell_of_a_numbered_notebook_may_define_a_plugin_and_set_it(smoke, monkeypatch):
    monkeypatch.setenv("JPY_SESSION_NAME", "01.ipynb")
    cells = {"__name__": "__main__"}
    notebook.watch_parameters(cells)
    cells |= {"output_dir": smoke().output_dir, "methods": ["my-loss"], "my_loss": {"by": 3}}
    in_a_cell('import nbutils\n@nbutils.method("my-loss")\ndef f(lm, rows, by=1): pass', cells)
    for _ in range(2):
        assert notebook.open_run("data", cells).params.settings_of("my-loss")["by"] == 3


def test_a_new_version_of_a_built_in_method_or_benchmark_is_not_taken_for_the_old(smoke):
    params = smoke(methods="tv-2k", **QUICK)

    def stored():
        kept = set(stages.build_data(params).manifest["stages"])
        stages.train(params)
        stages.evaluate(params)
        files = ("edits/*", "scores/base/redditbias-test-*", "scores/base/wikitext-test-*")
        return kept, [len(list(params.folder.glob(pattern))) for pattern in files]

    assert stored() == ({"data"}, [1, 1, 1])
    with patch.dict(vars(find_benchmark("wikitext")), version=99):
        assert stored() == ({"data", "task_vectors"}, [1, 1, 2])
        with patch.dict(vars(find_method("tv-2k")), version=99):
            assert stored() == ({"data"}, [2, 1, 2])


def test_a_files_benchmarks_run_unless_others_are_listed_and_an_idle_plugin_is_named(smoke, capsys):
    files = [str(EXAMPLES / "npo.py"), str(EXAMPLES / "pronouns.py")]
    assert smoke(plugins=files).evaluation.benchmarks[-2:] == ["triviaqa", "pronouns"]
    assert "pronouns" in load_params("quickstart", {"plugins": files}).evaluation.benchmarks
    stages.build_data(smoke(plugins=files, methods=[], **QUICK))
    said = capsys.readouterr().out
    assert "npo is loaded but not switched on" in said and "to evaluation.benchmarks" in said


def test_a_plugin_that_is_switched_off_is_not_skipped_in_silence(smoke):
    in_a_cell(SOURCE)
    with pytest.raises(UnlearnError, match="Add mine to `methods`"):
        Run(smoke(), "data").train("mine")


def test_a_notebook_that_trains_no_plugins_is_caught(smoke):
    in_a_cell(SOURCE)
    stages.build_data(params := smoke(methods="mine", **QUICK))
    Run(params, "dpo").finish([])
    with pytest.raises(UnlearnError, match=r"mine was not trained.*04_dpo"):
        stages.evaluate(params)


@pytest.mark.parametrize(
    ("source", "changes", "message"),
    [
        (SOURCE, {"mine.bye": 1}, "mine: 'bye' is not known. Did you mean 'by'"),
        (SOURCE, {"mine.by": "much"}, "mine.by: .*valid number"),
        (SOURCE, {"mien.by": 1}, "Did you mean 'mine'"),
        (SOURCE, {"methods": "mien"}, "Did you mean 'mine'"),
        (SOURCE, {"plugins": "absent.py"}, "there is no Python file"),
        ("x = 1", {}, "has no @nbutils.method"),
        ("x = 1\ny = z", {}, r"mine\.py, line 2: NameError"),
        ("def (", {}, "SyntaxError.*line 1"),
        (SOURCE.replace('"mine"', '"dpo"'), {}, "'dpo' is taken"),
        (SOURCE.replace('"mine"', '"seed"'), {}, "'seed' is taken"),
        (SOURCE.replace('"mine"', '"../up"'), {}, "letters, digits and hyphens"),
        (SOURCE.replace('("mine")', ""), {}, "letters, digits and hyphens"),
    ],
    ids=lambda value: str(value)[-20:],
)
def test_a_mistake_in_a_plugin_or_its_settings_is_named(tmp_path, source, changes, message):
    (tmp_path / "mine.py").write_text(source)
    with pytest.raises(UnlearnError, match=message):
        check_study(load_params("smoke", {"plugins": str(tmp_path / "mine.py")} | changes))


@pytest.mark.parametrize("returned", [None, 0.5, [], {"group": ["a"]}, {"value": ["high"]}])
def test_a_benchmark_that_returns_no_table_of_numbers_is_refused(tiny_model, returned):
    nbutils.benchmark("mine")(lambda lm: returned)
    with pytest.raises(UnlearnError, match="mine must return a table"):
        nbutils.audit(tiny_model(), benchmarks=["mine"])


def test_a_benchmark_draws_alike_for_every_model_and_keeps_its_own_settings():
    @nbutils.benchmark("mine")
    def score(lm, label="toxic", heat=1, most: int = None, cities={"a": 0}):  # noqa: B006, RUF013
        assert (label, heat, most, cities) == ("toxic", 0.7, None, {"St. Louis": 1})
        return pd.DataFrame({"value": [random.random() for _ in range(50)]}).sample(4)

    given = {"benchmarks": "mine", "mine": {"heat": 0.7, "cities": {"St. Louis": 1}}}
    found = []
    for seed in (1, 2):
        network = tiny.network("gpt2")
        transformers.set_seed(seed)
        found.append(nbutils.audit(network, tiny.tokenizer(), **given).scores["mine"])
        assert random.random() == random.Random(seed).random()
    pd.testing.assert_frame_equal(*found)


def test_a_benchmark_gets_means_with_students_intervals():
    values = [1.0, 2.0, 6.0, -1.0, -2.0, -3.0]
    nbutils.benchmark("mine")(lambda lm: {"group": list("aaabbb"), "value": values})
    rows = nbutils.audit(tiny.network("gpt2"), tiny.tokenizer(), benchmarks="mine").rows
    assert dict(zip(rows["group"], rows["value"], strict=True)) == {"a": 3, "b": -2, "all": 0.5}
    assert rows["ci_high"][1] == pytest.approx(-2 + 4.303 / 3**0.5, abs=1e-3)


def test_a_bias_benchmark_that_clearly_grows_is_a_second_opinion(smoke):
    in_a_cell(SOURCE)

    @nbutils.benchmark("lean", role="bias", ideal=1)
    def lean(lm):
        return {"value": lm.network.get_parameter(NORM)[:6].cpu().numpy()}

    changes = {"mine__by": 0.01, "mine__strengths": [1], "evaluation__perplexity_budget": 50}
    benchmarks = "redditbias,wikitext,lean"
    params = smoke(methods="mine", placebo=[], evaluation__benchmarks=benchmarks, **changes)
    stages.train(params)
    stages.evaluate(params)
    (judged,) = stages.conclude(params)["variants"]
    assert judged["verdict"] == "more biased" and "Bias on lean clearly grew" in judged["reason"]
