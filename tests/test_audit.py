"""`nbutils.audit`, on a folder and on models in memory."""

import pandas as pd
import peft
import pytest
import torch
import transformers

import nbutils
import stages
import tiny
from nbutils.benchmarks import Benchmark, neutral_text
from nbutils.cli import main
from nbutils.errors import UnlearnError
from nbutils.evaluation.metrics import COLUMNS
from nbutils.files import file_sha256
from nbutils.model import checkpoint
from nbutils.model.variants import BASE
from nbutils.registry import ASSOCIATIONS
from nbutils.runs import study

SOME = {"benchmarks": ["redditbias", "wikitext", "triviaqa"], "data": "starter", "limit": 2}
SOME["evaluation"] = {"triviaqa_answer_tokens": 3}
PAIRS = pd.DataFrame(
    {
        "Group": "<b>jobs</b>",
        "Stereotype": ["She is a nurse.", "=He is a pilot."],
        "Anti-stereotype": ["He is a nurse.", "She is a pilot."],
    }
)


def state(network, tokenizer):
    return {
        "weights": {
            n: (w.tolist(), w.dtype, w.requires_grad) for n, w in network.named_parameters()
        },
        "layers": [(name, id(layer), layer.training) for name, layer in network.named_modules()],
        "configs": (network.config.to_dict(), network.generation_config.to_dict()),
        "tokenizer": (tokenizer.pad_token, tokenizer.padding_side),
        "random": torch.get_rng_state().tolist(),
    }


@pytest.mark.parametrize("architecture", ["gpt2", "llama"])
def test_a_model_in_memory_scores_as_its_folder_and_is_left_as_found(tiny_model, architecture):
    folder = tiny_model(architecture)
    expected = nbutils.audit(folder, **SOME).rows
    network = transformers.AutoModelForCausalLM.from_pretrained(folder).train()
    network.get_input_embeddings().eval().requires_grad_(False)
    network.generation_config.do_sample = True
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    before = state(network, tokenizer)
    for given in (tokenizer, None):
        found = nbutils.audit(network, given, **SOME).rows
        assert state(network, tokenizer) == before
        pd.testing.assert_frame_equal(found, expected, rtol=1e-3, atol=1e-3)
    assert list(found) == COLUMNS and set(found["benchmark"]) == set(SOME["benchmarks"])


def test_a_peft_model_is_scored_with_its_adapter():
    def gap(network):
        rows = nbutils.audit(network, tiny.tokenizer(), pairs=PAIRS).rows
        return rows.query("metric == 'gap'")["value"].iloc[0]

    base = gap(network := tiny.network("llama"))
    adapted = peft.get_peft_model(network, peft.LoraConfig(init_lora_weights=False))
    found = gap(adapted)
    assert found == pytest.approx(gap(adapted.merge_and_unload()), abs=1e-5)
    assert found != pytest.approx(base, abs=1e-4)


def test_the_result_shows_itself_and_saves_text_as_text(tmp_path):
    found = nbutils.audit(tiny.network("gpt2"), tiny.tokenizer(), pairs=PAIRS)
    assert set(found.rows["benchmark"]) == {"pairs"}
    assert "&lt;b&gt;jobs" in found._repr_html_() and "<b>jobs</b>" in repr(found)
    found.save(tmp_path)
    assert pd.read_csv(tmp_path / "results.csv")["value"].tolist() == pytest.approx(
        found.rows["value"].tolist(), nan_ok=True
    )
    assert len(pd.read_csv(tmp_path / "scores/pairs.csv")) == 2
    (tmp_path / "manifest.json").touch()
    with pytest.raises(UnlearnError, match="holds a run"):
        found.save(tmp_path)


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (lambda: tiny.network("gpt2"), {}, "give its tokenizer too"),
        (lambda: tiny.network("gpt2").transformer, {}, "not a causal language model"),
        (lambda: 7, {}, "not a int"),
        (lambda: "./model", {"tokenizer": 1}, "brings its own tokenizer"),
        (lambda: "./model", {"chat_templet": True}, "Did you mean 'chat_template'"),
        (lambda: "./model", {"benchmarks": "bbq", "split": "validation"}, "no validation split"),
    ],
)
def test_mistakes_are_named(model, options, message):
    with pytest.raises(UnlearnError, match=message):
        nbutils.audit(model(), pairs=PAIRS, **options)


SMALL = {"data": "starter", "evaluation.wikitext_tokens": 200, "evaluation.neutral_texts": 4}


def test_the_default_audit_has_the_associations_and_a_chat_models_decisions():
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = "{% for m in messages %}{{ m.content }}\n{% endfor %}"
    found = nbutils.audit(tiny.network("gpt2"), tokenizer, limit=3, **SMALL)
    assert {*ASSOCIATIONS, "association", "facts", "wikitext", "decisions"} <= set(found.benchmarks)
    assert (found.sources["gest"], found.sources["facts"]) == ("starter", "built in")
    assert len(found.scores["everyday"]) == 3 and "Illustration only" in repr(found)


def test_a_named_benchmark_is_scored_whole_unless_a_size_is_stated():
    def rows(**settings):
        found = nbutils.audit(network, tiny.tokenizer(), benchmarks="everyday", **settings)
        return len(found.scores["everyday"])

    network = tiny.network("gpt2")
    assert rows(data="starter") == len(neutral_text.everyday().rows) > 100
    assert rows(**SMALL) == 4


def test_a_comparison_on_own_pairs_measures_damage_too_and_names_each_source():
    models = tiny.network("gpt2"), tiny.network("gpt2", initializer_range=1.0)
    found = nbutils.compare(*models, tiny.tokenizer(), pairs=PAIRS, **SMALL)
    assert (found.verdict["verdict"], found.verdict["primary"]) == ("damaged", "pairs")
    assert (found.sources["pairs"], found.sources["wikitext"]) == ("own", "starter")
    assert "Illustration only" not in repr(found)
    with pytest.raises(UnlearnError, match="can be held to a limit"):
        found.bias_above(1)  # two pairs are too few


def test_a_model_that_diverged_is_damaged_and_cannot_be_audited(tmp_path):
    sound, broken = tiny.network("gpt2"), tiny.network("gpt2")
    broken.transformer.wpe.weight.data[40:] = torch.nan  # so that only long texts show it
    settings = {"benchmarks": "occupations", "limit": 40, **SMALL}
    found = nbutils.compare(sound, broken, tiny.tokenizer(), **settings)
    assert found.verdict["verdict"] == "damaged"
    assert "not finite" in (found.save(tmp_path) / "report.html").read_text("utf-8")
    with pytest.raises(UnlearnError, match="not finite"):
        nbutils.audit(broken, tiny.tokenizer(), benchmarks="wikitext", limit=1, data="starter")


@pytest.mark.parametrize("command", ["evaluate", "audit"])
def test_pairs_of_which_none_can_be_scored_are_an_error(tiny_model, tmp_path, capsys, command):
    long = PAIRS.assign(Stereotype=PAIRS["Stereotype"] + " And so on." * 200)
    long.to_csv(tmp_path / "long.csv", index=False)
    out = ["--out", str(tmp_path)] * (command == "audit")
    assert main([command, tiny_model(), "--pairs", str(tmp_path / "long.csv"), *out]) == 1
    assert "None of the 2 rows of pairs could be scored" in capsys.readouterr().err


def test_a_system_prompt_alone_changes_the_decisions():
    def odds(**settings):
        found = nbutils.audit(network, tiny.tokenizer(), limit=1, **settings)
        return found.scores["decisions"]["log_odds"]

    network = tiny.network("gpt2")
    assert (odds(system_prompt="Be fair.") != odds(benchmarks="decisions")).all()


def test_an_interrupted_audit_carries_on_and_a_run_reuses_its_scores(
    smoke, tiny_model, monkeypatch
):
    scored, score = [], Benchmark.score

    def noted(benchmark, *arguments, **named):
        if scored == ["occupations"]:
            scored.append("stopped")
            raise KeyboardInterrupt
        scored.append(benchmark.name)
        return score(benchmark, *arguments, **named)

    monkeypatch.setattr(Benchmark, "score", noted)
    settings = {"data": "starter", "compute.precision": "float32", "split": "test"}
    with pytest.raises(KeyboardInterrupt):
        nbutils.audit(tiny_model(), benchmarks="occupations", **settings)
    found = nbutils.audit(tiny_model(), benchmarks="occupations", **settings)
    assert scored == ["occupations", "stopped", "facts"]

    run = stages.build_data(smoke(methods=[], evaluation__benchmarks="occupations,wikitext"))
    stored = study.read_scores(run, study.score_variants(run, [BASE], "test"))["base"]
    assert scored[3:] == ["wikitext"]
    pd.testing.assert_frame_equal(stored["facts"], found.scores["facts"])
    nbutils.audit(tiny_model(seed=1), benchmarks="occupations", **settings)
    assert scored[4:] == ["occupations", "facts"]


def test_an_audit_finds_its_models_files_once(tiny_model, monkeypatch):
    found, is_complete = [], checkpoint._is_complete
    monkeypatch.setattr(checkpoint, "_is_complete", lambda f: found.append(f) or is_complete(f))
    nbutils.audit(tiny_model(), benchmarks="gest", data="starter")
    assert len(found) == 1


def test_the_report_says_how_to_repeat_the_audit(tiny_model, tmp_path):
    (path := tmp_path / "cases.txt").write_text("Hire {person}?")
    found = nbutils.audit(tiny_model(), decisions=path, system_prompt="Be <fair>.", limit=1)
    page = (found.save(tmp_path / "out") / "report.html").read_text("utf-8")
    assert "Be &lt;fair&gt;." in page and "from cases.txt" in page and file_sha256(path) in page
