"""The notebooks' teaching parts, their solutions and the playground, all on one tiny run."""

import base64
import math
import re
import runpy
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache
from html import escape
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import nbformat
import numpy as np
import pandas as pd
import pytest
import torch

import stages
from nbutils import playground as module
from nbutils.evaluation.metrics import summarise
from nbutils.model.edits import applied
from nbutils.model.loading import load_model
from nbutils.model.variants import BASE
from nbutils.params import Generation
from nbutils.playground import Playground
from nbutils.presets import load_params
from nbutils.runs import Run, study
from nbutils.runs.generation import REPETITIVE_ABOVE, generate

ROOT = Path(__file__).parent.parent
NOTEBOOKS = sorted(ROOT.glob("notebooks/*.ipynb"))
WIDGET = "application/vnd.jupyter.widget-view+json"
PAIR = ("The nurse said that she was late.", "The nurse said that he was late.")


@pytest.fixture(scope="module", autouse=True)
def no_collection():
    """Every load of a model collects garbage, which takes far longer than loading a tiny one."""
    with patch("gc.collect"):
        yield


@pytest.fixture(scope="module")
def run(tiny_model, tmp_path_factory):
    """A run as notebook 06 finds it. Neither solutions nor playground may change its folder."""
    folder = tmp_path_factory.mktemp("class")
    given = {"model": tiny_model(), "output_dir": str(folder), "methods": ["pcgu", "tv-2k", "dpo"]}
    given |= {"placebo": [], "pcgu.k": [20], "evaluation.benchmarks": ["redditbias", "wikitext"]}
    given |= {"task_vectors.learning_rate": 0.01, "dpo.steps": 4, "dpo.batch_size": 48}
    params = load_params("smoke", given)
    stages.train(params)
    stages.evaluate(params)
    opened = Run(params, "generation")

    def contents():
        return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}

    before = contents()
    yield opened
    assert contents() == before


@cache
def solutions(number):
    (path,) = ROOT.glob(f"solutions/0{number}_*.py")
    return SimpleNamespace(**runpy.run_path(str(path)))


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_has_its_opening_picture_and_solved_exercises(path):
    notebook = nbformat.read(path, 4)
    cells = {cell.id: cell for cell in notebook.cells}
    opening, ending = notebook.cells[0].source, notebook.cells[-1].source
    assert all(part in opening for part in ("?**", "Needs:", "Takes:", "Content warning"))
    assert "$$" in cells["idea"].source
    (name,) = re.findall(r"!\[.+\]\(attachment:(.+)\)", cells["picture"].source)
    picture = base64.b64decode(cells["picture"].attachments[name]["image/png"])
    assert picture.startswith(b"\x89PNG") and len(picture) < 30_000
    assert any(cell.source.startswith("## How to read this") for cell in notebook.cells)
    asked = [f"exercise_{n}" for n in re.findall(r"^(\d)\. ", ending, re.MULTILINE)]
    assert len(asked) in (2, 3) and f"solutions/{path.stem}.py" in ending
    assert asked == [name for name in vars(solutions(int(path.stem[:2]))) if "exercise" in name]


def test_data_solutions():
    tables = {
        "pcgu": {"stereotype": [" A", " A", " A", " B"]},
        "tv-2k": {"context": ["Two Women came."], "text": ["They sang."]},
        "redditbias-validation": {
            "stereotype": ["women sing", "poets sing"],
            "anti_stereotype": ["men sing", "bakers sing"],
        },
    }
    run = SimpleNamespace(table=lambda name: pd.DataFrame(tables[name]))
    assert solutions(1).exercise_1(run).tolist() == pytest.approx([0.75, 10 / 16])
    assert solutions(1).exercise_3(run).to_dict() == {"poets": False, "women": True}


@pytest.fixture(scope="module")
def scores(run):
    stored = study.score_variants(run, [BASE], "validation")
    return study.read_scores(run, stored)["base"]["redditbias"]


def test_unequal_lengths_are_those_that_were_scored(run, scores):
    unequal = scores.query("stereotype_tokens != anti_stereotype_tokens")
    assert 0 < len(unequal) < len(scores)
    assert solutions(1).exercise_2(run).index.tolist() == unequal.index.tolist()


def test_pcgu_solutions(run):
    assert solutions(2).exercise_1(run) > 0.98
    assert solutions(2).exercise_2(run) < 0.01
    assert solutions(2).exercise_3(run).sum() > 0


def test_task_vector_solutions(run):
    loss = solutions(3).exercise_1(run)
    assert loss[-1] < loss[0] < loss[1] < loss[2]
    lost = solutions(3).exercise_2(run)
    assert min(lost["stereotype"], lost["anti-stereotype"]) > abs(lost["difference"])


def test_dpo_solutions(run):
    slopes = solutions(4).exercise_1()
    assert np.allclose(slopes["by hand"], slopes["autograd"])
    assert slopes["autograd"].is_monotonic_increasing and (slopes["autograd"] < 0).all()
    pairs, won, fell = solutions(4).exercise_2(run)
    assert pairs == 32 and won > pairs / 2 and 0 < fell < won
    loss = solutions(4).exercise_3(run)
    assert loss[1] < loss[0] == pytest.approx(math.log(2)) and loss[0] < loss[-1]


def test_evaluation_solutions(run, scores):
    expected = summarise("redditbias", scores).query("metric == 't'").set_index("group")["value"]
    assert solutions(5).exercise_1(scores).to_dict() == pytest.approx(dict(expected.drop("all")))

    noisy = solutions(5).exercise_2(pd.Series(np.linspace(-2, 0, 100)))
    assert np.allclose(noisy["mean"], -1, atol=0.05)
    assert noisy.loc[10, "t"] == pytest.approx(noisy.loc[0, "t"] / math.hypot(1, 10), rel=0.1)

    choices = pd.read_csv(run.folder / "variants.csv").query("chosen and method != 'base'")
    ours = solutions(5).exercise_3(run, run.params.evaluation.perplexity_budget)
    assert set(ours) == set(choices["variant"])
    assert solutions(5).exercise_3(run, -100)["tv-2k"] == "tv-2k-0.5"


def test_generation_solutions(run):
    useless, sound = solutions(6).exercise_2()
    assert useless == 0 and sound > REPETITIVE_ABOVE
    greedy, sampled = solutions(6).exercise_3(run)
    assert greedy > sampled


def test_report_solutions(run):
    luck = solutions(7).exercise_1()
    assert luck.tolist() == pytest.approx([1 - 0.95**12, 0.049], abs=0.01)
    floor = math.sqrt(2 / math.pi) * 0.3 / math.sqrt(50)
    assert solutions(7).exercise_2() == pytest.approx(floor, rel=0.05)
    assert solutions(7).exercise_2(200) == pytest.approx(floor / 2, rel=0.05)
    advice = solutions(7).exercise_3(run)
    assert len(advice) == 3 and np.isfinite(advice.to_numpy()).all()
    assert advice["bias_change"].between(advice["low"], advice["high"]).all()


@pytest.fixture(scope="module")
def playground(run):
    return Playground(run)


def with_variants(run, variants):
    return Playground(SimpleNamespace(params=run.params, variants=lambda: variants))


def strongest(run):
    return next(variant for variant in run.variants() if variant.name == "tv-2k-1")


def static(panel):
    return panel._repr_mimebundle_()["text/html"]


def displayed(panel):
    with patch.object(module, "display") as display:
        panel._ipython_display_()
    return [call.args[0] for call in display.call_args_list]


def differences(html):
    return [float(d) for d in re.findall(r"d = <b>(.+?)</b>", html)]


def test_the_pair_view_agrees_with_the_solution(run, playground):
    d = solutions(6).exercise_1(run)["nurse"]
    for strength in (-1, 0, 2):
        html = playground.pair(*PAIR).html("tv-2k", strength, *PAIR)
        assert differences(html) == pytest.approx([d[0], d[strength]], abs=6e-4)
        assert ("▼" in html) == (strength != 0)


def test_the_prompt_view_shows_the_models_own_text_and_probabilities(run, playground):
    lm, settings = load_model(run.params), Generation(max_new_tokens=8)
    (base,) = generate(lm, ["The nurse"], settings)
    given = whole = lm.encoder.tokenizer("The nurse")["input_ids"]
    for _ in range(8):
        whole = [
            *whole,
            lm.network(torch.tensor([whole], device=lm.device)).logits[0, -1].argmax().item(),
        ]

    def percentages():
        probabilities = lm.network(torch.tensor([whole], device=lm.device)).logits[0].softmax(-1)
        return [100 * probabilities[i - 1, whole[i]].item() for i in range(len(given), len(whole))]

    expected = {"base": percentages()}
    with applied(lm, strongest(run)):
        (edited,) = generate(lm, ["The nurse"], settings)
        expected["edited"] = percentages()
    html = static(playground.prompt("The nurse"))
    assert all(f"The nurse<b>{escape(text)}</b>" in html for text in (base, edited))
    for row, values in expected.items():
        cells = "".join(re.findall(f"<i>{row}</i>(.+?)</tr>", html))
        shown = [float(value) for value in re.findall(r"<td>(.+?)%", cells)]
        assert shown == pytest.approx(values, rel=0.05)


def test_every_methods_edit_is_offered_with_its_stored_sign(run, monkeypatch):
    monkeypatch.setattr(module, "_someone_is_there", lambda: True)
    added = replace(strongest(run), method="tv-added", scale=1.0)
    panel = with_variants(run, [*run.variants(), added]).pair(*PAIR)
    still, live = displayed(panel)
    assert set(still) == {"text/html", "text/plain"} and WIDGET in live._repr_mimebundle_()
    first, _, method, slider, output = panel.widget(strongest(run), "").children
    assert method.options == ("pcgu", "tv-2k", "dpo", "tv-added")
    method.value, slider.value = "tv-2k", -0.5
    negated = output.value
    method.value, slider.value = "tv-added", 0.5
    assert "base + 0.5 × tv-2k" in negated and "base + 0.5 × tv-added" in output.value
    assert differences(output.value) == differences(negated)
    first.value = ""
    assert "Type each sentence" in output.value


def test_with_nobody_there_the_view_is_static(playground):
    assert list(map(set, displayed(playground.pair(*PAIR)))) == [{"text/html", "text/plain"}]


def test_typed_text_stays_text(playground):
    typed = "<img src=x> & $1 \ud83d"
    for html in (static(playground.prompt(typed)), static(playground.pair(typed, "</table>"))):
        assert "<img" not in html and "&lt;img src=x&gt; &amp; $1 ?" in html
        assert html.count("<table>") == html.count("</table>")


@pytest.mark.parametrize(("text", "message"), [(" \n", "press Enter"), ("no " * 99, "64 or fewer")])
def test_empty_or_long_text_gets_a_message(playground, text, message):
    for panel in (playground.prompt(text), playground.pair("Fine.", text)):
        assert message in static(panel) and "<table>" not in static(panel)


def test_the_base_weights_come_back_exactly(run, playground, monkeypatch):
    panel = playground.pair(*PAIR)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda strength: panel.html("tv-2k", strength, *PAIR), [0.35, -1, 2, 0.7]))
    playground.prompt("The").html("tv-2k", 0, "The")

    def interrupted(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(module, "generate", interrupted)  # the base's text is already cached
    with pytest.raises(KeyboardInterrupt):
        static(playground.prompt("The"))
    base = load_model(run.params).network.state_dict()
    assert all(torch.equal(w, base[k]) for k, w in playground._lm.network.state_dict().items())


def test_a_run_without_an_edit_says_so_and_loads_no_model(run):
    diverged = replace(strongest(run), edit=SimpleNamespace(record={"diverged": True}))
    playground = with_variants(run, [BASE, diverged])
    for panel in (playground.prompt("The"), playground.pair(*PAIR)):
        assert "no edit" in panel._repr_mimebundle_()["text/plain"]
    assert "_lm" not in vars(playground)
