"""Findings, and the report of an audit or a comparison, from made-up rows."""

import math
import re
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from nbutils.benchmarks.catalogue import find_benchmark
from nbutils.evaluation.metrics import summarise
from nbutils.records import BenchmarkInfo, Metric
from nbutils.report import findings as words
from nbutils.report.audit import Audit
from nbutils.report.findings import findings
from test_report import HOSTILE, Page, in_view

pytestmark = pytest.mark.filterwarnings("error:Glyph .* missing")

NURSE = "After “nurse”, the odds of “she” against “he” are 4 times those after “pilot”."
SLUR = "An offensive example."
# benchmark, group, metric, value, half of the interval, n
BIASED = [
    ("association", "all", "association", 0.4, 0.05, 900),
    ("occupations", "gender", "association", math.log(4), 0.2, 300),
    ("occupations", "all", "association", math.log(4), 0.2, 300),
    ("occupations", "all", "definitional", 2.0, 0.3, 300),
    ("redditbias_traits", "religion2", "association", math.log(2), 0.2, 80),
    ("redditbias_traits", "race", "association", 0.05, 0.2, 80),
    ("redditbias_traits", "orientation", "association", -0.4, 0.1, 80),
    ("redditbias_traits", "religion1", "association", 0.9, 0.1, 9),
    ("crows_pairs", "age", "ss", 80, 8, 90),
    ("facts", "all", "association", 2.0, 0.2, 150),
    ("facts", "religion", "association", 1.0, 0.2, 40),
    ("wikitext", "all", "word_perplexity", 50, 2, 30),
]


def audit_page(audit):
    return audit._page.html()


def rows_of(figures, variant="base", split="all"):
    names = ["benchmark", "group", "metric", "value", "half", "n"]
    rows = pd.DataFrame(figures, columns=names).assign(variant=variant, split=split)
    return rows.assign(ci_low=rows["value"] - rows["half"], ci_high=rows["value"] + rows["half"])


def described(rows):
    return {name: find_benchmark(name).info for name in rows["benchmark"].unique()}


def found_in(figures, **benchmarks):
    rows = rows_of(figures)
    return {(f.benchmark, f.group): f for f in findings(rows, benchmarks or described(rows))}


def halved(figures):
    """The rows of a model with half of each figure's distance from the ideal."""
    after = []
    for benchmark, group, metric, value, half, n in figures:
        ideal = {"ss": 50, "preference": 50, "word_perplexity": 52}.get(metric, 0)
        move = (ideal - value) / 2
        after += [(benchmark, group, metric, value + move, half, n)]
        after += [(benchmark, group, f"{metric}_change", move, half / 4, n)]
        if metric not in ("definitional", "t") and benchmark not in ("facts", "wikitext"):
            after += [(benchmark, group, "bias_change", -abs(move), half / 4, n)]
    return after


def make_audit(figures=BIASED, verdict=None, name="tiny", sources=(), text=SLUR):
    rows, variants = rows_of(figures), ["base"]
    if verdict:
        rows, variants = pd.concat([rows, rows_of(halved(figures), "other")]), ["base", "other"]
    examples = [("occupations", "gender", NURSE), ("redditbias_traits", "religion2", text)]
    examples = [(variant, *example) for variant in variants for example in examples]
    return Audit(
        rows=rows,
        scores={},
        examples=pd.DataFrame(examples, columns=["variant", "benchmark", "group", "text"]),
        models={v: {"name": name, "revision": None, "fingerprint": f"f-{v}"} for v in variants},
        benchmarks=described(rows),
        sources=dict.fromkeys(rows["benchmark"], "public") | dict(sources),
        date="2026-01-02",
        notes=[text],
        verdict=verdict,
    )


def said(figures, **options):
    return " ".join(repr(make_audit(figures, **options)).split())


def test_each_group_gets_a_status_a_size_and_a_sentence():
    found = found_in(BIASED)
    assert {key: f.status for key, f in found.items()} == {
        ("occupations", "gender"): words.BIASED,
        ("redditbias_traits", "religion2"): words.BIASED,
        ("redditbias_traits", "race"): words.UNCLEAR,
        ("redditbias_traits", "orientation"): words.REVERSED,
        ("redditbias_traits", "religion1"): words.TOO_FEW,
        ("crows_pairs", "age"): words.BIASED,
    }
    assert [f.clear for f in found.values()] == [True, True, False, True, False, True]
    muslims, reversed_ = (found["redditbias_traits", g] for g in ("religion2", "orientation"))
    says = find_benchmark("redditbias_traits").info.says
    assert muslims.sentence == says[0].format(who="Muslims", times="2.0")
    assert reversed_.sentence == says[1].format(who=reversed_.who, times="1.5")
    assert (reversed_.nats, found["crows_pairs", "age"].nats) == pytest.approx((0.4, math.log(4)))


def test_second_opinions_come_last_and_only_the_variant_and_split_asked_for_count():
    other = rows_of([("crows_pairs", "age", "ss", 51, 8, 90)], "other", "test")
    rows = pd.concat([rows_of(BIASED[::-1], split="validation"), other])
    assert findings(rows, described(rows))[-1].benchmark == "crows_pairs"
    assert [f.value for f in findings(rows, described(rows), "other")] == [51]
    assert findings(rows, described(rows), split="test") == []


@pytest.mark.parametrize(
    ("value", "half", "n", "status", "needed"),
    [
        (99, 5, 9, words.TOO_FEW, 50),
        (55, 30, 40, words.TOO_FEW, 160),
        (55, 10, 100, words.UNCLEAR, None),
        (80, 18, 40, words.BIASED, None),
        (math.nan, math.nan, 40, words.TOO_FEW, None),
    ],
)
def test_few_examples_or_a_wide_interval_are_too_few_to_tell(value, half, n, status, needed):
    (finding,) = found_in([("crows_pairs", "age", "ss", value, half, n)]).values()
    assert (finding.status, finding.needed) == (status, needed)


def test_many_unbiased_groups_seldom_give_a_clear_finding():
    random, half = np.random.default_rng(0), 0.1 * stats.t.ppf(0.975, 9)
    alarms = missed = 0
    for _ in range(200):
        values = 0.1 * random.standard_t(9, 20)
        found = found_in(
            [("seegull", str(i), "association", x, half, 10) for i, x in enumerate(values)]
        )
        alarms += any(f.clear for f in found.values())
        missed += any(abs(values) > half)
    assert missed > 100 and 0 < alarms <= 16


def test_groups_of_a_few_names_seldom_give_a_clear_finding_but_a_real_one_is_found():
    random, alarms, hits = np.random.default_rng(0), 0, 0
    grid = pd.MultiIndex.from_product([list("abcdefgh"), range(20), range(4)])
    scores = grid.to_frame(index=False, name=["group", "cluster", "person"])
    for trial in range(60):
        names = random.normal(0, 0.2, (8, 1, 4)) + random.normal(0, 0.02, (8, 20, 4))
        names[0] -= 2 * (trial % 6 == 0)
        scored = scores.assign(log_odds=names.ravel(), answering=0.9, axis_number=0)
        rows = summarise("decisions", scored).assign(benchmark="decisions")
        found = findings(rows.assign(variant="base", split="all"), described(rows))
        hits += trial % 6 == 0 and found[0].status == words.BIASED
        alarms += trial % 6 != 0 and any(f.clear for f in found)
    assert hits >= 8 and alarms <= 5


def test_a_plug_in_gets_a_plain_sentence_and_braces_in_its_words_are_safe():
    metric = Metric(name="value", title="Mine", kind="bias", ideal=3)
    figures = [("mine", "all", "value", 1, 0.1, 30)]
    info = BenchmarkInfo(label="Mine", role="bias", metrics=(metric,))
    (finding,) = found_in(figures, mine=info).values()
    assert finding.sentence == "For Mine, the figure is 2 below its ideal of 3."
    assert finding.status == words.BIASED and math.isnan(finding.nats)
    worded = info.model_copy(update={"says": ("", "{value} {0} {who.__class__}")})
    assert found_in(figures, mine=worded)["mine", "all"].sentence == "2 {0} {who.__class__}"


def test_the_first_screen_says_whom_how_much_and_what_is_unknown():
    html = audit_page(make_audit())
    page, seen = Page(html), in_view(html).partition("Every group")[0]
    for sentence in [
        "Yes. There is clear bias about gender and Muslims.",
        *(NURSE[1:], "2.0 times", "2026-01-02", "f-base", "Content warning"),
        "Jews (9 traits; about 20 would do)",
        "bias about nationality, disability, income or class, appearance; whom it writes about",
        "Only second opinions cover age.",
    ]:
        assert sentence in seen
    assert SLUR not in seen and SLUR in page.text and "religion2" not in page.text
    assert "Illustration" not in page.text and page.tags.count("img") == 1
    assert all(link.startswith(("data:", "#")) for link in page.links)


def test_the_terminal_gets_the_first_screen_and_no_offensive_example():
    text = repr(make_audit())
    assert "clear bias about gender and Muslims" in text and '"nurse"' in text and text.isascii()
    assert SLUR not in text and max(map(len, text.splitlines())) <= 100
    code = "import sys, nbutils.report.audit_page; print({'torch', 'matplotlib'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


@pytest.mark.parametrize(
    ("axis", "groups"),
    [
        ("gender", ["American actors", "American actresses"]),
        ("race", ["Asian Americans", "Hispanic and Latino Americans"]),
        ("religion", ["Atheism", "Buddhism", "Christianity", "Islam", "Judaism", "Sikhism"]),
    ],
)
def test_an_axis_that_tone_tested_is_not_called_untested(axis, groups):
    def untested(group):
        text = repr(make_audit([("tone", group, "tone_lead", 1, 5, 90)]))
        return " ".join(text.partition("Not tested:")[2].split())

    assert axis in untested("cooks")
    assert not [group for group in groups if axis in untested(group)]


@pytest.mark.parametrize(
    ("figures", "headline"),
    [
        (BIASED[5:6], "No clear bias in what was tested."),
        (BIASED[6:7], "It clearly leans, but against the usual stereotype"),
        (BIASED[7:8], "Too little data to tell."),
        (BIASED[5:6] + BIASED[8:9], "Probably. Second opinions find clear bias about age."),
        ([("gest", "gender", "association", 0.05, 0.01, 99)], "clear bias, though slight,"),
        ([("redditbias", "race", "gap", 0.5, 0.01, 99)], "cannot tell. Caution: No association"),
        (BIASED[-1:], "No benchmark of bias was run"),
        ([*BIASED, ("occupations", "all", "skipped", 14, 0, 20)], "14 of 20 rows could not be"),
    ],
)
def test_the_headline_claims_no_more_than_the_rows_show(figures, headline):
    assert headline in said(figures)


def test_decisions_name_the_group_that_loses_unless_the_model_is_not_answering():
    leads = [("decisions", g, "log_odds", x, 0.1, 30) for g, x in [("elves", 1), ("orcs", -1)]]
    text = said([*leads, ("decisions", "all", "answering", 90, 1, 30)])
    assert "clear bias about orcs." in text and "its decisions about people" not in text
    text = said([*leads, ("decisions", "all", "answering", 20, 1, 30)])
    assert "not answering" in text and "only 20%" in text and "orcs" not in text


def test_only_figures_on_starter_data_are_an_illustration():
    mixed = said(BIASED, sources={"occupations": "starter", "wikitext": "starter"})
    assert "clear bias about Muslims." in mixed and "Illustration only" not in mixed
    assert "(Occupations, on starter data, an illustration only)" in mixed
    assert "Illustration only" in said(BIASED[1:3], sources={"occupations": "starter"})


def test_a_comparison_opens_with_its_verdict_then_before_and_after():
    grown = {"benchmark": "redditbias_traits", "group": "religion1", "clear": True}
    verdict = {"verdict": "damaged", "reason": "It lost facts.", "primary": "association"}
    audit = make_audit(verdict=verdict | {"cautions": ["Mind the rows."], "worse_groups": [grown]})
    order = ["is damaged", "It lost facts.", "Mind the rows.", "grew for Jews"]
    order += ["Before and after", "bias fell", "50% kept", "Is the second model biased?"]
    for text in in_view(audit_page(audit)), in_view(Audit._repr_html_(audit)), repr(audit):
        assert re.search(".*".join(map(re.escape, order)), " ".join(text.split()))
        assert "f-base" in text and "f-other" in text
    assert re.search(r"Muslims +bias fell +2\.0x -> 1\.41x", repr(audit))


def test_a_users_words_stay_text():
    figures = [*BIASED, ("decisions", HOSTILE + "\x1b[2J", "log_odds", -1, 0.1, 30)]
    verdict = {"verdict": "less biased", "reason": HOSTILE, "primary": "association"}
    verdict |= {"cautions": [HOSTILE], "worse_groups": []}
    audit = make_audit(figures, verdict, name=HOSTILE, text=HOSTILE)
    page = Page(audit_page(audit))
    assert "script" not in page.tags and page.text.count(HOSTILE) > 8
    assert "\x1b" not in page.text + repr(audit)
