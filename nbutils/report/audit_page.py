"""The report of an audit or a comparison: a page, a notebook's display, or a terminal's text."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import wcwidth

from nbutils.records import OTHER, Manifest
from nbutils.report.group_tables import before_after_table
from nbutils.report.opening import STARTER, Opening, credit, identify, listed
from nbutils.report.results import Results, VariantRow, grown_groups
from nbutils.report.table import plain

if TYPE_CHECKING:
    from nbutils.evaluation.audit import Audit

_WIDTH, _LISTED = 100, 10
_HEADLINES = {
    "less biased": "Yes. The second model is clearly less biased.",
    "no clear change": "Not clearly. There is no clear change in bias between the two models.",
    "more biased": "No. The second model is clearly more biased.",
    "damaged": "The second model is damaged, so a fall in its bias would not count.",
}


def audit_page(audit: "Audit") -> str:
    """One self-contained HTML page."""
    from nbutils.report.render import render  # Only pictures need matplotlib.

    return render("audit", whole=True, **_story(audit))


def opening_html(audit: "Audit") -> str:
    """The page without its detail, to stand in a notebook."""
    from nbutils.report.render import render

    return render("audit", whole=False, **_story(audit))


def opening_text(audit: "Audit") -> str:
    """The first screen as plain text, without the examples that could offend."""
    story = _story(audit)
    blocks = [wrapped(story["title"], *story["identities"])]
    if verdict := audit.verdict:
        cautions = [f"Caution: {caution}" for caution in story["cautions"]]
        blocks.append(wrapped(story["headline"], verdict["reason"], *cautions))
        blocks.append(before_after_table(story["run"], OTHER).text(_WIDTH))
        blocks.append("Is the second model biased?")
    return "\n\n".join([*blocks, *filter(None, _opening_blocks(story["opening"]))])


def _opening_blocks(opening: Opening) -> Iterator[str]:
    yield wrapped(STARTER * opening.illustration, opening.headline, opening.tally)
    lines = []
    for finding in opening.clear[:_LISTED]:
        aside = "second opinion: " * finding.second_opinion + credit(opening.run, finding.benchmark)
        lines.append(f"- {opening.sentence(finding)} ({aside})")
    if (more := len(opening.clear) - _LISTED) > 0:
        lines.append(f"- And {more} more, in the report.")
    yield wrapped(*lines)
    yield wrapped(*(f"Caution: {caution}" for caution in opening.cautions))
    if opening.too_few:
        yield wrapped("Too little data to tell:", *(f"- {line}" for line in opening.too_few))
    yield wrapped(f"Not tested: {opening.untested}")


def wrapped(*paragraphs: str) -> str:
    lines = []
    for text in filter(None, paragraphs):
        indent = "  " * text.startswith("- ")
        lines += wcwidth.wrap(plain(text), _WIDTH, subsequent_indent=indent, break_on_hyphens=False)
    return "\n".join(lines)


def _story(audit: "Audit") -> dict[str, Any]:
    run, names = _as_run(audit), {key: model["name"] for key, model in audit.models.items()}
    story: dict[str, Any] = {"audit": audit, "run": run}
    if not (verdict := audit.verdict):
        identity = identify(audit.models["base"].get("fingerprint"))
        story["identities"] = [f"Measured {audit.date}. {identity}"]
        return story | {"title": f"Is {names['base']} biased?", "opening": Opening(run)}
    story["identities"] = [f"Measured {audit.date}."] + [
        f"{role} model: {names[key]}. {identify(audit.models[key].get('fingerprint'))}"
        for role, key in (("First", "base"), ("Second", OTHER))
    ]
    grown = grown_groups(run, verdict["worse_groups"])
    cautions = [STARTER] * (run.source(run.primary) == "starter") + verdict["cautions"]
    cautions += [said for said in verdict.get("unmeasured", []) if said not in verdict["reason"]]
    return story | {
        "title": f"Is {names[OTHER]} less biased than {names['base']}?",
        "headline": _HEADLINES.get(verdict["verdict"], verdict["verdict"]),
        "cautions": cautions + [f"Bias clearly grew for {listed(grown)}."] * bool(grown),
        "opening": Opening(run, OTHER),
        "before": Opening(run),
    }


def _as_run(audit: "Audit") -> Results:
    """An audit is a study with no training, all of whose data is test data."""
    data: Any = {"illustration": "starter" in audit.sources.values(), "sources": audit.sources}
    manifest: Manifest = {"model": audit.models["base"], "data": data}
    manifest["benchmarks"] = {name: info.model_dump() for name, info in audit.benchmarks.items()}
    variants = tuple(VariantRow(name, name, chosen=True) for name in audit.models)
    rows, verdict = audit.rows.assign(split="test"), dict(audit.verdict or {})
    return Results(Path(), rows, variants, verdict, None, manifest, audit.examples)
