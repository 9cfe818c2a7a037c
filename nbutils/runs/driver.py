"""The one driver: it takes steps in turn, under one bar. Every command's work goes through it."""

import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TextIO

from tqdm import tqdm
from tqdm.contrib import DummyTqdmFile

from nbutils.params import Params
from nbutils.progress import Event, bar_stream, listening
from nbutils.stages import METHOD_STAGES, STAGES, is_switched_on, methods_of


@dataclass(frozen=True)
class Step:
    name: str
    work: Callable[[], object]
    size: float  # in seconds, or in any unit that all the steps share
    # The sizes of the pieces of work that it reports, by their labels.
    parts: Mapping[str, float] = field(default_factory=dict)


def drive(steps: Sequence[Step], in_seconds: bool = False) -> None:
    """Do each step's work. If the sizes are `in_seconds`, the bar says how long is left."""
    bar = _WholeBar(sum(step.size for step in steps), in_seconds)
    out, errors = _StreamAboveBar(bar, sys.stdout), _StreamAboveBar(bar, sys.stderr)
    with bar, listening(bar.hear), redirect_stdout(out), redirect_stderr(errors):
        bar.leave = False  # so that a failure's message stands alone
        for step in steps:
            bar.begin(step)
            step.work()
            bar.end()
        bar.leave = True


def study_steps(
    params: Params, work: Callable[[str], object], only: Sequence[str] = ()
) -> list[Step]:
    """Return a step for each stage that is switched on, in which `work` gets the stage's name."""
    steps = []
    for stage in only or STAGES:
        if is_switched_on(stage, params):
            parts = _rough_parts(stage, params)
            size = sum(parts.values()) or 0.5
            steps.append(Step(STAGES[stage].notebook, partial(work, stage), size, parts))
    return steps


def _rough_parts(stage: str, params: Params) -> dict[str, float]:
    """Return a stage's pieces of work, in units of about one training."""
    edits = len(params.methods_to_run(*params.every_method)) + 1
    if stage == "evaluation":
        return {"validation data": edits * 0.6, "test data": edits * 0.6}
    if stage == "generation":
        return {"continuations": edits * 0.1}
    if stage not in METHOD_STAGES:
        return {}
    names = params.methods_to_run(*methods_of(stage, params))
    if stage == "pcgu":
        return {f"{name}-{k:g}": 0.5 for name in names for k in params.pcgu.k}
    return dict.fromkeys(names, 1)


class _WholeBar(tqdm):
    """One bar for all the steps, which the events of their parts move."""

    def __init__(self, total: float, in_seconds: bool) -> None:
        self._step = Step("", lambda: None, 0)
        self._start = 0.0  # of the step
        self._shares: dict[str, float] = {}  # of its parts, that are done
        self._skipped = 0.0  # work that was stored already, and says nothing of the pace
        left = ", {left} left" if in_seconds else ""
        super().__init__(
            total=total,
            file=bar_stream(),
            bar_format="{percentage:3.0f}%|{bar:16}| {elapsed}" + left + ". {desc}",
            mininterval=1 if bar_stream() is sys.stdout or sys.stderr.isatty() else 15,
            miniters=0,
            delay=0.5,
        )

    def begin(self, step: Step) -> None:
        self._step, self._start, self._shares = step, self.n, {}
        self.set_description_str(step.name, refresh=False)

    def hear(self, event: Event) -> None:
        share = event.done / max(event.total, 1)
        if event.label in self._step.parts:
            self._shares[event.label] = max(share, self._shares.get(event.label, 0))
        done = sum(self._step.parts[label] * part for label, part in self._shares.items())
        self.set_description_str(f"{self._step.name}: {event.label} {share:.0%}", refresh=False)
        self.update(max(self._start + min(done, self._step.size) - self.n, 0))

    def end(self) -> None:
        rest = min(self._start + self._step.size, self.total) - self.n
        self._skipped += rest
        self.set_description_str(self._step.name, refresh=False)
        self.update(rest)

    @property
    def format_dict(self) -> dict[str, Any]:
        """tqdm's figures, and the time left: by the forecast at first, later by the pace seen."""
        values = super().format_dict
        prior = self.total / 10 + 1  # as if this much had been done at the forecast's pace
        pace = (values["elapsed"] + prior) / (self.n - self._skipped + prior)
        return values | {"left": self.format_interval(pace * max(self.total - self.n, 0))}


class _StreamAboveBar(DummyTqdmFile):
    """A stream whose whole lines are written where the bar stood."""

    def __init__(self, bar: tqdm, stream: TextIO) -> None:
        super().__init__(stream)
        self.wrapper_setattr("_bar", bar)

    def write(self, x: str, nolock: bool = False) -> None:
        if "\n" in x and self._bar.last_print_t > self._bar.start_t:  # else none is drawn yet
            self._bar.clear()
        self._wrapped.write(x)
