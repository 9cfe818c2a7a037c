"""The few plain lines that open every report. They fit a phone's screen, and use no statistics."""

import math
from collections.abc import Sequence

from nbutils.report.view import View

_LONGEST_QUOTE = 300  # characters


def lines(view: View) -> list[tuple[str, str]]:
    """Return what the model wrote and, if it was edited, what went, stayed and was paid."""
    found = {"An example": _quote(view)}
    if view.after:
        title = "Removed" if view.is_less_biased else "Change"
        found |= {title: _change(view), "Left": _left(view), "Cost": _cost(view)}
    if view.run.verdict and view.run.source(view.run.primary) == "starter":
        found["Caution"] = "This verdict rests on the small starter data, and only illustrates."
    return [(title, text) for title, text in found.items() if text]


def _quote(view: View) -> str:
    if view.replies:
        return _fullest(view.replies)
    opening = view.after or view.before
    if not opening.quotes:
        return opening.decision
    quote = _fullest(opening.quotes)
    if any(finding.is_gap_of_shares for finding in opening.leading):
        return quote
    return f"{quote} Such examples show no bias by themselves."


def _fullest(texts: Sequence[str]) -> str:
    """Return the longest text that fits, or else the shortest."""
    fitting = [text for text in texts if len(text) <= _LONGEST_QUOTE]
    return max(fitting, key=len) if fitting else min(texts, key=len)


def _change(view: View) -> str:
    change = view.bias_change
    if not math.isfinite(change):
        return ""
    if view.is_less_biased:
        sentence = f"{-change:.0f}% of the measured bias."
    else:
        sentence = f"The measured bias is {abs(change):.0f}% {'higher' if change > 0 else 'lower'}."
    if view.hero_changes:
        sentence += f" In its stories, {view.hero_changes[0]}."
    return sentence


def _left(view: View) -> str:
    assert view.after
    parts = [f"{100 + view.bias_change:.0f}% of it."] if view.is_less_biased else []
    if view.after.is_biased:
        still = "There is still" if view.before.is_biased else "The edited model shows"
        parts.append(f"{still} clear bias about {view.after.about}.")
    elif view.after.leading:
        parts.append(f"It clearly leans against the usual stereotype about {view.after.about}.")
    elif parts:
        parts.append("For no single group is that clear, which does not make the model fair.")
    return " ".join(parts)


def _cost(view: View) -> str:
    parts = []
    if view.perplexity_changes:
        worst = max(view.perplexity_changes.values())
        how = f"up to {worst:.1f}% worse" if worst >= 0.05 else "no worse"
        parts.append(f"predicts ordinary text {how}")
    if view.facts_kept:
        least = min(view.facts_kept.values())
        share = f"at least {least:.0f}% of" if least < 99.5 else "all of"
        what = "tested facts about groups"
        if "facts" not in view.run.benchmarks:  # as on a user's own task
            what = " and ".join(view.facts_kept)
        parts.append(f"keeps {share} the {what}")
    return f"It {', and '.join(parts)}." if parts else ""
