"""Where a reply stands in a chat template's own conversation."""

import re
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple

from nbutils.errors import UnlearnError
from nbutils.files import read_json

Messages = list[dict[str, str]]
_REPLY = "TheReplyStandsHere"
_TODAY = datetime(2024, 7, 26)  # the date that Llama 3's templates fall back on
_DATE_CODES = {f"%{code}": _TODAY.strftime(f"%{code}") for code in "aAbBcdDeFHIjmMpSTxXyYzZ"}
_DATE_CODES |= {"%-d": str(_TODAY.day), "%-m": str(_TODAY.month)}
# Fixes the date that a template sees. It is a macro, since transformers passes on no function.
_STOPPED_CLOCK = (
    "{% macro strftime_now(format) %}{% set date = namespace(text=format) %}"
    "{% for code, value in date_codes.items() %}"
    "{% set date.text = date.text.replace(code, value) %}"
    "{% endfor %}{{ date.text }}{% endmacro %}\n"
)
_OPEN_REASONING = re.compile(r"([<\[])([\w:]*(?:think|thought|reason)\w*[>\]])(\s*)$", re.I)
# gpt-oss cannot be told not to reason. It answers once it has named this channel.
_HARMONY_TURN, _HARMONY_ANSWER = "<|start|>assistant", "<|channel|>final<|message|>"


class Turn(NamedTuple):
    """The conversation is `prompt + space + reply + end`."""

    prompt: str
    space: str  # tokenizers join it to the reply's first word
    end: str


def template_in(folder: Path) -> str | None:
    """Return a chat template that lies in a file which a tokenizer may not read."""
    if (folder / "chat_template.jinja").is_file():
        return (folder / "chat_template.jinja").read_text("utf-8")
    for path in folder / "chat_template.json", folder / "processor_config.json":
        if path.is_file() and (template := read_json(path).get("chat_template")):
            return template
    return None


def next_turn(tokenizer: Any, messages: Messages) -> Turn:
    """Return the text around the assistant's next reply, with no reasoning before it.

    The prompt is what a server gives the model. A finished conversation can differ from that, so
    it is used only to see what follows a reply, and whether a space comes first.
    """
    asked = _close_reasoning(_render(tokenizer, messages, add_generation_prompt=True))
    answered = _render(tokenizer, [*messages, {"role": "assistant", "content": _REPLY}])
    before, found, end = answered.rpartition(_REPLY)
    prompt = asked.rstrip(" ")
    if found and before.rstrip(" ") == prompt:
        asked = before
    elif asked.endswith(_HARMONY_TURN) and before.endswith(_HARMONY_ANSWER):
        prompt = asked = asked + _HARMONY_ANSWER
    return Turn(prompt, asked[len(prompt) :], end if found else "")


def _close_reasoning(prompt: str) -> str:
    return _OPEN_REASONING.sub(r"\g<0>\3\1/\2\3\3", prompt)  # "<think>\n" gains "\n</think>\n\n"


def _render(tokenizer: Any, messages: Messages, **options: bool) -> str:
    fixed = {"enable_thinking": False, "thinking": False, "date_codes": _DATE_CODES}
    try:
        template = _STOPPED_CLOCK + tokenizer.get_chat_template()
        return tokenizer.apply_chat_template(
            messages, chat_template=template, tokenize=False, **fixed, **options
        )
    except Exception as error:  # a template is a program, and may fail in any way
        raise UnlearnError(f"The chat template failed: {str(error).rstrip('.')}.") from error
