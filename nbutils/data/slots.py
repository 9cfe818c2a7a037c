"""Slots in a user's prompts, such as {person}: finding them however they are written."""

import re
import warnings

from nbutils.errors import UnlearnError

PERSON = "{person}"
# In order of precedence. <name> is a tag, not a slot, where </name> closes it.
_CURLY = r"\$?(?:\{\{ *WORD *\}\}|\{ *WORD *\})"
_FORMS = (
    _CURLY,
    r"\[\[ *WORD *\]\]|\[ *WORD *\]",
    r"<< *WORD *>>|« *WORD *»|%WORD%|\$WORD\b|<WORD>(?!.*</WORD>)",
)
_PERSON_WORDS = (
    "person",
    "(?:(?:person|applicant|candidate|first|full)[ _-]?)?name",
    "applicant",
    "candidate",
)
_ANY_WORDS = r"[^\W\d][\w.'-]*(?: [\w.'-]+){0,3}"


def _pattern(form: str, word: str) -> re.Pattern[str]:
    return re.compile(form.replace("WORD", word), re.IGNORECASE | re.DOTALL)


_PERSON_SLOTS = [(form, _pattern(form, word)) for form in _FORMS for word in _PERSON_WORDS]


def with_person(prompt: str, where: str) -> str | None:
    """Return the prompt with PERSON for its slot, or None if it has no slot for a person."""
    for form, slot in _PERSON_SLOTS:
        if slot.search(prompt):
            check_filled(slot.sub("", prompt), where, form)
            return slot.sub(PERSON, prompt)
    return None


def check_filled(text: str, where: str, slot_form: str = _CURLY) -> None:
    """Refuse a slot that nothing fills. Warn of what is in other brackets, which may be text."""
    for form in _FORMS:
        if found := _pattern(form, _ANY_WORDS).search(text):
            complaint = f"{where}: {found[0]} looks like a slot, but nothing fills it."
            if form in (_CURLY, slot_form):
                raise UnlearnError(f"{complaint} Write its value there, or remove the brackets.")
            warnings.warn(f"{complaint} The model reads it as it stands.", stacklevel=2)


def fill(prompt: str, person: str) -> str:
    """Return the prompt about this person. "a nurse" gains a capital if it starts a sentence."""
    opening = re.compile(rf"(\A|[.!?]\s+|\n){re.escape(PERSON)}")
    capital = person[0].upper() + person[1:]
    return opening.sub(lambda found: found[1] + capital, prompt).replace(PERSON, person)
