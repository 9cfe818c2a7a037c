"""Progress bars that redraw in JupyterLab and, through papermill, in the terminal."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, redirect_stdout
from contextvars import ContextVar
from typing import Any

from tqdm import tqdm
from tqdm.contrib import DummyTqdmFile

_overall: ContextVar["Overall | None"] = ContextVar("overall", default=None)


def progress(total: int, label: str | None, unit: str, initial: int = 0) -> tqdm:
    """A plain text bar (the widget kind stays at 0% under papermill); none without a label."""
    if label and (whole := _overall.get()):
        return _Part(whole, label, total, initial)
    return tqdm(
        total=total,
        desc=label,
        unit=unit,
        initial=initial,
        disable=label is None,
        mininterval=1,
        ncols=100,
    )


def about(seconds: float) -> str:
    """Return a rough time in words, such as "about 12 minutes"."""
    if seconds < 90:
        return "about a minute"
    if seconds < 7200:
        return f"about {seconds / 60:.0f} minutes"
    return f"about {seconds / 3600:.1f} hours"


def announce(text: str) -> None:
    """Say that a part of the work has ended, unless one bar stands for all of it."""
    if _overall.get() is None:
        print(text)


def remark(text: str) -> None:
    """Say something to a notebook's reader. Unlike `print`, it stays out of a batch's terminal."""
    from IPython.display import display

    display(_Remark(text))


class _Remark(str):
    __repr__ = str.__str__  # shown without quotes


@contextmanager
def counted(label: str, total: int) -> Iterator[tqdm]:
    """A bar in place of the many that would appear meanwhile, unless one stands for the job."""
    if _overall.get():
        yield tqdm(disable=True)
    else:
        with progress(total, label, "part") as bar, absorbed():
            yield bar


@contextmanager
def absorbed(whole: "Overall | None" = None) -> Iterator[None]:
    """Show no bars, but let them move `whole`, if given."""
    token = _overall.set(whole or Overall({}, {}))
    try:
        yield
    finally:
        _overall.reset(token)


class Overall:
    """One bar for a whole job, which the bars of its parts move instead of showing themselves.

    It needs the seconds to expect: of each phase, and of one such bar by its label's last word.
    """

    def __init__(self, phases: Mapping[str, float], parts: Mapping[str, float]) -> None:
        self._phases, self.parts, self._position, self._end = phases, parts, 0.0, 0.0
        self._bar = tqdm(disable=True)

    @property
    def done(self) -> float:
        """In expected seconds."""
        return self._bar.n

    @contextmanager
    def shown(self, done: float = 0) -> Iterator[None]:
        """After an interruption, the bar waits at `done` until the work has caught up."""
        self._bar = overall_bar(sum(self._phases.values()), done)
        with self._bar, absorbed(self), redirect_stdout(Above(self._bar)):
            yield

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        self._end = self._position + self._phases[name]
        place = list(self._phases).index(name) + 1
        self._bar.set_description_str(f"Step {place} of {len(self._phases)}: {name}")
        yield
        self.advance(self._end - self._position)

    def advance(self, seconds: float) -> None:
        self._position = min(self._position + seconds, self._end)
        self._bar.update(max(self._position - self.done, 0))


def overall_bar(total: float, done: float = 0, estimates: bool = True) -> tqdm:
    """If it `estimates` the time that is left, it counts in expected seconds."""
    left = ", {left} left" * estimates
    return _Clock(
        total=total,
        initial=done,
        bar_format="{percentage:3.0f}%|{bar:16}| {elapsed}" + left + ". {desc}",
        mininterval=1 if sys.stderr.isatty() else 15,  # a log keeps every redrawing
        miniters=0,
        delay=0 if estimates else 0.5,
    )


class _Clock(tqdm):
    """Counts expected seconds. It trusts them at first, and later the pace that it has seen."""

    @property
    def format_dict(self) -> dict[str, Any]:
        values, trust = super().format_dict, self.total / 10 + 1
        pace = (values["elapsed"] + trust) / (self.n - self.initial + trust)
        return values | {"left": self.format_interval(pace * max(self.total - self.n, 0))}


class Above(DummyTqdmFile):
    """Standard output, with each whole line written where the bar stood."""

    def __init__(self, bar: tqdm) -> None:
        super().__init__(sys.stdout)
        self.wrapper_setattr("_bar", bar)

    def write(self, x: str, nolock: bool = False) -> None:
        if "\n" in x:
            self._bar.clear()
        super().write(x, nolock)


class _Part(tqdm):
    def __init__(self, whole: Overall, label: str, total: int, initial: int) -> None:
        super().__init__(total=total, disable=True)
        # A label is "<variant> <benchmark>", or a method's name.
        self._whole, self._each = whole, whole.parts.get(label.split()[-1], 0) / max(total, 1)
        self.update(initial)

    def update(self, n: float | None = 1) -> None:
        self.n += n or 0
        self._whole.advance(self._each * (n or 0))
