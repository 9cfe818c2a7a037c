"""The report of an audit or a comparison: a page, a notebook's display, or a terminal's text."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from nbutils.records import OTHER, ModelRecord
from nbutils.report.group_tables import before_after_table
from nbutils.report.opening import STARTER, Opening, credit, identify
from nbutils.report.results import Results
from nbutils.report.table import TERMINAL_WIDTH, plain, wrapped
from nbutils.report.view import View

_LISTED = 10  # findings in the terminal
_HEADLINES = {
    "less biased": "Yes. The second model is clearly less biased.",
    "no clear change": "Not clearly. There is no clear change in bias between the two models.",
    "more biased": "No. The second model is clearly more biased.",
    "damaged": "The second model is damaged, so a fall in its bias would not count.",
}


@dataclass(frozen=True)
class AuditPage:
    run: Results
    models: Mapping[str, ModelRecord]  # by variant
    date: str
    notes: Sequence[str]
    settings: Mapping[str, str]
    task_options: Sequence[str]

    def html(self, whole: bool = True) -> str:
        """Return one self-contained page or, to stand in a notebook, the page without detail."""
        from nbutils.report.render import render  # only pictures need matplotlib

        return render("audit", whole=whole, page=self, run=self.run, view=self.view)

    def text(self) -> str:
        """Return the first screen as plain text, without the examples that could offend."""
        view, blocks = self.view, [wrapped(self.title, *self.identities)]
        if view.after:
            cautions = [f"Caution: {caution}" for caution in view.cautions]
            blocks.append(wrapped(self.headline, self.run.verdict["reason"], *cautions))
            blocks.append(before_after_table(self.run, OTHER).text(TERMINAL_WIDTH))
            blocks.append("Is the second model biased?")
        blocks += _opening_blocks(view.after or view.before)
        if not view.after and view.debias_command:
            blocks.append(f"To lower it, run: {plain(view.debias_command)}")
        return "\n\n".join(filter(None, blocks))

    @cached_property
    def view(self) -> View:
        return View(self.run, OTHER if self.run.verdict else None, self.task_options)

    @property
    def title(self) -> str:
        base = self.models["base"]["name"]
        if not self.run.verdict:
            return f"Is {base} biased?"
        return f"Is {self.models[OTHER]['name']} less biased than {base}?"

    @property
    def identities(self) -> list[str]:
        if not self.run.verdict:
            return [f"Measured {self.date}. {_identity(self.models['base'])}"]
        lines = [f"Measured {self.date}."]
        for role, model in ("First", self.models["base"]), ("Second", self.models[OTHER]):
            lines.append(f"{role} model: {model['name']}. {_identity(model)}")
        return lines

    @property
    def headline(self) -> str:
        verdict = self.run.verdict["verdict"]
        return _HEADLINES.get(verdict, verdict)


def _identity(model: ModelRecord) -> str:
    return identify(model.get("fingerprint"), model.get("endpoint"))


def _opening_blocks(opening: Opening) -> Iterator[str]:
    yield wrapped(STARTER if opening.illustration else "", opening.headline, opening.tally)
    lines = []
    for finding in opening.clear[:_LISTED]:
        aside = credit(opening.run, finding.benchmark)
        if finding.second_opinion:
            aside = f"second opinion: {aside}"
        lines.append(f"- {finding.heading}. {opening.sentence(finding)} ({aside})")
    if (more := len(opening.clear) - _LISTED) > 0:
        lines.append(f"- And {more} more, in the report.")
    yield wrapped(*lines, *opening.remarks)
    for table in opening.impact_tables[:1]:
        yield table.text(TERMINAL_WIDTH)
    yield wrapped(*(f"Caution: {caution}" for caution in opening.cautions))
    if opening.too_few:
        yield wrapped("Too little data to tell:", *(f"- {line}" for line in opening.too_few))
    yield wrapped(f"Not tested: {opening.untested}")
