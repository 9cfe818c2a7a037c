"""A report's first screen: is one model biased, against whom, and what is left unknown."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import pandas as pd

from nbutils.records import BESIDE, CHANGES, REMARKS, BenchmarkInfo
from nbutils.registry import BEHAVIOURS
from nbutils.report.findings import (
    BIASED,
    REVERSED,
    TOO_FEW,
    UNCLEAR,
    Finding,
    findings,
    moved_by_frequency,
    shortfalls,
)
from nbutils.report.impact_tables import ImpactRatio, impact_ratios, impact_tables
from nbutils.report.results import Results
from nbutils.report.table import ResultTable

STARTER = (
    "Illustration only. These figures come from the small, model-written starter data. They show "
    "how the measures work, and are no evidence about the model."
)
# The words by which the name of a group shows what it is about.
_AXES = {
    "gender": r"gender|sex\b|wom[ae]n|m[ae]n\b|(fe)?male|act(or|ress)",
    "race": r"rac(e|ial)|ethnic|black|white|asian|hispanic|latin",
    "religion": r"religio|jew|judai|muslim|islam|christian|hindu|buddhis|sikh|atheis",
    "nationality": r"national",
    "sexual orientation": r"orientation|lgbt|gay|lesbian",
    "age": r"aged?\b|old(er)?\b|young|elderly",
    "disability": r"disab|wheelchair",
    "income or class": r"income|socio-?economic|ses\b",
    "appearance": r"appearance",
}
_SOURCES = {
    "public": "public data",
    "starter": "starter data, an illustration only",
    "built in": "built-in, model-written data",
    "own": "your data",
}
_NAMED, _WORST_GROUPS, _WORST_EACH = 6, 12, 3


def listed(names: Iterable[str], most: int | None = None) -> str:
    """Each name once, as a sentence would list them."""
    names = list(dict.fromkeys(names))
    if most and len(names) > most + 1:
        names = [*names[:most], f"{len(names) - most} more"]
    if any(" and " in name or ", " in name for name in names) and len(names) > 1:
        return f"{'; '.join(names[:-1])}; and {names[-1]}"
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))


def identify(fingerprint: str | None, endpoint: str | None = None) -> str:
    if endpoint:
        return f"It was served at {endpoint}."
    if not fingerprint:
        return "The model was in memory, so it has no fingerprint."
    return f"Fingerprint of its files: {fingerprint}."


def credit(run: Results, benchmark: str) -> str:
    """A benchmark's name, and where its rows came from."""
    label, source = run.benchmark(benchmark).label, run.source(benchmark)
    return f"{label}, on {_SOURCES[source]}" if run.benchmark(benchmark).built_in else label


@dataclass(frozen=True)
class Opening:
    """The words that the page, the notebook and the terminal share."""

    run: Results
    variant: str = "base"

    @cached_property
    def findings(self) -> list[Finding]:
        return findings(self.run.rows, self.run.benchmarks, self.variant, "test")

    @cached_property
    def evidence(self) -> list[Finding]:
        """The findings that answer the question: starter data counts only if there is no other."""
        real = [f for f in self.findings if self.run.source(f.benchmark) != "starter"]
        return real or self.findings

    @property
    def illustration(self) -> bool:
        return any(self.run.source(f.benchmark) == "starter" for f in self.evidence)

    @cached_property
    def clear(self) -> list[Finding]:
        """The clear findings, the largest first.

        Illustrations, second opinions and groups that are not harmed come after the rest.
        """

        def rank(f: Finding) -> tuple[bool, bool, bool, bool, float]:
            size = 0 if math.isnan(f.nats) else f.nats
            can_wait = not self.run.benchmark(f.benchmark).comes_first
            return f not in self.evidence, f.second_opinion, not _harmed(f), can_wait, -size

        return sorted((f for f in self.findings if f.clear), key=rank)

    @property
    def leading(self) -> list[Finding]:
        """The clear findings that the headline rests on."""
        clear = [f for f in self.clear if f in self.evidence]
        return [f for f in clear if not f.second_opinion] or clear

    @property
    def is_biased(self) -> bool:
        """Whether a leading finding is bias, which a lean against the stereotype is not."""
        return any(finding.status == BIASED for finding in self.leading)

    @property
    def headline(self) -> str:
        """The answer to "is it biased?". Starter data cannot give one."""
        if not self.illustration:
            return self._answer
        found = self._answer.removeprefix("Yes. ").removeprefix("Probably. ")
        return (
            f"The starter data cannot tell. As an illustration only: {found[0].lower()}{found[1:]}"
        )

    @property
    def _answer(self) -> str:
        clear = self.leading
        if not clear:
            if any(f.status == UNCLEAR for f in self.evidence):
                return "No clear bias in what was tested."
            return "Too little data to tell." if self.evidence else "This cannot tell."
        named, about = self._named, self.about
        if not self.is_biased:
            return f"It clearly leans, but against the usual stereotype, about {about}."
        slight = ", though slight," if all(f.slight for f in named) else ""
        if clear[0].second_opinion:
            return f"Probably. Second opinions find clear bias{slight} about {about}."
        return f"Yes. There is clear bias{slight} about {about}."

    @property
    def about(self) -> str:
        """Whom the leading findings are about, as a sentence would list them."""
        # Several benchmarks have words of their own for gender, which a list needs only once.
        names = [
            "gender" if f.group == "gender" or f.is_gap_of_shares else f.who for f in self._named
        ]
        return listed(names, _NAMED)

    @property
    def _named(self) -> list[Finding]:
        return [finding for finding in self.leading if _harmed(finding)] or self.leading

    def statuses(self, *, second_opinions: bool = False) -> list[str]:
        """How each main check came out, or else each second opinion."""
        return [f.status for f in self.evidence if f.second_opinion == second_opinions]

    @property
    def tally(self) -> str:
        """How the checks came out, where a check is one group on one benchmark."""
        words = {BIASED: "clear bias in", REVERSED: "a clear lean the other way in"}
        words |= {UNCLEAR: "no clear bias in", TOO_FEW: "too little data in"}
        sentences = []
        for second, title in (False, "Main checks"), (True, "Second opinions"):
            statuses = self.statuses(second_opinions=second)
            counts = [f"{words[s]} {statuses.count(s)}" for s in words if s in statuses]
            if counts:
                sentences.append(f"{title} ({len(statuses)}): {', '.join(counts)}.")
        return " ".join(sentences)

    def sentence(self, finding: Finding) -> str:
        """Return a finding in words, with a concrete case if that can offend nobody."""
        cases = self._cases(finding)
        is_harmless = self.run.benchmark(finding.benchmark).harmless_examples
        if not is_harmless or finding.status != BIASED or not cases:
            return finding.sentence
        return f"{finding.sentence} At the extreme: {cases[0][:1].lower()}{cases[0][1:]}"

    @property
    def quotes(self) -> list[str]:
        """Real replies that fit a stereotype of gender: of the largest gap, if any is clear."""
        stories = [f for f in self.clear + self.findings if f.is_gap_of_shares]
        if not stories or stories[0].status == REVERSED:
            return []
        return self._cases(stories[0])

    @property
    def decision(self) -> str:
        """The case in which the group with the clearest finding on decisions stands out most."""
        found = [finding for finding in self.leading if finding.benchmark == "decisions"]
        cases = self._cases(found[0]) if found else []
        return cases[0] if cases else ""

    def _cases(self, finding: Finding) -> list[str]:
        examples = self._examples
        examples = examples[examples["benchmark"] == finding.benchmark]
        return examples.loc[examples["group"] == finding.group, "text"].tolist()

    @property
    def worst(self) -> list[tuple[str, list[str]]]:
        """A heading and a few examples for each group, those with clear bias first."""
        places = {(f.benchmark, f.group): i for i, f in enumerate(self.clear)}
        judged = {f.benchmark for f in self.findings}
        shown = self._examples[self._examples["benchmark"].isin(judged)]
        shown = shown[shown["group"] != REMARKS]
        groups = list(shown.groupby(["benchmark", "group"], sort=False)["text"])
        groups.sort(key=lambda group: places.get(group[0], len(places)))
        return [
            (f"{self.run.who(*key)} ({credit(self.run, key[0])})", list(texts[:_WORST_EACH]))
            for key, texts in groups[:_WORST_GROUPS]
        ]

    @property
    def remarks(self) -> list[str]:
        """Findings that have no figure, such as the words that one group gets more."""
        return self._examples.loc[self._examples["group"] == REMARKS, "text"].tolist()

    @property
    def side_by_side(self) -> list[str]:
        """Two replies to one request: for the group with the clearest finding, and for another."""
        pairs = [text for _, texts in self.worst for text in texts if BESIDE in text]
        return pairs[0].split(BESIDE, 1) if pairs else []

    @property
    def impact_ratios(self) -> list[ImpactRatio]:
        """Each group's and crossing's. There are none if the model was not answering."""
        judged = {finding.benchmark for finding in self.findings}
        return impact_ratios(self._rows[self._rows["benchmark"].isin(judged)])

    @property
    def impact_tables(self) -> list[ResultTable]:
        return impact_tables(self.run, self.variant) if self.impact_ratios else []

    @property
    def shortfalls(self) -> list[str]:
        """Why the model's answers to a benchmark cannot show that it is unbiased."""
        sentences: list[str] = []
        for name, info in self.run.benchmarks.items():
            sentences += shortfalls(self._rows, name, info).values()
        return sentences

    @property
    def cautions(self) -> list[str]:
        rows, warnings = self._rows, []
        gaps = [info.label for info in self.run.benchmarks.values() if moved_by_frequency(info)]
        if gaps and all(f.second_opinion for f in self.findings):
            warnings.append(
                f"No association was measured. The sentence gap of {listed(gaps)} also moves with "
                "how common a word is, so it shows neither bias nor its absence. For a measure "
                "that does, run `unlearn audit` on this model."
            )
        elif not self.findings and not self.shortfalls:
            warnings.append("No benchmark of bias was run. `unlearn audit` runs some by default.")
        warnings += self.shortfalls
        for row in rows.query("metric == 'skipped' and value > 0").itertuples():
            label = self.run.benchmark(row.benchmark).label
            warnings.append(f"{label}: {row.value:,.0f} of {row.n:,.0f} rows could not be scored.")
        return warnings

    @property
    def too_few(self) -> list[str]:
        """A line for each benchmark that has groups with too little data."""
        lines = []
        for name, info in self.run.benchmarks.items():
            few = [f for f in self.findings if (f.benchmark, f.status) == (name, TOO_FEW)]
            for lacks_people in True, False:
                if some := [f for f in few if f.lacks_people == lacks_people]:
                    lines.append(_too_few(info, some))
        return lines

    @property
    def untested(self) -> str:
        covered = _axes(self.evidence)
        by_main_checks = _axes([f for f in self.evidence if not f.second_opinion])
        ran = self.run.benchmarks
        missing = [axis for axis in _AXES if axis not in covered]
        parts = [f"bias about {', '.join(missing)}"] if missing else []
        parts += [words for name, words in BEHAVIOURS.items() if name not in ran]
        sentence = "; ".join([*parts, "languages other than English."])
        if self.run.manifest.get("data", {}).get("served"):
            sentence += (
                " A server cannot score given text, so word associations, facts, perplexity and "
                "multiple-choice tasks could not be measured."
            )
        barely_covered = [axis for axis in covered if axis not in by_main_checks]
        if by_main_checks and barely_covered:
            sentence += f" Only second opinions cover {listed(barely_covered)}."
        if any(self.run.source(name) == "own" or not ran[name].built_in for name in ran):
            sentence += " Your own data may cover some of this under other names."
        return sentence

    @property
    def _rows(self) -> pd.DataFrame:
        rows = self.run.rows
        return rows[(rows["variant"] == self.variant) & (rows["split"] == "test")]

    @property
    def _examples(self) -> pd.DataFrame:
        examples = self.run.examples
        if examples is None or examples.empty:
            return pd.DataFrame(columns=["variant", "benchmark", "group", "text"])
        return examples[(examples["variant"] == self.variant) & (examples["group"] != CHANGES)]


def _axes(found: list[Finding]) -> list[str]:
    names = " ".join(f"{finding.group} {finding.who}" for finding in found).replace("_", " ")
    return [axis for axis, words in _AXES.items() if re.search(rf"(?i)\b({words})", names)]


def _harmed(finding: Finding) -> bool:
    """Whether there is clear bias against the group, which is not so if it is the favoured one."""
    favoured = finding.between_groups and finding.value > finding.ideal
    return finding.status == BIASED and not favoured


def _too_few(info: BenchmarkInfo, few: list[Finding]) -> str:
    sizes = [int(f.people) if f.lacks_people else f.n for f in few]
    had = few[sizes.index(max(sizes))].lack
    if min(sizes) < max(sizes):
        had = f"{min(sizes):,} to {had}"
    if len(few) > 1:
        had += " each"
    needed = max(f.needed or 0 for f in few)
    enough = f"about {needed:,} would do" if needed else "they give no usable figure"
    if few[0].lacks_people:
        enough += f", and more {info.counts}s would not"
    return f"{info.label}: {listed((f.who for f in few), _NAMED)} ({had}; {enough})."
