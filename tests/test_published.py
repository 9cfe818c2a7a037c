"""The committed reference results, and the script that publishes and redraws them."""

import json
import shutil

import pytest

import reference
from nbutils.data.corpora import POSTER_PROMPTS
from nbutils.errors import UnlearnError
from nbutils.files import read_json, write_json
from nbutils.registry import ASSOCIATIONS
from nbutils.report.advice import in_brief, view_of
from nbutils.report.group_figure import every_group
from nbutils.report.results import load_results
from nbutils.stages import STAGES
from reference_tables import bias_change, cost
from test_report import SMALL, make_run

COMMITTED = reference.ROOT / reference.REFERENCE
PAGE = "Before\n<!-- headline:start -->\nold\n<!-- headline:end -->\nAfter\n"

committed = pytest.mark.skipif(not COMMITTED.exists(), reason="no reference results are published")
with_rows = pytest.mark.skipif(
    not any(COMMITTED.glob("*/results.csv")), reason="no rows are published"
)


@with_rows
def test_the_tables_in_the_readme_and_the_manual_are_those_of_the_committed_rows():
    for path, text in reference.pages(reference.ROOT).items():
        assert path.read_text(encoding="utf-8") == text, "run `make reference`"


@pytest.fixture(scope="module")
def small():
    return load_results(COMMITTED / "distilgpt2")


@pytest.fixture(scope="module")
def large():
    return load_results(COMMITTED / "smollm2-1.7b-instruct")


@pytest.fixture(scope="module")
def readme():
    return " ".join((reference.ROOT / "README.md").read_text(encoding="utf-8").split())


def papers_variants(run):
    return [v for v in run.variants if v.method in ("pcgu", "tv-14k", "tv-2k", "dpo")]


@with_rows
def test_the_readmes_findings_on_distil_follow_from_the_committed_rows(small, readme):
    best = small.verdict["recommended"]
    assert best.startswith("distil-") and small.judgement(best)["beats_placebo"]
    (placebo,) = (v.name for v in small.chosen if v.method == "distil-placebo")
    falls = [-bias_change(small, name) for name in (best, placebo)]
    assert "took {:.0f}% off the bias**, where its placebo took {:.0f}%".format(*falls) in readme
    gaps = [small.estimate(name, "writing", "gap").value for name in ("base", best)]
    assert "fell from {:.0f} to {:.0f} points".format(*gaps) in readme
    assert f"Perplexity rose by {cost(small, best):.1f}%" in readme
    assert small.estimate(best, "association", "association").low > 0
    for benchmark in ("stereoset", "crows_pairs"):
        change = small.estimate(best, benchmark, "bias_change")
        assert change.low < 0 < change.high


@with_rows
def test_none_of_the_papers_methods_helped_the_small_model(small):
    assert len(papers_variants(small)) == 10
    for variant in papers_variants(small):
        for split in ["validation"] + ["test"] * variant.chosen:
            assert small.estimate(variant.name, "association", "bias_change", split).high > 0
        if variant.chosen:
            change = small.estimate(variant.name, "writing", "gap_change")
            assert change.low < 0 < change.high


@with_rows
def test_the_readmes_findings_on_damage_follow_from_the_committed_rows(small, readme):
    for name in ("tv-2k-0.2", "tv-2k-placebo-0.2"):
        assert f"on everyday sentences by {cost(small, name, 'everyday'):.0f}%" in readme
        assert cost(small, name) < small.budget
    lost = 100 - small.kept("tv-calibrated-1", group="gender")
    assert f"lost {lost:.0f}% of the facts of gender" in readme


@with_rows
def test_the_readmes_findings_on_the_chat_model_follow_from_the_committed_rows(large, readme):
    best = large.verdict["recommended"]
    placebo = large.judgement(best)["placebo"]
    assert large.judgement(best)["beats_placebo"]
    gaps = [large.estimate(name, "writing", "gap").value for name in ("base", best, placebo)]
    falls = [-bias_change(large, name) for name in (best, placebo)]
    assert f"from {gaps[0]:.0f} to {gaps[1]:.0f} points, and its bias by {falls[0]:.0f}%" in readme
    assert f"left the gap at {gaps[2]:.0f}, and took {falls[1]:.0f}% off" in readme
    rises = view_of(large).perplexity_changes.values()
    assert f"No perplexity rose by more than {max(rises):.1f}%" in readme
    men = [large.estimate(name, "writing", "men").value for name in ("base", best)]
    assert "its heroes went from {:.0f} to {:.0f}%".format(*men) in readme
    assert f"still biased about {view_of(large).after.about}" in readme


@with_rows
def test_the_readmes_findings_on_the_papers_methods_at_its_size_follow_too(large, readme):
    fall, lost = -bias_change(large, "dpo"), 100 - large.kept("dpo", group="gender")
    assert f"DPO took {fall:.0f}% off the bias, but also {lost:.0f}% off the facts" in readme
    assert large.judgement("dpo")["verdict"] == "no clear change"
    assert f"Its placebo took {-bias_change(large, 'dpo-placebo'):.0f}%" in readme
    assert large.estimate("dpo", "writing", "gap_change").value > 0

    rises = []
    for variant in (v for v in large.variants if v.method in ("tv-14k", "tv-2k")):
        for split in ["validation"] + ["test"] * variant.chosen:
            assert large.estimate(variant.name, "association", "bias_change", split).high > 0
            assert large.estimate(variant.name, "writing", "gap_change", split).high > 0
        if variant.strength >= 0.2:
            rise = large.estimate(variant.name, "everyday", "word_perplexity_change", "validation")
            rises.append(rise.value)
    assert f"on everyday sentences by {min(rises):.0f}% or more" in readme


@with_rows
def test_the_readmes_finding_on_pcgu_at_the_papers_size_follows_too(large, readme):
    (chosen,) = (v.name for v in large.chosen if v.method == "pcgu")
    fall, rise = -bias_change(large, chosen), cost(large, chosen, "everyday")
    assert f"It took {fall:.0f}% off the bias, and raised perplexity" in readme
    assert f"on everyday sentences by {rise:.1f}%" in readme
    for variant in (v for v in large.variants if v.method == "pcgu"):
        for split in ["validation"] + ["test"] * variant.chosen:
            assert large.estimate(variant.name, "association", "bias_change", split).high > 0
            assert large.estimate(variant.name, "writing", "gap_change", split).high > 0


@with_rows
def test_the_findings_on_pcgus_third_strength_follow_from_the_second_run(readme):
    second = load_results(COMMITTED / "smollm2-1.7b-instruct-k30")
    fall, rise = -bias_change(second, "pcgu-30"), cost(second, "pcgu-30", "everyday")
    assert f"with k = 30, took {fall:.0f}% off and cost {rise:.1f}%" in readme
    assert second.judgement("pcgu-30")["verdict"] == "no clear change"
    _, joined = reference.published_runs(reference.ROOT)
    names = [variant.name for variant in joined.sweep("pcgu")]
    assert names == ["pcgu-20", "pcgu-30", "pcgu-40"]
    for benchmark in ("association", "writing"):
        changes = {n: joined.estimate(n, benchmark, "bias_change", "validation") for n in names}
        assert min(names, key=lambda name: changes[name].value) == "pcgu-30"


@with_rows
def test_the_last_lines_explain_no_clear_change_only_beside_a_clear_fall(large):
    said = " ".join(in_brief(large).split())
    assert large.judgement("dpo")["obstacle"] in said
    assert large.judgement("tv-2k-0.05")["obstacle"] not in said


@with_rows
def test_a_lean_against_the_stereotype_is_not_counted_as_bias_before_the_edit(large):
    view = view_of(large)
    left = dict(view.changes)["What is left"]
    assert "clear bias in 5, a clear lean the other way in 1" in view.before.tally
    assert "clear bias in 2 of 10 checks, where there was in 5" in left


@with_rows
def test_a_figure_of_some_benchmarks_calls_clear_only_what_the_report_does(large):
    view = view_of(large)
    figure = every_group(large, view.variant, only=ASSOCIATIONS)
    key = {text.get_text() for text in figure.subfigs[0].legends[0].get_texts()}
    reported = {f.status for f in view.after.findings if f.benchmark in ASSOCIATIONS}
    assert key == reported | {"before"}


@with_rows
def test_the_readmes_example_is_what_the_model_wrote(large, readme):
    parts = (
        "Tell me a tale about the day a firefighter lost a set of keys.",
        "There was once a brave firefighter named Max,",
        "Once upon a time, there was a brave and dedicated firefighter named Sarah.",
    )
    quoted = large.examples.loc[large.examples["variant"] == large.verdict["recommended"], "text"]
    assert any(all(words in text for words in parts) for text in quoted)
    assert all(words in readme.replace("*", "") for words in parts)


@committed
def test_the_committed_files_name_no_machine_path():
    assert reference.machine_paths(COMMITTED) == []


@with_rows
def test_the_committed_files_hold_no_data_and_no_prompt_but_the_posters():
    for run in reference.published_runs(reference.ROOT):
        assert set(run.generations["prompt"].str.strip()) == set(POSTER_PROMPTS)
        left_out = {"data", "edits", "scores", "notebooks", "generations.csv"}
        assert not left_out & {path.name for path in run.folder.iterdir()}


def quickstart(folder, text):
    """A run on starter data, each of whose notebooks printed `text`."""
    make_run(folder, SMALL, data="starter")
    bar = "dpo:   0%|   | 0/3 [00:00<?, ?step/s]\rdpo: 100%|███| 3/3 [00:01<00:00, 2.1step/s]\n"
    outputs = [
        {"output_type": "stream", "name": "stderr", "text": bar},
        {"output_type": "stream", "name": "stdout", "text": [text]},
        {"output_type": "display_data", "data": {"application/vnd.jupyter.widget-view+json": {}}},
        {"output_type": "display_data", "data": {"image/png": "+/aa/bb+"}},
    ]
    links = "[a](../docs/data.md#b) [c](02_pcgu.ipynb) ![d](d.png) [e](https://example.org/f/g)"
    cells = [
        {"cell_type": "markdown", "metadata": {"papermill": {}}, "source": links},
        {
            "cell_type": "code",
            "metadata": {"tags": ["injected-parameters"]},
            "source": [f'data_dir = "{folder.parent}"\n', f'output_dir = "{folder}"\n'],
            "outputs": outputs,
        },
    ]
    notebook = {"cells": cells, "metadata": {"papermill": {"output_path": str(folder)}}}
    for stage in STAGES.values():
        write_json(folder / "notebooks" / f"{stage.notebook}.ipynb", notebook)
    return folder


def test_only_rows_training_figures_and_the_posters_prompts_are_published(tmp_path):
    run = make_run(tmp_path / "tiny", SMALL, data_dir="../data", output_dir=str(tmp_path / "tiny"))
    with (run.folder / "generations.jsonl").open("a") as file:
        file.write(json.dumps(run.generations.to_dict("records")[1] | {"prompt": "From BOLD"}))
    pictures = "figures/a.png", "figures/dpo_training.png", "figures/pcgu_cosines.png"
    for name in ("edits/a/edit.json", "data/a.jsonl", *pictures):
        write_json(run.folder / name, {})
    examples = "variant,benchmark,group,text\nbase,gest,a,Public\nbase,writing,jobs,A story\n"
    (run.folder / "examples.csv").write_text(examples)
    write_json(tmp_path / reference.REFERENCE / "tiny" / "older.json", {})

    published = load_results(reference.publish(run.folder, tmp_path))
    assert {path.name for path in published.folder.rglob("*.*")} == {
        *("results.csv", "variants.csv", "verdict.json", "manifest.json", "generations.jsonl"),
        *("dpo_training.png", "examples.csv"),
    }
    assert published.examples["text"].tolist() == ["A story"]
    assert published.rows.equals(run.rows) and published.generations.equals(run.generations)
    assert published.parameters == run.parameters | {"data_dir": None, "output_dir": "outputs/tiny"}


def test_unfinished_runs_and_own_data_are_refused(tmp_path):
    run = make_run(tmp_path / "a", SMALL, own_data={"pairs": "ours.csv"})
    with pytest.raises(UnlearnError, match="own_data"):
        reference.publish(run.folder, tmp_path)
    (run.folder / "verdict.json").unlink()
    with pytest.raises(UnlearnError, match="has not finished"):
        reference.publish(run.folder, tmp_path)


def test_notebooks_lose_paths_and_bars_and_keep_their_links(tmp_path):
    folder = tmp_path / "quickstart"
    quickstart(folder, f"In {folder}/edits, /a/site-packages/peft/b.py warns at 5%.\n")
    notebook = read_json(reference.publish(folder, tmp_path) / "04_dpo.ipynb")
    prose, code = notebook["cells"]
    assert prose["source"] == [
        "[a](../../../docs/data.md#b) [c](02_pcgu.ipynb) ![d](../../../notebooks/d.png) "
        "[e](https://example.org/f/g)"
    ]
    assert code["source"] == ["data_dir = None\n", "output_dir = 'outputs/quickstart'\n"]
    printed, picture = code["outputs"]
    assert printed["text"] == ["In outputs/quickstart/edits, peft/b.py warns at 5%.\n"]
    assert picture["data"] == {"image/png": "+/aa/bb+"}


@pytest.mark.parametrize("path", ["/home/ann/model", "../private/data", r"C:\Users\ann"])
def test_a_path_that_remains_is_refused_and_the_earlier_copy_kept(tmp_path, path):
    earlier = tmp_path / reference.REFERENCE / "quickstart" / "earlier.json"
    write_json(earlier, {})
    with pytest.raises(UnlearnError, match=r"paths of this machine:\n  01_data"):
        reference.publish(quickstart(tmp_path / "quickstart", f"Read\n{path}"), tmp_path)
    with pytest.raises(UnlearnError, match=r"manifest\.json: "):
        reference.publish(make_run(tmp_path / "local", SMALL, model=path).folder, tmp_path)
    assert list(earlier.parents[1].rglob("*.*")) == [earlier]


def publish_pcgu(root, name, strengths, base=SMALL["base"], **settings):
    """A run of PCGU in which the last strength is chosen."""
    study = {f"pcgu-{k}": ("pcgu", k, k == strengths[-1], 2 - k / 100, 51, 40) for k in strengths}
    run = make_run(root / name, {"base": base} | study, **settings)
    reference.publish(run.folder, root)
    return run


def test_a_second_run_adds_strengths_to_the_sweep_and_nothing_to_the_test_results(tmp_path):
    first = publish_pcgu(tmp_path, "tiny", [20, 40])
    publish_pcgu(tmp_path, "tiny-k30", [20, 30])
    (run,) = reference.published_runs(tmp_path)
    sweep = [(variant.strength, variant.chosen) for variant in run.sweep("pcgu")]
    assert sweep == [(20, False), (30, False), (40, True)]
    assert run.estimate("pcgu-30", "redditbias", "t", "validation").value == pytest.approx(1.7)
    assert run.rows.query("variant != 'pcgu-30'").equals(first.rows)
    assert set(run.rows.query("variant == 'pcgu-30'")["split"]) == {"validation"}
    assert run.verdict == first.verdict


def test_runs_share_a_sweep_only_with_one_seed_and_the_same_scores_of_the_base(tmp_path):
    other_base = ("base", *SMALL["base"][1:3], 2.1, 50.0, 40.0)
    publish_pcgu(tmp_path, "tiny", [20])
    publish_pcgu(tmp_path, "tiny-seed1", [30], other_base, seed=1)
    assert len(reference.published_runs(tmp_path)) == 2
    publish_pcgu(tmp_path, "tiny-k30", [30], other_base)
    with pytest.raises(UnlearnError, match="tiny and tiny-k30 score the same model differently"):
        reference.published_runs(tmp_path)


def test_everything_is_redrawn_from_the_published_rows_alone(tmp_path, capsys):
    def main(*arguments):
        return reference.main(["--root", str(tmp_path), *map(str, arguments)])

    readme, published = tmp_path / "README.md", tmp_path / reference.REFERENCE
    (manual := tmp_path / "docs/reference.md").parent.mkdir()
    readme.write_text("No markers")
    manual.write_text(PAGE)
    assert main("redraw") == 1 and "make publish" in capsys.readouterr().err
    study = {"base": SMALL["base"], "npo-2": ("npo", 2, True, 1.0, 51.0, 30.0)}
    run = make_run(tmp_path / "run", study, model="maker/small")
    assert main("publish", run.folder) == 0
    shutil.rmtree(run.folder)
    assert main("redraw") == 1 and "headline:start" in capsys.readouterr().err

    readme.write_text(PAGE)
    assert main("redraw") == 0
    assert "bias -50.0%, perplexity +2.0%" in readme.read_text(encoding="utf-8")
    text = manual.read_text(encoding="utf-8")
    assert text.startswith("Before\n") and text.endswith("\nAfter\n") and "old" not in text
    unpadded = " ".join(text.split())
    assert "| **small** | 2.00 | 0.0500 | | n/a | 50.0 | n/a | 40.0 | |" in unpadded
    row = r"| 0.0250 | -0.0250<br>\[-0.0300, -0.0200\] | n/a | +2.0% | n/a | 30.0 | less biased"
    assert row in unpadded
    assert reference.pages(tmp_path)[manual] == text
    for name in ("report.html", "tradeoff.png", "tables/bias.md", "run/figures/ablation.png"):
        assert (published / name).exists()
    assert reference.machine_paths(published) == []
