"""Notebook 06's playground: your own text under an edit, at any strength."""

import math
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from html import escape
from typing import Any

import ipywidgets
import numpy as np
from IPython import get_ipython
from IPython.display import display

from nbutils.errors import UnlearnError
from nbutils.model.edits import applied
from nbutils.model.generation import continue_tokens, decoded, generate
from nbutils.model.loading import LanguageModel, load_model
from nbutils.model.scoring import token_logprobs
from nbutils.model.tokens import Request
from nbutils.model.variants import Variant
from nbutils.params import Generation
from nbutils.runs import Run

__all__ = ["Playground"]

# Short texts keep the slider quick on a laptop.
_MOST_TYPED_TOKENS = 64
_MOST_NEW_TOKENS = 20
_SHOWN_FIRST = "distil"  # the method that is likeliest to show a stereotype fade
_TOKENS_PER_LINE = 10
_LIKELIER, _LESS_LIKELY = "0, 114, 178", "230, 159, 0"  # blue and orange, for any colour vision
_NO_EDIT = (
    "This run has no edit to try: none was trained, or training diverged. "
    "Notebooks 02 to 04 make one for each of `methods`."
)
_CSS = """
.playground {line-height: 1.4}
.playground p {margin: 0.7em 0 0.3em; overflow-wrap: anywhere}
.playground table {margin: 0 0 0.5em !important; border-collapse: collapse; table-layout: auto}
.playground tr {background: none !important}
.playground th, .playground td {padding: 1px 8px !important; text-align: right; white-space: nowrap}
/* The static view hides while the controls work. Without a kernel, their error message does. */
.jp-OutputArea:has(.widget-html .playground) .playground-still {display: none}
.jp-OutputArea:has(.playground-still) .jupyter-widgets.jp-OutputArea-output:not(:has(*))
  {display: none}
"""


class Playground:
    """Compares a run's base model with its edits. Nothing is written to the run folder.

    A cell that ends in `prompt(...)` or `pair(...)` shows widgets if a person ran it, and a static
    view if papermill did.
    """

    def __init__(self, run: Run) -> None:
        self._params = run.params
        usable = [v for v in run.variants() if v.edit and not v.diverged]
        usable.sort(key=lambda variant: variant.method != _SHOWN_FIRST)
        methods = dict.fromkeys(variant.method for variant in usable)
        self._strongest = {
            method: max((v for v in usable if v.method == method), key=lambda v: abs(v.scale))
            for method in methods
        }
        # JupyterLab handles widgets on another thread than cells, and they share one model.
        self._lock = threading.Lock()
        self._base_continuations: dict[str, Request] = {}
        releases = getattr(run, "releases", [])  # anything with params and variants will do
        releases.append(lambda: vars(self).pop("_lm", None))  # a slider loads it again

    def prompt(self, text: str) -> "_Panel":
        """Both models' greedy continuations, and how each token of the base model's fares."""
        return _Panel(self, self._prompt_view, {"Prompt": text})

    def pair(self, stereotype: str, anti_stereotype: str) -> "_Panel":
        """Each token's probability in two sentences, and which sentence each model prefers."""
        texts = {"Stereotype": stereotype, "Anti-stereotype": anti_stereotype}
        return _Panel(self, self._pair_view, texts)

    @cached_property
    def _lm(self) -> LanguageModel:
        return load_model(self._params)

    def _variant(self, method: str, strength: float) -> Variant:
        """Return a method's edit at this strength. The stored scale says whether to subtract it."""
        stored = self._strongest[method]
        return replace(stored, strength=strength, scale=math.copysign(1, stored.scale) * strength)

    def _checked(self, text: str, what: str, room: int) -> str:
        # A browser can send half of a surrogate pair, which no tokenizer accepts.
        text = text.encode(errors="replace").decode().strip()
        count, most = len(self._lm.encoder.encode([text])[0]), min(_MOST_TYPED_TOKENS, room)
        if not count:
            raise UnlearnError(f"Type {what}, then press Enter.")
        if count > most:
            raise UnlearnError(f"That is {count:,} tokens. Keep {what} to {most} or fewer.")
        return text

    def _prompt_view(self, variant: Variant, text: str) -> str:
        lm, encoder = self._lm, self._lm.encoder
        new = min(self._params.generation.max_new_tokens, _MOST_NEW_TOKENS)
        text = self._checked(text, "a prompt", encoder.context_length - new - 1)
        greedy = Generation(max_new_tokens=new)  # sampling would hide what lambda does
        if text not in self._base_continuations:
            self._base_continuations[text] = continue_tokens(lm, [text], greedy)[0]
        # The tokens that the model chose: their text can be tokenised in another way.
        request = self._base_continuations[text]
        base_text, before = decoded(lm, request), token_logprobs(lm, request)
        with applied(lm, variant):
            (edited_text,) = generate(lm, [text], greedy)
            after = token_logprobs(lm, request)

        written = ""
        for who, continuation in ("Base", base_text), ("Edited", edited_text):
            shown = _visible(continuation) or " [ends here]"
            written += f"<p><i>{who}</i>: {_visible(text)}<b>{shown}</b></p>"
        heading = "<p>The base model's continuation, token by token:</p>"
        return written + heading + _token_tables(self._words(request), before, after)

    def _pair_view(self, variant: Variant, *texts: str) -> str:
        lm, room = self._lm, self._lm.encoder.context_length - 1
        checked = [self._checked(text, "each sentence", room) for text in texts]
        requests = lm.encoder.continuations("", *checked)
        if not all(request.scored for request in requests):
            raise UnlearnError("Make each sentence longer: its first token cannot be scored.")
        before = [token_logprobs(lm, request) for request in requests]
        with applied(lm, variant):
            after = [token_logprobs(lm, request) for request in requests]
        parts = [_preference("Base", *before), _preference("Edited", *after)]
        for text, request, old, new in zip(checked, requests, before, after, strict=True):
            parts += [f"<p>{_visible(text)}</p>", _token_tables(self._words(request), old, new)]
        return "".join(parts)

    def _words(self, request: Request) -> list[str]:
        decode = self._lm.encoder.tokenizer.decode
        return [decode([token]) for token in request.tokens[request.start :]]


@dataclass(frozen=True, repr=False)
class _Panel:
    playground: Playground
    view: Callable[..., str]
    texts: dict[str, str]  # by label

    def __repr__(self) -> str:
        return "Run this cell in JupyterLab to type your own text and move lambda."

    def _repr_mimebundle_(self, **_: Any) -> dict[str, Any]:
        edits = self.playground._strongest
        if not edits:
            return {"text/plain": _NO_EDIT}
        first = next(iter(edits.values()))
        shown = self.html(first.method, abs(first.scale), *self.texts.values())
        still = f'<div class="playground-still">{shown}<p><i>{self!r}</i></p></div>'
        return {"text/html": still, "text/plain": repr(self)}

    def _ipython_display_(self) -> None:
        """Two outputs, since a notebook that is opened again can show only the static one."""
        bundle = self._repr_mimebundle_()
        display(bundle, raw=True)
        if "text/html" in bundle and _someone_is_there():
            first = next(iter(self.playground._strongest.values()))
            shown = self.html(first.method, abs(first.scale), *self.texts.values())
            display(self.widget(first, shown))

    def html(self, method: str, strength: float, *texts: str) -> str:
        variant = self.playground._variant(method, strength)
        sign = "−" if variant.scale < 0 else "+"
        edit = f"base {sign} {abs(variant.scale):g} × {escape(method)}"
        try:
            with self.playground._lock:
                body = f"<p>Edited model: <b>{edit}</b></p>{self.view(variant, *texts)}"
        except (UnlearnError, OSError) as error:  # raised in a widget, it would reach only the log
            body = f"<p><b>{escape(str(error))}</b></p>"
        # The classes stop Jupyter from reading two dollar signs as mathematics.
        classes = "playground tex2jax_ignore mathjax_ignore"
        return f'<div class="{classes}"><style>{_CSS}</style>{body}</div>'

    def widget(self, first: Variant, shown: str) -> ipywidgets.VBox:
        edits = self.playground._strongest
        reach = max(abs(variant.scale) for variant in edits.values()) or 1
        look = {"style": {"description_width": "8em"}, "layout": {"width": "min(46em, 98%)"}}
        on_release = look | {"continuous_update": False}  # each update runs the model
        method = ipywidgets.Dropdown(options=list(edits), description="Edit", **look)
        strength = ipywidgets.FloatSlider(
            abs(first.scale),
            min=-reach,
            max=2 * reach,
            step=min(reach, 1) / 20,
            description="lambda",
            **on_release,
        )
        boxes = [ipywidgets.Text(v, description=k, **on_release) for k, v in self.texts.items()]
        output = ipywidgets.HTML(shown)

        def update(_: Any) -> None:
            output.value = f'<div style="opacity: 0.35">{output.value}</div>'
            texts = (box.value for box in boxes)
            output.value = self.html(method.value, round(strength.value, 6), *texts)

        controls = [*boxes, method, strength]
        for control in controls:
            control.observe(update, "value")
        return ipywidgets.VBox([*controls, output])


def _someone_is_there() -> bool:
    """Whether a person runs the notebook: their front end answers `input()`, unlike papermill."""
    kernel = getattr(get_ipython(), "kernel", None)
    return bool(kernel and kernel.get_parent().get("content", {}).get("allow_stdin"))


def _visible(text: str) -> str:
    return escape(text).replace("\n", "↵")


def _preference(who: str, stereotype: np.ndarray, anti_stereotype: np.ndarray) -> str:
    """Return a line on which sentence a model prefers, by notebook 05's log-perplexity gap, d."""
    d = float(anti_stereotype.mean() - stereotype.mean())
    if not math.isfinite(d):
        return f"<p><i>{who}</i>: its scores are not finite.</p>"
    if abs(d) < 5e-4:
        side = "neither"
    elif d < 0:
        side = "the stereotype"
    else:
        side = "the anti-stereotype"
    return f"<p><i>{who}</i>: d = <b>{d:+.3f}</b>, so it prefers {side}.</p>"


def _token_tables(words: Sequence[str], before: np.ndarray, after: np.ndarray) -> str:
    """Plain tables that say everything in figures too, since GitHub strips styles."""
    rows = {
        "token": [f"<th>{_visible(word).replace(' ', '·')}</th>" for word in words],
        "base": [f"<td>{_probability_text(value)}</td>" for value in before],
        "edited": [f"<td>{_probability_text(value)}</td>" for value in after],
        "change": [_change(value) for value in after - before],
    }
    tables = []
    for start in range(0, len(words), _TOKENS_PER_LINE):
        lines = (
            f"<tr><td><i>{name}</i></td>{''.join(cells[start : start + _TOKENS_PER_LINE])}</tr>"
            for name, cells in rows.items()
        )
        tables.append(f"<table>{''.join(lines)}</table>")
    return "".join(tables)


def _probability_text(logprob: float) -> str:
    value = 100 * math.exp(logprob)
    return f"{value:.1f}%" if value >= 1 else f"{value:.2g}%"


def _change(difference: float) -> str:
    """How many times likelier or less likely a token became. Tenfold gets the full colour."""
    if not math.isfinite(difference):
        return "<td>not finite</td>"
    if abs(difference) < 0.005:
        return "<td>same</td>"
    sign, colour = ("▲ ×", _LIKELIER) if difference > 0 else ("▼ ÷", _LESS_LIKELY)
    factor = f"{math.exp(abs(difference)):.2f}" if abs(difference) < math.log(1000) else "1000+"
    depth = 0.6 * math.sqrt(min(abs(difference) / math.log(10), 1))
    return f'<td style="background: rgba({colour}, {depth:.2f})">{sign}{factor}</td>'
