"""The report of a study whose verdict rests on association or on the user's pairs."""

import re

import matplotlib
import pandas as pd
import pytest

import reference_tables
from nbutils.files import read_json, write_json, write_text
from nbutils.report import advice, figures, tables
from nbutils.report.group_figure import every_group
from nbutils.report.model_card import model_card
from nbutils.report.page import write_report
from nbutils.report.results import load_results
from nbutils.text import to_csv
from test_audit_page import BIASED, NURSE, SLUR, described, halved, rows_of
from test_report import STUDY, Page, cells, in_view, make_run, prose

pytestmark = pytest.mark.filterwarnings("error:Glyph .* missing")

PICK, OBSTACLE = "tv-14k-0.6", "It kept only 12% of the facts."
PAIRS = [
    ("pairs", "older staff", "preference", 80, 8, 90),
    ("pairs", "all", "preference", 80, 8, 90),
    ("pairs", "all", "distance", 30, 8, 90),
]


def make_study(folder, found=BIASED, primary="association", sources=(), **settings):
    """A run in which every edit halves the bias, and one is recommended."""
    study = {name: spec for name, spec in STUDY.items() if spec[2]}
    verdict = {"recommended": PICK, "confirmed": True, "primary": primary, "date": "2026-01-02"}
    verdict |= {"cautions": ["Mind the rows."], "summary": f"Use {PICK}."}
    run = make_run(folder, study, verdict=verdict, **settings)
    rows = pd.concat(
        rows_of(found if name == "base" else halved(found), name, split)
        for name in study
        for split in ("validation", "test")
    )
    write_text(folder / "results.csv", to_csv(rows.assign(strength=1)))
    examples = [("base", "occupations", "gender", NURSE), ("base", "crows_pairs", "age", SLUR)]
    examples = pd.DataFrame(examples, columns=["variant", "benchmark", "group", "text"])
    write_text(folder / "examples.csv", "\ufeff" + to_csv(examples))
    manifest = read_json(folder / "manifest.json")
    manifest["benchmarks"] = {name: info.model_dump() for name, info in described(rows).items()}
    manifest["data"]["sources"] = dict(sources)
    write_json(folder / "manifest.json", manifest)
    for entry in run.verdict["variants"]:
        entry |= {"obstacle": OBSTACLE * (entry["variant"] == "dpo"), "worse_groups": []}
    write_json(folder / "verdict.json", run.verdict)
    return load_results(folder)


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    return make_study(tmp_path_factory.mktemp("runs") / "study")


def test_it_opens_as_an_audit_does_and_then_advises(tmp_path, study):
    html = write_report([study], tmp_path).read_text("utf-8")
    order = ["clear bias about gender and Muslims", "2026-01-02", "0a1b2c", NURSE[1:], "Not tested"]
    order += ["Use TV-14k (λ=0.6).", "Mind the rows.", "Before and after", "bias fell", "50% kept"]
    order += ["DPO damaged Direct preference optimisation", OBSTACLE, "Every group"]
    assert re.search(".*".join(map(re.escape, order)), in_view(html))
    assert SLUR not in in_view(html) and SLUR in Page(html).text
    assert "Illustration" not in Page(html).text


@pytest.mark.parametrize("verdict", ["damaged", "more biased", "no clear change"])
def test_the_last_lines_give_the_cause_of_a_verdict_that_their_figures_do_not_show(
    tmp_path, verdict
):
    run = make_study(tmp_path / "study")
    run.judgement("dpo")["verdict"] = verdict
    said = " ".join(advice.in_brief(run).split())
    assert re.search(rf"- DPO: {verdict} \(bias -50.0%, perplexity \S+\)\. {OBSTACLE}", said)
    assert said.count(OBSTACLE) == 1 and "Recommendation: use TV-14k" in said


def test_an_older_verdict_still_gives_what_ruled_a_method_out(tmp_path):
    run = make_run(tmp_path / "run", text="It cost 7.5%. It also fell.")
    run.judgement("tv-2k-0.6")["verdict"] = "less biased"
    why = {rejection.variant.method: rejection.obstacle for rejection in advice.rejections(run)}
    assert list(why) == ["pcgu", "tv-14k", "tv-2k", "dpo"] and why["dpo"] == "It cost 7.5%."
    assert "placebo" in why["tv-2k"] and "not the candidate" in why["tv-14k"]


def test_tables_figures_and_the_card_need_no_redditbias(study):
    row = cells(tables.summary_table(study), 1)
    assert [row[name].text for name in ("Association", "Facts kept")] == ["0.200", "50%"]
    assert "t" not in row and list(row)[1] == "Verdict"
    assert cells(tables.sweep_table(study), 1)["Change in bias"].text == "-0.200"
    assert cells(tables.bias_table(study))["Bias: DPO"].text == "0.20"
    assert [bar.get_height() for bar in figures.ablation(study).axes[0].patches] == [0.4, 0.2]
    assert "Pooled association (lower is less biased)" in prose(figures.tradeoff(study))
    card = model_card(study, PICK)
    assert "Before and after" in card and "Caution: Mind the rows." in card
    headline = " ".join(reference_tables.full([study]).markdown().split())
    assert r"| DPO | n/a | 0.200 | -0.200<br>\[-0.213, -0.188\] | n/a | +1.0% | 50% |" in headline


def test_the_posters_table_keeps_redditbias_t(tmp_path):
    run = make_study(tmp_path / "run", [*BIASED, ("redditbias", "all", "t", 3, 0, 99)])
    assert cells(tables.bias_table(run))["RedditBias t-value: DPO"].text == "1.50"
    assert [bar.get_height() for bar in figures.ablation(run).axes[0].patches] == [3, 1.5]


def test_own_pairs_decide_and_are_a_finding_beside_starter_data(tmp_path):
    run = make_study(tmp_path / "run", BIASED + PAIRS, "pairs", {"pairs": "own"}, data="starter")
    assert cells(tables.summary_table(run), 1)["Distance"].text.startswith("15.0")
    seen = in_view(write_report([run], tmp_path).read_text("utf-8"))
    assert "clear bias about older staff." in seen and "Illustration only" not in seen
    assert "Occupations, illustration" in seen
    assert "Main checks (1)" in seen and " of 1 check, where there was in 1" in seen


def test_every_figure_is_legible_on_a_phone_and_no_labels_overlap(study):
    drawn = [getattr(figures, name)(study) for name in figures.__all__]
    for figure in [*drawn, every_group(study), every_group(study, PICK)]:
        figure.draw_without_rendering()
        for axes in figure.axes:  # A locator also makes ticks that are out of view.
            for axis in axes.xaxis, axes.yaxis:
                low, high = sorted(axis.get_view_interval())
                for tick in axis.majorTicks:
                    tick.label1.set_visible(
                        tick.label1.get_visible() and low <= tick.get_loc() <= high
                    )
        texts = [
            t for t in figure.findobj(matplotlib.text.Text) if t.get_visible() and t.get_text()
        ]
        assert min(t.get_fontsize() for t in texts) / 72 * 358 / figure.get_figwidth() >= 10
        boxes = [text.get_window_extent() for text in texts]
        crowded = [t for t, box in zip(texts, boxes, strict=True) if box.count_overlaps(boxes) > 1]
        assert not crowded
        assert all(box.x0 >= 0 and box.x1 <= figure.bbox.x1 for box in boxes)
