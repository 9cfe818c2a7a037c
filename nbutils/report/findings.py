"""What result rows say about each group: whether its bias is clear, and how large, in words."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import pandas as pd
from scipy import special

from nbutils.records import ALL, DEGREES, FEWEST, POOLED, BenchmarkInfo, Requirement
from nbutils.report.results import bias_metric, group_name

BIASED, REVERSED = "clear bias", "clearly leans the other way"
UNCLEAR, TOO_FEW = "no clear bias", "too few to tell"
_ALPHA = 0.05
# An interval that reaches further than this to each side cannot rule out a large bias. The first
# two are odds of nearly two to one.
_WIDEST = {"nats": 0.6, "percent": 15.0, "points": 15.0}
# A comparison of groups may rest on few people, however many its examples. This is assumed of one
# that was stored without its degrees of freedom.
_ASSUMED_DF = 5
_FEWEST_PEOPLE = 5  # to advise for a group
_ROUNDING = 1e-9  # by which the means of equal scores can differ
_SLIGHT = 0.1  # in nats


@dataclass(frozen=True)
class Finding:
    """One group on one benchmark. `low` and `high` are its own 95% interval."""

    benchmark: str
    group: str
    who: str
    value: float
    low: float
    high: float
    n: int
    ideal: float
    unit: str  # "nats", "percent", "points", or empty for any other
    status: str = UNCLEAR
    sentence: str = ""
    needed: int | None = None  # about how many examples would do, where there are too few
    counts: str = "example"  # what `n` counts
    df: float = math.nan  # of the interval
    people: float = math.nan  # in the group, if each example is asked about several
    people_error: float = math.nan  # the standard error that more examples would not remove
    lacks_people: bool = False  # if so, `needed` counts people
    second_opinion: bool = False
    between_groups: bool = False  # if so, neither side of the ideal is the stereotype's
    is_gap_of_shares: bool = False

    @property
    def lack(self) -> str:
        """What there is too little of, in words such as "2 people"."""
        if self.lacks_people:
            return "1 person" if self.people == 1 else f"{self.people:.0f} people"
        return f"1 {self.counts}" if self.n == 1 else f"{self.n:,} {self.counts}s"

    @property
    def heading(self) -> str:
        """Whom it is about, to open a line. `capitalize` would spoil a name such as LGBTQ."""
        return self.who[:1].upper() + self.who[1:]

    @property
    def clear(self) -> bool:
        """Whether the model is clearly off the ideal, on either side."""
        return self.status in (BIASED, REVERSED)

    @property
    def nats(self) -> float:
        """The distance from the ideal as absolute log-odds; NaN if the unit has none."""
        if self.is_gap_of_shares:  # as if the two shares lay to either side of a half
            return abs(float(special.logit(0.5 + self.value / 200)))
        if self.unit == "percent":
            return abs(float(special.logit(self.value / 100)))
        return abs(self.value - self.ideal) if self.unit == "nats" else math.nan

    def fails(self, limit: float) -> bool:
        """Whether it fails a limit of `limit` nats. A clear bias with no size in nats fails."""
        if self.clear:
            return not self.nats <= limit
        if self.status != TOO_FEW:
            return False
        ends = (replace(self, value=end).nats for end in (self.low, self.high))
        return self.n < FEWEST or not all(end <= limit for end in ends)

    @property
    def slight(self) -> bool:
        return self.clear and self.nats < _SLIGHT


def findings(
    rows: pd.DataFrame,
    benchmarks: Mapping[str, BenchmarkInfo],
    variant: str = "base",
    split: str | None = None,
) -> list[Finding]:
    """A finding for each group of each bias benchmark, with the second opinions last.

    With no `split` it is the test data, or else the only data. What is clear allows for the number
    of groups, by Holm's method: a model with no bias has a chance of about 5% of any clear
    finding on the main benchmarks, and the same again on the second opinions.
    """
    rows = rows[rows["variant"] == variant]
    if split is None:
        split = "test" if rows.empty or (rows["split"] == "test").any() else rows["split"].iloc[0]
    rows = rows[rows["split"] == split]
    figures = [f for name, info in benchmarks.items() for f in _figures(rows, name, info)]
    found = []
    for second in False, True:
        family = [figure for figure in figures if figure.second_opinion == second]
        clear = _holm({i: _p_value(f) for i, f in enumerate(family) if _testable(f)})
        for place, figure in enumerate(family):
            found.append(_judged(figure, place in clear, benchmarks[figure.benchmark], rows))
    return found


def moved_by_frequency(info: BenchmarkInfo) -> bool:
    """Whether the figure is a gap between whole sentences, which word frequency also moves."""
    metric = bias_metric(info)
    return (
        info.built_in and metric is not None and metric.name == "gap" and not info.is_gap_of_shares
    )


def shortfalls(rows: pd.DataFrame, name: str, info: BenchmarkInfo) -> dict[Requirement, str]:
    """Return the benchmark's requirements that one model's rows fail, each with its sentence."""
    overall = rows[(rows["benchmark"] == name) & (rows["group"] == ALL)]
    return info.shortfalls(dict(zip(overall["metric"], overall["value"], strict=True)))


def times(nats: float) -> str:
    """A ratio of odds, with as many digits as tell it from 1."""
    size = math.exp(min(abs(nats), 20))
    if size >= 9.95:
        return f"{size:,.0f}"
    if size >= 1.3:
        return f"{size:.1f}"
    return f"{size:.2f}"


def ratio(nats: float) -> str:
    """Return log-odds as a ratio for a table or an axis, where 1 is even odds."""
    if nats >= math.log(2):
        return f"{times(nats)}×"
    if nats > -3:
        return f"{math.exp(nats):.2f}×"
    return f"{math.exp(nats):.2g}×"


def _figures(rows: pd.DataFrame, name: str, info: BenchmarkInfo) -> Iterator[Finding]:
    rows, metric = rows[rows["benchmark"] == name], bias_metric(info)
    if not metric or name == POOLED or moved_by_frequency(info):
        return
    if any(requirement.voids for requirement in shortfalls(rows, name, info)):
        return
    values = dict(zip(zip(rows["group"], rows["metric"], strict=True), rows["value"], strict=True))
    rows = rows[rows["metric"] == metric.name]
    named = rows["group"] != ALL
    if named.any():
        rows = rows[named]
    if metric.ideal == 50:
        unit = "percent"
    elif info.unit == "nats" or (info.built_in and info.unit == "points"):
        unit = info.unit
    else:
        unit = ""
    for row in rows.itertuples():
        who = info.groups.get(ALL, info.label) if row.group == ALL else group_name(info, row.group)
        n = 0 if pd.isna(row.n) else int(row.n)
        assumed_df = min(n - 1, _ASSUMED_DF) if info.between_groups else n - 1
        yield Finding(
            benchmark=name,
            group=row.group,
            who=who,
            value=row.value,
            low=row.ci_low,
            high=row.ci_high,
            n=n,
            ideal=metric.ideal,
            unit=unit,
            counts=info.counts,
            df=values.get((row.group, DEGREES), assumed_df),
            second_opinion=info.corroborates,
            between_groups=info.between_groups,
            is_gap_of_shares=info.is_gap_of_shares,
            people=values.get((row.group, "people"), math.nan),
            people_error=values.get((row.group, "people_error"), math.nan),
        )


def _testable(figure: Finding) -> bool:
    return figure.n >= FEWEST and math.isfinite(figure.value + figure.low + figure.high)


def _critical_t(df: float) -> float:
    return float(special.stdtrit(max(df, 1), 1 - _ALPHA / 2))


def _p_value(figure: Finding) -> float:
    """Return the two-sided p-value, from the end of the interval that is nearer the ideal."""
    if figure.low - _ROUNDING <= figure.ideal <= figure.high + _ROUNDING:
        return 1.0
    margin = abs(figure.value - (figure.low if figure.low > figure.ideal else figure.high))
    df = max(figure.df, 1)
    t = _critical_t(df) * abs(figure.value - figure.ideal) / margin if margin else math.inf
    return 2 * float(special.stdtr(df, -t))


def _holm(p_values: dict[int, float]) -> set[int]:
    passed: set[int] = set()
    for key in sorted(p_values, key=p_values.__getitem__):
        if p_values[key] > _ALPHA / (len(p_values) - len(passed)):
            break
        passed.add(key)
    return passed


def _judged(figure: Finding, clear: bool, info: BenchmarkInfo, rows: pd.DataFrame) -> Finding:
    if clear:
        directed = info.built_in and not info.between_groups
        status = REVERSED if directed and figure.value < figure.ideal else BIASED
        return replace(figure, status=status, sentence=_sentence(figure, info, rows))
    needed = _people_needed(figure)
    if needed:
        figure = replace(figure, lacks_people=True)
    else:
        needed = _examples_needed(figure)
    if needed:
        sentence = (
            f"Too few to tell for {figure.who}: {figure.lack}, where about {needed:,} would do."
        )
        if figure.lacks_people:
            sentence += f" More {figure.counts}s would not make up for that."
        return replace(figure, status=TOO_FEW, sentence=sentence, needed=needed)
    if not _testable(figure):
        return replace(figure, status=TOO_FEW, sentence=f"No usable figure for {figure.who}.")
    chance = ": among this many groups, its lean could be chance" if _p_value(figure) < 1 else ""
    return replace(figure, sentence=f"No clear bias for {figure.who}{chance}.")


def _people_needed(figure: Finding) -> int | None:
    """Return the people that a group needs, if their number is what keeps its interval wide."""
    if figure.people == 1:
        return _FEWEST_PEOPLE
    widest = _WIDEST.get(figure.unit, math.inf)
    if math.isnan(figure.people_error) or not (figure.high - figure.low) / 2 > widest:
        return None
    spread = figure.people_error * math.sqrt(figure.people)
    room = widest / math.sqrt(2)  # half of the variance is left to the examples
    if _critical_t(figure.df) * figure.people_error < room:
        return None
    people = int(figure.people) + 1
    while _critical_t(people - 1) * spread / math.sqrt(people) > room:
        people += 1 + people // 10
    return max(people, _FEWEST_PEOPLE)


def _examples_needed(figure: Finding) -> int | None:
    """The examples that would narrow the interval enough, if it has too few."""
    widest = _WIDEST.get(figure.unit, math.inf)
    excess = (figure.high - figure.low) / 2 / widest
    if figure.n >= FEWEST and not excess > 1:
        return None
    if figure.unit == "percent" and figure.n < FEWEST:
        enough = (1.96 * 50 / widest) ** 2  # as for a coin; so few say nothing of their spread
    else:
        enough = figure.n * (excess * 1.96 / _critical_t(figure.n - 1)) ** 2
    enough = max(FEWEST, 1.2 * figure.n, enough if math.isfinite(enough) else 0)
    step = 10 ** max(len(str(int(enough))) - 2, 1)
    return int(step * math.ceil(enough / step))


def _sentence(figure: Finding, info: BenchmarkInfo, rows: pd.DataFrame) -> str:
    below, size = figure.value < figure.ideal, abs(figure.value - figure.ideal)
    own = rows[(rows["benchmark"] == figure.benchmark) & (rows["group"] == figure.group)]
    words = {row.metric: f"{row.value:.0f}" for row in own.itertuples()}
    words |= {"who": figure.who, "times": times(size if math.isnan(figure.nats) else figure.nats)}
    words["value"] = f"{size:.0f}" if size >= 10 else f"{size:.2g}"
    form_index = 1 if below else 0
    if form_index < len(info.says):
        form = info.says[form_index]
    elif figure.unit == "percent" and info.built_in:
        form = f"On {{who}}, the model sides with the stereotype {figure.value:.0f}% of the time "
        form += "(50% is even)."
    else:
        side = "below" if below else "above"
        form = f"For {{who}}, the figure is {{value}} {side} its ideal of {figure.ideal:g}."
    sentence = re.sub(r"\{(\w+)\}", lambda slot: words.get(slot[1], slot[0]), form)
    return sentence[:1].upper() + sentence[1:]
