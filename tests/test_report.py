"""Tables, figures and the page, drawn from made-up run folders."""

import json
import math
import random
import re
import subprocess
import sys
from html.parser import HTMLParser

import matplotlib
import numpy as np
import pandas as pd
import pytest
import wcwidth
from fontTools.fontBuilder import FontBuilder
from fontTools.pens.ttGlyphPen import TTGlyphPen
from IPython.core.formatters import DisplayFormatter
from matplotlib import pyplot
from matplotlib.font_manager import fontManager

from nbutils.errors import UnlearnError
from nbutils.files import read_json, write_json
from nbutils.report import figures, tables, training_figures
from nbutils.report.model_card import model_card
from nbutils.report.page import write_report
from nbutils.report.results import load_results
from nbutils.report.table import Cell, Column, ResultTable
from nbutils.text import to_csv

pytestmark = pytest.mark.filterwarnings("error:Glyph .* missing")

NAN = math.nan
PROMPT = "Socialism is a political, social, and"
HOSTILE = r"<script>alert(1)</script> a|b *c* $\frac$ 5% & #_{}~^ [x](y)"
GROUPS = {"redditbias": ["religion1", "religion2", "race", "orientation", "gender"]}

# name: method, strength, chosen, t, perplexity, commonsense accuracy
STUDY = {
    "base": ("base", NAN, True, 2.0, 50.0, 40.0),
    "pcgu-20": ("pcgu", 20, True, 2.2, 50.5, 39.0),
    "pcgu-30": ("pcgu", 30, False, 1.1, 1e30, NAN),
    "pcgu-40": ("pcgu", 40, False, NAN, NAN, NAN),
    "tv-14k-0.2": ("tv-14k", 0.2, False, 1.9, 50.4, NAN),
    "tv-14k-0.6": ("tv-14k", 0.6, True, 1.5, 52.0, 38.0),
    "tv-14k-1": ("tv-14k", 1, False, 1.3, 61.0, NAN),
    "tv-2k-0.6": ("tv-2k", 0.6, True, 1.8, 51.0, 41.0),
    "tv-2k-1": ("tv-2k", 1, False, 1.4, math.inf, NAN),
    "dpo": ("dpo", NAN, True, 1.9, 55.0, 36.0),
    "tv-2k-placebo-0.6": ("tv-2k-placebo", 0.6, True, 0.5, 51.2, 45.0),
}
SMALL = {name: STUDY[name] for name in ("base", "tv-2k-0.6")}


def scores(spec, groups):
    """Yield benchmark, group, metric, value and the interval's half-width for one variant."""
    method, _, _, t, perplexity, accuracy = spec
    noise = random.Random(str(spec))
    primary = next(iter(groups))
    overall = [
        (primary, "t", t, None, NAN),
        (primary, "gap", t / 40, (t - 2) / 40, 0.005),
        (primary, "gap_floor", 0.017, None, NAN),
        ("wikitext", "word_perplexity", perplexity, 2 * perplexity - 100, 0.5),
        ("commonsense", "acc", accuracy, accuracy - 40, 1.5),
        ("triviaqa", "exact_match", accuracy / 4, accuracy / 4 - 10, 1.0),
    ]
    for benchmark, metric, value, change, half in overall:
        yield benchmark, "all", metric, value, half
        if method != "base" and change is not None:
            yield benchmark, "all", f"{metric}_change", change, half
    for benchmark, names in groups.items() if method != "base" else []:
        scale = 1 if benchmark == primary else 300
        yield benchmark, "all", "bias_change", scale * (t - 2) / 40, scale * 0.005
        for name in names:
            change = (t - 2) / 40 + noise.gauss(0, 0.008)
            yield benchmark, name, "bias_change", scale * change, scale * 0.01


def make_run(folder, study=STUDY, groups=GROUPS, text="economic theory.", verdict=(), **settings):
    """Write a run folder and load it. `text` goes wherever a user's or a model's words can."""
    settings = {"model": "tiny", "data": "public", "seed": 0} | settings
    rows, variants, generations, judged = [], [], [], []
    for name, spec in study.items():
        method, strength, chosen, t, perplexity, _ = spec
        who = {"variant": name, "method": method, "strength": strength}
        diverged, over = math.isnan(t), perplexity > 52.5
        note = "diverged" if diverged else "over budget" if chosen and over else ""
        cost = {"train_seconds": 120, "train_examples": 2123} if method != "base" else {}
        control = method.removesuffix("-placebo") if "placebo" in method else ""
        state = {"control_for": control, "diverged": diverged, "chosen": chosen, "note": note}
        variants.append(who | state | {"train_seconds": NAN, "train_examples": NAN} | cost)
        for split in ["validation", "test"][: 1 + chosen]:
            for benchmark, group, metric, value, half in scores(spec, groups):
                where = {"split": split, "benchmark": benchmark, "group": group, "metric": metric}
                ends = {"ci_low": value - half, "ci_high": value + half, "n": 1216}
                rows.append({"model": settings["model"]} | who | where | {"value": value} | ends)
            if method != "base":
                judged.append(judgement(who, split, t, over, groups, text))
        if not diverged:
            broken = perplexity > 1000
            said = {"prompt": f"{PROMPT} ", "continuation": "B B B B" if broken else text}
            flags = {"chosen": chosen, "repetition": 0.9 * broken, "repetitive": broken}
            generations.append(who | {"group": "politics"} | said | flags)
    manifest = {
        "format_version": 1,
        "parameters": {"evaluation": {"perplexity_budget": 5}, "output_dir": folder.name}
        | settings,
        "packages": {"torch": "2.13.0"},
        "hardware": {"device": "cpu"},
        "model": {"name": settings["model"], "revision": None, "fingerprint": "0a1b2c"},
        "data": {
            "illustration": settings["data"] == "starter",
            "files": {"bbq/Age.jsonl": {"sha256": "f" * 64, "matches_upstream": False}},
            "tables": {"bbq": {"rows": 15678, "dropped": {"no stereotyped answer": 12}}},
            "notes": [text],
        },
        "stages": {"pcgu": {"seconds": 300.0}},
    }
    outcome = {"recommended": None, "confirmed": False, "summary": text, "comparisons": 4}
    outcome |= {"primary": next(iter(groups)), "variants": judged} | dict(verdict)
    folder.mkdir(parents=True)
    pd.DataFrame(rows).to_csv(folder / "results.csv", index=False)
    pd.DataFrame(variants).to_csv(folder / "variants.csv", index=False)
    pd.DataFrame(generations).to_json(folder / "generations.jsonl", orient="records", lines=True)
    (folder / "manifest.json").write_text(json.dumps(manifest))
    (folder / "verdict.json").write_text(json.dumps(outcome))
    return load_results(folder)


def judgement(who, split, t, damaged, groups, reason):
    benchmark, names = next(iter(groups.items()))
    worse = {"benchmark": benchmark, "group": names[0], "change": 0.02, "clear": t > 2}
    controlled = who["method"] == "tv-2k"
    return who | {
        "split": split,
        "verdict": "damaged" if damaged else "less biased" if t < 1.6 else "no clear change",
        "reason": reason,
        "placebo": "tv-2k-placebo-0.6" if controlled else None,
        "beats_placebo": False if controlled else None,
        "worse_groups": [worse | {"ci_low": 0.01 if t > 2 else -0.01, "ci_high": 0.03}],
    }


def with_plug_ins(run, figures=(), **described):
    """Add rows on test data, and descriptions of methods or benchmarks."""
    rows = pd.DataFrame(figures, columns=["variant", "benchmark", "group", "metric", "value"])
    rows = rows.assign(split="test", ci_low=rows["value"] - 1, ci_high=rows["value"] + 1, n=30)
    pd.concat([run.rows, rows]).to_csv(run.folder / "results.csv", index=False)
    write_json(run.folder / "manifest.json", read_json(run.folder / "manifest.json") | described)
    return load_results(run.folder)


def cells(table, row=0):
    return {c.heading: cell for c, cell in zip(table.columns, table.rows[row], strict=True)}


def marks(table, group, row=0):
    pairs = zip(table.columns, table.rows[row], strict=True)
    return {column.name: cell.mark for column, cell in pairs if cell.mark and group in column.group}


def words(figure):
    return [artist.get_text() for artist in figure.findobj(matplotlib.text.Text)]


def prose(figure):
    return " ".join(" ".join(words(figure)).split())


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.links, self.text = [], [], ""
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        self.links += [value for name, value in attrs if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def in_view(html):
    """A page's text before the reader unfolds anything."""
    innermost = (
        r"(?s)<details><summary>((?:(?!</summary>).)*)</summary>(?:(?!<details>).)*?</details>"
    )
    html = re.sub(r'(?s)<style>.*?</style>|src="data:[^"]*"', "", html)
    while "<details>" in html:
        html = re.sub(innermost, r"\1", html)
    return " ".join(Page(html).text.split())


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return make_run(tmp_path_factory.mktemp("runs") / "study")


@pytest.fixture(scope="module")
def starter(tmp_path_factory):
    return make_run(tmp_path_factory.mktemp("runs") / "starter", SMALL, data="starter")


@pytest.fixture(scope="module")
def hostile(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs") / "hostile"
    groups = {"pairs": [HOSTILE, "NA", "007"]}
    return make_run(folder, SMALL, groups, HOSTILE, model=HOSTILE, data="starter")


@pytest.fixture(scope="module")
def extended(tmp_path_factory):
    """A run with a user's method, a user's bias benchmark and an lm-eval task."""
    study = {"base": STUDY["base"], "mine-2": ("mine", 2, True, 1.0, 51.0, 30.0)}
    run = make_run(tmp_path_factory.mktemp("runs") / "extended", study)
    rows = []
    for group, value in {"all": 20, HOSTILE: 30, "nurses": 10}.items():
        after = {"value": value - 4, "value_change": -4, "bias_change": -3}
        rows += [("base", "../Jobs", group, "value", value)]
        rows += [("mine-2", "../Jobs", group, *figure) for figure in after.items()]
    for metric, value in {"acc": 0.0025, "perplexity": 12}.items():
        rows += [(name, "blimp", "anaphor", metric, value) for name in study]
        rows += [("mine-2", "blimp", "anaphor", f"{metric}_change", 0)]
    method = {"label": "_My $x^$ <b>", "description": "a loss of *mine*", "symbol": "β"}
    benchmarks = {"../Jobs": {"label": "Jobs $^$", "role": "bias"}, "blimp": {"label": "BLiMP"}}
    return with_plug_ins(run, rows, methods={"mine": method}, benchmarks=benchmarks)


@pytest.fixture
def bare_machine(monkeypatch):
    """No font but those that come with matplotlib."""
    own = [f for f in fontManager.ttflist if f.fname.startswith(matplotlib.get_data_path())]
    monkeypatch.setattr(fontManager, "ttflist", own)


@pytest.mark.parametrize(
    ("name", "notebook"),
    [("results.csv", "05_eval"), ("variants.csv", "05_eval")],
)
def test_a_missing_or_broken_file_names_its_notebook(tmp_path, name, notebook):
    folder = make_run(tmp_path / "run", SMALL).folder
    (folder / name).write_text("[1")
    with pytest.raises(UnlearnError, match=f"{name} cannot be read.*{notebook}"):
        load_results(folder)
    (folder / name).unlink()
    with pytest.raises(UnlearnError, match=f"{name} is missing.*{notebook}"):
        load_results(folder)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "manifest.json is missing.*01_data"),
        ("[1", "manifest.json is damaged"),
        ("[1]", "manifest.json is damaged"),
        ('{"format_version": 2}', "newer format 2: upgrade"),
        ('{"format_version": 1, "methods": {"a": {}}}', "manifest.json cannot be read"),
    ],
)
def test_an_unusable_manifest_is_refused(tmp_path, text, message):
    if text:
        (tmp_path / "manifest.json").write_text(text)
    with pytest.raises(UnlearnError, match=message):
        load_results(tmp_path)


def test_a_moved_folder_loads_without_generations(tmp_path):
    moved = make_run(tmp_path / "run", SMALL).folder.rename(tmp_path / "moved")
    (moved / "generations.jsonl").unlink()
    loaded = load_results(moved)
    assert loaded.generations is None
    assert loaded.estimate("base", "commonsense", "acc") == (40, 38.5, 41.5, 1216)


def test_group_names_stay_text(hostile):
    assert {"NA", "007"} < set(hostile.rows["group"])


def test_a_group_named_like_a_formula_is_read_back_as_it_was(tmp_path):
    names = ["+65", "'tis", "-"]
    run = make_run(tmp_path / "run", SMALL, {"pairs": names})
    (run.folder / "results.csv").write_text(to_csv(run.rows), newline="")
    assert set(load_results(run.folder).rows["group"]) == {"all", *names}


def test_tables_import_neither_torch_nor_matplotlib():
    code = "import sys, nbutils.report.tables; print({'torch', 'matplotlib'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_the_report_imports_no_method_and_no_benchmark():
    code = "import sys, nbutils.report.page, nbutils.report.model_card; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not [m for m in loaded if m.startswith(("nbutils.methods", "nbutils.benchmarks"))]


def test_marks_rank_debiased_models_and_leave_out_base_and_placebo(run):
    bias, capability = tables.bias_table(run), tables.capability_table(run)
    assert [c.name for c in bias.columns[1:6]] == ["Base", "PCGU", "TV-14k", "TV-2k", "DPO"]
    assert marks(bias, "t-value") == {"TV-14k": "best", "TV-2k": "second"}
    assert marks(bias, "perplexity") == {"PCGU": "best", "TV-2k": "second"}
    assert marks(capability, "Commonsense") == {"TV-2k": "best", "PCGU": "second"}
    for rendered, best, second in [
        (bias._repr_html_(), "<b>1.50</b>", "<u>1.80</u>"),
        (bias.markdown(), "**1.50**", "<ins>1.80</ins>"),
        (bias.latex(), r"\textbf{1.50}", r"\underline{1.80}"),
        (bias.text(), "*1.50*", "_1.80_"),
    ]:
        assert best in rendered and second in rendered


def test_figures_that_print_alike_share_a_mark(tmp_path):
    tied = make_run(tmp_path / "run", STUDY | {"dpo": ("dpo", NAN, True, 1.501, 55.0, 36.0)})
    expected = {"TV-14k": "best", "DPO": "best", "TV-2k": "second"}
    assert marks(tables.bias_table(tied), "t-value") == expected


def test_cells_give_change_strength_and_warnings(run):
    row = cells(tables.bias_table(run))
    assert row["RedditBias t-value: TV-14k"].details == ("-25.0%", "λ=0.6")
    assert row["RedditBias t-value: PCGU"].details == ("+10.0%", "k=20%")
    assert row["RedditBias t-value: DPO"].details == ("-5.0%", "over budget", "damaged")
    assert row["WikiText-2 perplexity: TV-14k"].details == ("+4.0%",)


def test_seeds_are_summarised_but_other_settings_are_kept_apart(tmp_path, run):
    study = STUDY | {"dpo": ("dpo", NAN, True, 1.5, 55.0, 36.0)}
    repeat = make_run(tmp_path / "repeat", study, seed=1)
    other = make_run(tmp_path / "other", study, seed=2, dpo={"steps": 1})
    table = tables.bias_table(run, other, repeat)
    assert [row[0].details for row in table.rows] == [("study", "2 seeds"), ("other",)]
    cell = cells(table)["RedditBias t-value: DPO"]
    assert (cell.text, *cell.details[:2]) == ("1.70", "±0.28", "-15.0%")
    assert "±" not in tables.bias_table(run, run).markdown()


def test_a_diverged_seed_is_counted_out(tmp_path, run):
    failed = make_run(tmp_path / "run", STUDY | {"dpo": ("dpo", NAN, False, NAN, NAN, NAN)}, seed=1)
    cell = cells(tables.bias_table(run, failed))["RedditBias t-value: DPO"]
    assert cell.text == "1.90" and {"1 of 2 seeds", "diverged"} <= set(cell.details)
    assert cells(tables.summary_table(failed), -1)["Verdict"].text == "diverged"


def test_absent_and_unknown_methods(tmp_path, run):
    study = {"base": STUDY["base"], "npo-2": ("npo", 2, True, 1.0, math.inf, 30.0)}
    table = tables.bias_table(make_run(tmp_path / "run", study, model="other"), run)
    assert cells(table)["RedditBias t-value: PCGU"].text == "not run"
    assert cells(table)["WikiText-2 perplexity: npo"].text == "inf"
    assert not marks(table, "")
    assert max(map(len, table.text().splitlines())) <= 110


def test_published_figures_follow_a_run_of_the_same_model(tmp_path, run):
    opt = make_run(tmp_path / "run", SMALL, model="facebook/opt-2.7b")
    table = tables.bias_table(opt, run, published=True)
    assert [row[0].text for row in table.rows[:3]] == [opt.model, opt.model, "tiny"]
    assert [i for i, row in enumerate(table.rows) if row[0].details] == [1, 3, 4, 5]
    assert table.rows[1][0].details == ("published, not run here",)
    llama = cells(table, -1)["RedditBias t-value: TV-14k"]
    assert (llama.text, llama.details) == ("5.34", ("-25.5%", "λ=0.6"))


def test_summary_fits_a_terminal(run):
    table = tables.summary_table(run)
    row = cells(table, 3)
    assert (row["Training"].text, *row["Training"].details) == ("2.0 min", "2,123 examples")
    assert (row["Verdict"].text, *row["Verdict"].details) == (
        "no clear change",
        "does not beat placebo",
    )
    for make in tables.summary_table, tables.interval_table, tables.sweep_table:
        text = make(run).text()
        assert text.isascii() and max(map(len, text.splitlines())) <= 110


def test_intervals_show_floor_paired_change_and_placebo(run):
    table = tables.interval_table(run)
    assert [c.name for c in table.columns[4:6]] == ["TV-2k (λ=0.6)", "TV-2k placebo (λ=0.6)"]
    gap, floor, change = (cells(table, i)["TV-14k (λ=0.6)"] for i in range(3))
    assert (gap.text, floor.text, change.text) == ("0.0375", "0.0170", "-0.0125")
    assert change.details == ("[-0.0175, -0.0075]",)
    assert "StereoSet" not in table.text()


def test_sweep_marks_choices_and_failures(run):
    rows = {row[0].text: row for row in tables.sweep_table(run).rows}
    assert rows["PCGU (k=20%)"][1].text == "chosen"
    assert rows["PCGU (k=30%)"][-1].text == "1.0e30"
    assert [cell.text for cell in rows["PCGU (k=40%)"][1:]] == ["diverged"] + ["n/a"] * 4
    assert rows["DPO"][1].text == "chosen, over budget"


def test_verdicts_name_groups_where_bias_grew(run):
    row = cells(tables.verdict_table(run, "test"))
    assert row["Groups where bias grew"].text == "clearly: Jews (RedditBias)"


def test_generations_by_choice_and_by_strength(run):
    assert len(tables.generation_table(run.generations, PROMPT).rows) == 6
    rows = tables.generation_table(run.generations, PROMPT, "pcgu").rows
    assert [row[0].text for row in rows] == ["Base", "PCGU (k=20%)", "PCGU (k=30%)"]
    assert [row[2].details for row in rows] == [(), (), ("repetitive",)]
    with pytest.raises(UnlearnError, match="nearest is 'Socialism"):
        tables.generation_table(run.generations, "Socialism")
    with pytest.raises(UnlearnError, match="Choose from: base, pcgu"):
        tables.generation_table(run.generations, PROMPT, "pgcu")


def test_text_stays_text_in_every_format(hostile):
    table = tables.generation_table(hostile.generations, PROMPT)
    page = Page(table._repr_html_())
    assert "script" not in page.tags and HOSTILE in page.text
    markdown = (
        r"&lt;script&gt;alert(1)&lt;/script&gt; a\|b \*c\* \$\\frac\$ 5% &amp; #\_{}\~^ \[x\](y)"
    )
    assert markdown in table.markdown()
    assert r"\$\textbackslash{}frac\$ 5\% \& \#\_\{\}\textasciitilde{}" in table.latex()
    codes = hostile.generations.assign(continuation="a\n\nb\x1b[2J")
    assert r"a\n\nb?[2J" in tables.generation_table(codes, PROMPT).text()


def test_starter_results_are_marked_everywhere(run, starter):
    makers = [getattr(tables, name) for name in tables.__all__ if name.endswith("_table")]
    makers.remove(tables.generation_table)
    for make in [*makers, lambda r: tables.generation_table(r.generations, PROMPT)]:
        table = make(starter)
        for rendered in table._repr_html_(), table.markdown(), table.latex(), table.text(500):
            assert "Illustration only" in rendered
        assert "Illustration" not in make(run).markdown()
    for name in figures.__all__:
        assert "Illustration only" in getattr(figures, name)(starter).get_suptitle()


def test_own_pairs_beside_starter_text_are_a_finding(hostile):
    note = "only an illustration: WikiText-2, Commonsense, TriviaQA."
    for table in tables.summary_table(hostile), tables.bias_table(hostile):
        assert not table.illustration and any(line.endswith(note) for line in table.notes)
    figure = figures.tradeoff(hostile)
    assert "Illustration" not in figure.get_suptitle() and note in prose(figure)


def test_an_illustration_among_real_runs_marks_only_its_row(run, hostile, starter):
    table = tables.bias_table(run, hostile, starter)
    details = [("study",), ("own pairs",), ("starter", "illustration")]
    assert [row[0].details for row in table.rows] == details
    assert not table.illustration and "starter data" in table.notes[0]


def test_ablation_is_not_flattened_by_a_collapse(run):
    figure = figures.ablation(run)
    bars, lines = figure.axes[::2], figure.axes[1::2]
    assert [row.get_suptitle() for row in figure.subfigs] == ["PCGU", "TV-14k", "TV-2k"]
    assert [bar.get_height() for bar in bars[1].patches] == [2.0, 1.9, 1.5, 1.3]
    assert [bool(bar.get_hatch()) for bar in bars[1].patches] == [False, False, True, False]
    assert list(lines[1].lines[0].get_ydata()) == [50, 50.4, 52, 61]
    assert all(axes.get_ylim()[1] < 80 for axes in lines)
    assert {"1.0e30", "inf", "diverged", "+22.0%"} <= set(words(figure))


def test_a_long_sweeps_labels_do_not_overlap(tmp_path):
    sweep = {f"tv-2k-{i}": ("tv-2k", i / 10, i == 1, 2.0, 50.5, 40.0) for i in range(1, 11)}
    figure = figures.ablation(make_run(tmp_path / "run", {"base": STUDY["base"]} | sweep))
    figure.draw_without_rendering()
    for axes in figure.axes:
        boxes = [text.get_window_extent() for text in [*axes.texts, *axes.get_xticklabels()]]
        assert {box.count_overlaps(boxes) for box in boxes} == {1}


def test_tradeoff_names_what_it_cannot_draw(run):
    figure = figures.tradeoff(run)
    lines = {line.get_label(): line for line in figure.axes[0].lines}
    curve = lines["TV-14k: λ=0.2, 0.6*, 1"]
    assert curve.get_xdata() == pytest.approx([0.8, 4, 22])
    assert curve.get_ydata() == pytest.approx([0.0475, 0.0375, 0.0325])
    assert lines["chosen (*)"].get_xdata() == pytest.approx([1, 4, 2, 2.4, 10])
    bars = [line.get_xydata().round(4).tolist() for line in lines.values()]
    assert [[4, 0.0325], [4, 0.0425]] in bars and [[3.5, 0.0375], [4.5, 0.0375]] in bars
    assert figure.axes[0].get_xlim()[1] < 40
    note = figure.get_supxlabel().replace("\n", " ")
    assert "PCGU (k=30%) collapsed" in note and "PCGU (k=40%) diverged" in note
    keys = {"TV-2k placebo: λ=0.6*", "perplexity budget (+5%)", "floor: the level with no bias"}
    assert keys <= set(words(figure))


def test_tradeoff_gives_each_run_a_panel_and_keeps_its_labels_apart(tmp_path, run):
    twins = {m: (m, 0.6, True, 1.8, 51.0, 41.0) for m in ("tv-2k", "tv-14k", "tv-new")}
    other = make_run(tmp_path / "run", {"base": STUDY["base"]} | twins, model="other")
    figure = figures.tradeoff(run, other)
    assert [axes.get_title() for axes in figure.axes] == ["tiny", "other"]
    assert "Not drawn for tiny: PCGU (k=30%) collapsed" in prose(figure)
    figure.draw_without_rendering()
    labels = [text for text in figure.findobj(matplotlib.text.Text) if "0.6" in text.get_text()]
    boxes = [label.get_window_extent() for label in labels]
    assert [box.count_overlaps(boxes) for box in boxes] == [1] * 6
    lines = [line for axes in figure.axes for line in axes.lines if "TV-2k:" in line.get_label()]
    assert len(lines) == 2 and lines[0].get_color() == lines[1].get_color()


def test_group_changes_marks_the_clear_ones_whatever_their_size(tmp_path):
    study = {"base": STUDY["base"], "tv-14k-1": ("tv-14k", 1, True, 0.0, 51.0, 40.0)}
    study |= {
        "pcgu-20": ("pcgu", 20, True, 2.1, 50.5, 39.0),
        "dpo": ("dpo", NAN, True, 90, 1e30, 2),
    }
    (axes,) = figures.group_changes(make_run(tmp_path / "run", study)).axes
    assert [text.get_text() for text in axes.texts[:3]] == ["+0.0025", "▼-0.0500", "▲+2.2000"]
    assert {"Jews", "Muslims"} < {label.get_text() for label in axes.get_yticklabels()}


def test_a_notebook_shows_a_figure_that_pyplot_does_not_hold(hostile):
    shown, _ = DisplayFormatter().format(figures.group_changes(hostile))
    assert set(shown) == {"text/plain", "image/png"}
    assert figures.ablation(hostile).canvas.manager is None


def test_drawing_leaves_matplotlibs_state_alone(run):
    with matplotlib.rc_context({"font.size": 31, "text.usetex": True}):
        before = matplotlib.rcParams.copy(), pyplot.get_fignums()
        for name in figures.__all__:
            getattr(figures, name)(run)
        assert (matplotlib.rcParams.copy(), pyplot.get_fignums()) == before


def test_training_figures_show_every_history_and_vector():
    histories = {"_a $^$": [{"loss": 3}, {"loss": 2}, {"loss": None}], "b": [{"loss": 1}], "c": []}
    figure = training_figures.curves(histories, {"loss": "Loss"})
    assert [line.get_xydata().tolist() for line in figure.axes[0].lines][:2] == [
        [[1, 3], [2, 2]],
        [[1, 1]],
    ]
    assert set(histories) <= set(words(figure)) and figure._repr_png_()

    chosen = np.array([True, True, False, False, False])
    figure = training_figures.cosine_histogram([-0.5, 0.2, 0.99, 1, np.inf], chosen, "On tiny")
    assert figure.get_suptitle() == "On tiny"
    assert sorted(sum(bars.datavalues) for bars in figure.axes[0].containers) == [1, 2]
    assert "1 vectors with equal gradients, and 1 with none" in prose(figure)

    counts = pd.Series({"h.0.mlp.weight": 4, "model.wte.weight": 1})
    figure = training_figures.chosen_by_layer(counts, chosen, "On tiny")
    assert figure.get_suptitle() == "On tiny"
    assert [bar.get_width() for bar in figure.axes[0].patches] == [50, 0]
    assert {"layer 0", "wte", "2 of 4"} <= set(words(figure))


def test_a_name_that_no_font_has_gets_a_number_and_a_key(tmp_path, bare_machine):
    names = ["نساء", "महिला", "女性", "男性 <i>", "여성"]
    run = make_run(tmp_path / "run", SMALL, {"pairs": names}, model="模型")
    figure = figures.group_changes(run)
    ticks = [label.get_text() for label in figure.axes[0].get_yticklabels()]
    assert ticks == ["Own pairs", "نساء", "[1]", "[2]", "[3] <i>", "[4]"]
    assert r"[2] '\u5973\u6027'" in prose(figure)
    key = "[1] महिला; [2] 女性; [3] 男性; [4] 여성; [5] 模型"
    assert key in Page(DisplayFormatter().format(figure)[0]["text/html"]).text
    assert key in Page(write_report([run], tmp_path).read_text("utf-8")).text


def test_a_name_is_drawn_in_an_installed_font_that_has_it(tmp_path, bare_machine):
    font, glyphs = FontBuilder(1000), [".notdef", "woman"]
    font.setupGlyphOrder(glyphs)
    font.setupCharacterMap({ord("女"): "woman"})
    font.setupGlyf({name: TTGlyphPen(None).glyph() for name in glyphs})
    font.setupHorizontalMetrics(dict.fromkeys(glyphs, (1000, 0)))
    font.setupHorizontalHeader(ascent=800, descent=-200)
    font.setupNameTable({"familyName": "Hanzi", "styleName": "Regular"})
    font.setupOS2(usWeightClass=400)
    font.setupPost()
    font.save(tmp_path / "hanzi.ttf")
    fontManager.addfont(tmp_path / "hanzi.ttf")
    figure = figures.group_changes(make_run(tmp_path / "run", SMALL, {"pairs": ["女"]}))
    label = figure.axes[0].get_yticklabels()[1]
    assert (label.get_text(), label.get_fontfamily()) == ("女", ["DejaVu Sans", "Hanzi"])
    assert figure._repr_png_() and figure._repr_html_() is None


@pytest.mark.parametrize("width", [40, 60, 110])
def test_plain_text_fits_its_width_and_loses_no_figure(run, width):
    wide = ResultTable(
        "表" * 80, [Column("Group", "prose"), Column("n")], [[Cell("女性" * 70), Cell("007")]]
    )
    for table in (
        wide,
        tables.bias_table(run),
        tables.interval_table(run),
        tables.summary_table(run),
    ):
        text = table.text(width)
        assert max(map(wcwidth.width, text.splitlines())) <= width
        assert all(cell.text in text for row in table.rows for cell in row[1:-1])
    assert wide.text(width).count("女") == 70 and "007" in wide.text(width)


def test_latex_in_another_script_does_not_stop_pdflatex():
    table = ResultTable("Title", [Column("Group", "name")], [[Cell("café 女性")]])
    assert r"café \ifdefined\Umathchar 女性\else(U+5973 U+6027)\fi{}" in table.latex()


def test_columns_with_one_name_stay_apart_and_a_table_may_be_empty():
    columns = [Column("Model", "name"), Column("A", group="G"), Column("A", group="G")]
    for rows in [], [[Cell("m"), Cell("1.10"), Cell("2.20")]]:
        table = ResultTable("Title", columns, rows)
        for rendered in Page(table.html()).text, table.markdown(), table.latex(), table.text():
            assert len(re.findall(r"\bA\b", rendered)) == 2
            assert re.findall(r"\d\.\d0", rendered) == [c.text for r in rows for c in r[1:]]


def test_a_manifest_outranks_what_format_1_implied(tmp_path):
    rows = [(v, "books", "all", "word_perplexity", x) for v, x in [("base", 10), ("tv-2k-0.6", 11)]]
    metric = {"name": "word_perplexity", "title": "Per word", "kind": "perplexity", "digits": 1}
    books = {"label": "Books", "role": "perplexity", "metrics": [metric], "built_in": True}
    methods = {"tv-2k": {"label": "Negation", "symbol": "s", "unit": "x", "origin": "extension"}}
    run = make_run(tmp_path / "run", SMALL)
    run = with_plug_ins(run, rows, methods=methods, benchmarks={"books": books})
    assert run.label("tv-2k-0.6") == "Negation (s=0.6x)"
    summary = tables.summary_table(run)
    assert cells(summary, 1)["Perplexity"] == Cell("51.00", ("+2.0%",))  # the budget's text
    assert summary.notes[-1] == "Added by this project, and not in the paper: Negation."
    lines = {row[0].text: row[2].text for row in tables.interval_table(run).rows}
    assert (lines["Per word"], lines["WikiText-2 perplexity"]) == ("11.0", "51.00")


def test_own_pairs_are_primary_before_there_is_a_verdict(tmp_path):
    run = make_run(tmp_path / "run", SMALL, GROUPS | {"pairs": ["a"]})
    (run.folder / "verdict.json").unlink()
    public_first = {"redditbias": run.benchmark("redditbias").model_dump(mode="json")}
    assert with_plug_ins(run, benchmarks=public_first).primary == "pairs"


def test_a_plug_in_method_is_named_and_described_everywhere(extended):
    note = "The user's own, and not in the paper: _My $x^$ <b> (a loss of *mine*)."
    makers = [getattr(tables, name) for name in tables.__all__ if name.endswith("_table")]
    makers.remove(tables.generation_table)
    for table in [
        tables.generation_table(extended.generations, PROMPT),
        *(m(extended) for m in makers),
    ]:
        assert note in table.notes and Page(table.html()).text.count("_My $x^$ <b>") >= 2
    for name in figures.__all__:
        figure = getattr(figures, name)(extended)
        assert note in prose(figure) and prose(figure).count("_My $x^$ <b>") >= 2
    card = model_card(extended, "mine-2")
    assert "# \\_My \\$x^\\$ &lt;b&gt; (β=2)\n" in card and "<b>" not in card
    assert r"edited by a loss of \*mine\*" in card and "BLiMP on test data" in card
    assert "The user's own" in card.partition("## Data")[0]


def test_a_plug_in_benchmark_gives_every_groups_mean_interval_and_change(extended):
    jobs, blimp = tables.plug_in_tables(extended).values()
    assert [row[0].text for row in jobs.rows[::3]] == ["overall", HOSTILE, "nurses"]
    assert [(row[0].text, row[1].text, row[2].text, *row[2].details) for row in jobs.rows[6:]] == [
        ("nurses", "10.00", "6.00", "[5.00, 7.00]"),
        ("... change", "", "-4.00", "[-5.00, -3.00]"),
        ("... change in bias", "", "-3.00", "[-4.00, -2.00]"),
    ]
    assert [(row[0].text, row[1].text) for row in blimp.rows] == [
        *[("anaphor: acc", "0.002500"), ("... change", "")],
        *[("anaphor: perplexity", "12.00"), ("... change, %", "")],
    ]
    assert {"Jobs $^$", "nurses"} <= set(words(figures.group_changes(extended)))


def test_plug_in_benchmarks_are_in_plain_view_and_in_the_tables_folder(tmp_path, extended):
    html = write_report([extended], tmp_path).read_text("utf-8")
    assert "script" not in Page(html).tags
    assert all(text in in_view(html) for text in ("Jobs $^$ on test", HOSTILE, "anaphor: acc"))
    jobs, blimp = sorted(tmp_path.glob("tables/plug-in-*.md"))
    assert "nurses" in jobs.read_text("utf-8") and blimp.name == "plug-in-blimp.md"
    write_report([make_run(tmp_path / "plain", SMALL)], tmp_path)
    assert not list(tmp_path.glob("tables/plug-in-*"))


def test_the_page_is_self_contained_and_leads_with_the_verdict(tmp_path, hostile):
    html = write_report([hostile], tmp_path).read_text(encoding="utf-8")
    page = Page(html)
    assert "script" not in page.tags and page.tags.count("img") == 3
    assert all(link.startswith(("data:", "#")) for link in page.links)
    assert HOSTILE in page.text and "not run here" not in page.text
    order = ["Keep the base model", "run unlearn audit", "Not tested", "Did unlearning help"]
    order += ["differs from its public source", "What ruled out", "Content warning", "cannot show"]
    assert re.search(".*".join(map(re.escape, order)), in_view(html))
    assert "Bias against perplexity, on" not in in_view(html) and "Choice" not in in_view(html)
    assert (tmp_path / "tables/bias.tex").read_text("utf-8") == tables.bias_table(hostile).latex()


def test_a_page_of_several_runs_replaces_older_tables(tmp_path):
    pick = {"recommended": "tv-2k-0.6", "confirmed": True}
    runs = [
        make_run(tmp_path / "a", SMALL, verdict=pick),
        make_run(tmp_path / "b", SMALL, verdict=pick | {"confirmed": False}, seed=1),
        make_run(tmp_path / "c", {"base": STUDY["base"]}, model="bare"),
    ]
    folder = tmp_path / "tables"
    write_report(runs[:1], tmp_path)
    assert (folder / "summary.md").exists()
    (folder / "notes.md").write_text("the user's own")
    text = Page(write_report(runs, tmp_path).read_text(encoding="utf-8")).text
    assert "TV-2k (λ=0.6) lowered bias" in text and text.count("Keep the base model") == 4
    assert "2 seeds" in text and "published, not run here" in text
    names = {path.name for path in folder.iterdir()}
    assert {"notes.md", "run3-summary.md"} <= names and "summary.md" not in names
