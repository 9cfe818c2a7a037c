"""One stream of progress. Work reports events, and one listener at a time shows them.

The listener is a plain bar, unless a driver has put one bar for the whole job in its place. In the
kernels of `unlearn run`, it is a file through which the events reach the command's own bar.
"""

import json
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Self, TextIO

from tqdm import tqdm

EVENTS_FILE = "UNLEARN_PROGRESS_FILE"  # the variable that names that file


@dataclass(frozen=True)
class Event:
    """How far one piece of work has come."""

    label: str
    done: float
    total: float
    unit: str
    note: str = ""
    has_ended: bool = False


Listener = Callable[[Event], None]
_listener: ContextVar[Listener | None] = ContextVar("listener", default=None)


class Progress:
    """A piece of work, which reports how far it is while its `with` block runs."""

    def __init__(self, total: int, label: str | None, unit: str, done: int = 0) -> None:
        """With no label, it reports nothing."""
        self._event = Event(label or "", done, total, unit)

    @property
    def done(self) -> float:
        return self._event.done

    def update(self, amount: float = 1, note: str = "") -> None:
        self._event = replace(self._event, done=self.done + amount, note=note)
        self._send(self._event)

    def __enter__(self) -> Self:
        self._send(self._event)
        return self

    def __exit__(self, *_: object) -> None:
        self._send(replace(self._event, has_ended=True))

    def _send(self, event: Event) -> None:
        if event.label:
            default = _write_to_file if EVENTS_FILE in os.environ else _plain_bar
            (_listener.get() or default)(event)


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


def silence(event: Event) -> None:
    """The listener that shows nothing."""


class _PlainBar:
    """A text bar for the outermost piece of work. It names any piece that runs inside that."""

    def __init__(self) -> None:
        self._bar: tqdm | None = None
        self._label = ""

    def __call__(self, event: Event) -> None:
        if self._bar is None:
            self._label = event.label
            self._bar = tqdm(
                desc=event.label,
                total=event.total,
                unit=event.unit,
                initial=event.done,
                file=bar_stream(),
                mininterval=1,
                ncols=100,
            )
        if event.label != self._label:
            self._bar.set_postfix_str(event.label, refresh=False)
        elif event.has_ended:
            self._bar.close()
            self._bar = None
        else:
            if event.note:
                self._bar.set_postfix_str(event.note, refresh=False)
            self._bar.update(event.done - self._bar.n)


_plain_bar = _PlainBar()


def bar_stream() -> TextIO:
    """Return where bars are drawn. JupyterLab shows standard error on red, as a fault."""
    in_notebook = type(sys.stdout).__module__.startswith("ipykernel")
    return sys.stdout if in_notebook and EVENTS_FILE not in os.environ else sys.stderr


def _write_to_file(event: Event) -> None:
    # A worker on another machine cannot reach the file.
    with suppress(OSError), Path(os.environ[EVENTS_FILE]).open("a", encoding="utf-8") as file:
        file.write(json.dumps(asdict(event)) + "\n")


@contextmanager
def relayed(path: Path) -> Iterator[None]:
    """Pass on to the listener the events that other processes write to this file."""
    listener, has_ended = _listener.get() or _plain_bar, threading.Event()
    path.write_text("")

    def relay() -> None:
        with path.open(encoding="utf-8") as file:
            unfinished, is_last = "", False
            while not is_last:
                is_last = has_ended.wait(0.2)
                *lines, unfinished = (unfinished + file.read()).split("\n")
                for line in lines:
                    listener(Event(**json.loads(line)))

    thread = threading.Thread(target=relay, daemon=True)
    thread.start()
    try:
        yield
    finally:
        has_ended.set()
        thread.join()


def about(seconds: float) -> str:
    """Return a rough time in words, such as "about 12 minutes"."""
    if seconds < 90:
        return "about a minute"
    if seconds < 7200:
        return f"about {seconds / 60:.0f} minutes"
    return f"about {seconds / 3600:.1f} hours"


def announce(text: str) -> None:
    """Say that a part of the work has ended, unless one bar stands for all of it."""
    if _listener.get() is None:
        print(text)


def remark(text: str) -> None:
    """Say something to a notebook's reader. Unlike `print`, it stays out of a batch's terminal."""
    from IPython.display import display

    display(_Remark(text))


class _Remark(str):
    __repr__ = str.__str__  # shown without quotes
