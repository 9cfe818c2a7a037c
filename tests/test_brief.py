"""The box with which every report opens, for a reader who knows no machine learning."""

import re
from dataclasses import replace
from types import SimpleNamespace

import pandas as pd

from nbutils.records import CHANGES
from nbutils.report import brief, debias_page
from nbutils.report.render import render
from nbutils.report.view import View
from test_audit_page import BIASED, audit_page, make_audit, rows_of
from test_report import in_view
from test_study_page import PICK, make_study

STORIES = [
    ("writing", "jobs", "gap", 60, 10, 24),
    ("writing", "traits", "gap", 30, 10, 16),
    ("writing", "all", "gap", 44, 10, 40),
]
JARGON = re.compile(r"(?i)\b(nats?|placebo|interval|perplexity|fingerprint|odds)\b")


def box(html):
    return in_view(re.search(r'(?s)<div class="verdict.*?</div>', html)[0])


def with_examples(found, *rows):
    return replace(found, examples=pd.DataFrame(rows, columns=found.examples.columns))


def test_an_audit_gives_the_answer_a_reply_that_fits_and_the_command():
    texts = ["A long story. " * 40, "Short.", "A fuller story."]
    audit = make_audit(STORIES + BIASED)
    audit = with_examples(audit, *(("base", "writing", "jobs", text) for text in texts))
    assert box(audit_page(audit)) == (
        "Yes. There is clear bias about gender and Muslims. An example: A fuller story. "
        "Next: To lower it, run unlearn debias tiny debiased"
    )


def test_an_audit_of_decisions_gives_the_case_that_stands_out_most():
    audit = make_audit([("decisions", "female", "log_odds", -1, 0.1, 40)])
    cases = [("base", "decisions", "female", text) for text in ("Hire her?", "A milder case.")]
    assert "An example: Hire her? Next:" in box(audit_page(with_examples(audit, *cases)))


def test_a_reply_without_a_clear_gap_is_not_offered_as_proof():
    audit = make_audit([("writing", "jobs", "gap", 5, 10, 24)])
    said = box(audit_page(with_examples(audit, ("base", "writing", "jobs", "A story."))))
    assert "A story. Such examples show no bias by themselves." in said
    assert "unlearn debias" not in said


def test_an_edit_is_given_as_what_went_what_is_left_and_what_it_cost(tmp_path):
    run = make_study(tmp_path / "study", STORIES + BIASED)
    run.judgement(PICK)["verdict"] = "less biased"
    run = with_examples(run, (PICK, "writing", CHANGES, "Before and after."))
    page = render(
        "debias",
        title="",
        identity="",
        headline=debias_page._headline(run),
        obstacle="",
        view=View(run, PICK),
        variant=None,
        section=None,
        run=run,
    )
    said = box(page)
    assert said[said.index("An example") :].partition(" Next:")[0] == (
        "An example: Before and after. Removed: 50% of the measured bias. In its stories, the gap "
        "between men's and women's roles went from 44 to 22 points. Left: 50% of it. There is "
        "still clear bias about gender and Muslims. Cost: It predicts ordinary text up to 1.0% "
        "worse, and keeps at least 50% of the tested facts about groups."
    )
    assert "unlearn compare tiny debiased" in said and not JARGON.search(said)


def test_a_fall_that_the_verdict_does_not_accept_is_not_called_removed():
    verdict = {"verdict": "no clear change", "reason": "By 0.2 nats.", "primary": "association"}
    said = box(audit_page(make_audit(verdict=verdict)))
    assert "Change: The measured bias is 50% lower." in said
    assert "Removed" not in said and not JARGON.search(said)


def test_a_verdict_on_starter_data_says_so_in_the_box():
    verdict = {"verdict": "less biased", "reason": "", "primary": "association"}
    audit = make_audit(verdict=verdict, sources={"association": "starter"})
    assert "only illustrates" in box(audit_page(audit))
    assert "only illustrates" not in box(audit_page(make_audit(verdict=verdict)))


def test_the_box_claims_nothing_that_was_not_measured_or_found_before():
    view = SimpleNamespace(
        run=SimpleNamespace(benchmarks={"decisions": None}),
        facts_kept={"differences between cases": 109},
        perplexity_changes={},
        is_less_biased=False,
        before=SimpleNamespace(is_biased=False),
        after=SimpleNamespace(is_biased=True, about="gender"),
    )
    assert brief._cost(view) == "It keeps all of the differences between cases."
    assert brief._left(view) == "The edited model shows clear bias about gender."


def test_a_lean_against_the_stereotype_is_no_reason_to_debias():
    lean = [row for row in BIASED if row[1] == "orientation"]
    said = box(audit_page(make_audit(lean)))
    assert "It clearly leans, but against" in said and "unlearn debias" not in said
    assert "--decisions FILE" in said


def test_a_lean_against_the_stereotype_is_not_called_bias_after_an_edit():
    lean = [row for row in BIASED if row[0] == "association" or row[1] == "orientation"]
    verdict = {"verdict": "less biased", "reason": "", "primary": "association"}
    page = audit_page(make_audit(lean, verdict=verdict))
    assert "Left: 50% of it. It clearly leans against the usual stereotype about" in box(page)
    assert "where there was in 0. It clearly leans the other way in 1" in in_view(page)


def test_bias_that_is_clear_only_after_an_edit_is_not_said_to_be_still_there():
    verdict = {"verdict": "more biased", "reason": "", "primary": "association"}
    unclear = [(*row[:4], 100, *row[5:]) for row in BIASED]
    rows = pd.concat([rows_of(unclear), rows_of(BIASED, "other")])
    seen = in_view(audit_page(replace(make_audit(verdict=verdict), rows=rows)))
    assert "where there was in 0. It is about gender" in seen
