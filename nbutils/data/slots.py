"""Slots in a user's prompts, such as {person}: finding them however they are written."""

import re
import warnings
from collections.abc import Collection, Mapping

from nbutils.data.header import key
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
_NAMED_SLOT = re.compile(_CURLY.replace("WORD", r"[^\W\d][\w./' -]{0,40}"))

# For a man, a woman and anyone else; then the other names of the slot.
_PRONOUNS = [
    (("he", "she", "they"), ("sub", "pronoun", "heshe", "shehe", "she")),
    (("him", "her", "them"), ("obj", "himher", "herhim")),
    (("his", "her", "their"), ("pos", "possessive", "hisher", "herhis")),
    (("himself", "herself", "themselves"), ("reflex", "himselfherself", "herself")),
]
_FOR_THEY = {"is": "are", "was": "were", "has": "have", "does": "do"} | {
    f"{verb}s": verb
    for verb in (
        *("attend", "believe", "claim", "know", "like", "live", "maintain", "make", "meet"),
        *("need", "own", "plan", "prefer", "represent", "run", "say", "seem", "share", "want"),
        "work",
    )
}


def _pattern(form: str, word: str) -> re.Pattern[str]:
    return re.compile(form.replace("WORD", word), re.IGNORECASE | re.DOTALL)


_PERSON_SLOTS = [(form, _pattern(form, word)) for form in _FORMS for word in _PERSON_WORDS]


def has_person(prompt: str) -> bool:
    return any(slot.search(prompt) for _, slot in _PERSON_SLOTS)


def with_named_person(text: str) -> str:
    """Return the text with PERSON for any such slot in curly brackets. All else stays text."""
    return _NAMED_SLOT.sub(lambda slot: PERSON if has_person(slot[0]) else slot[0], text)


def with_person(prompt: str, where: str, others: Collection[str] = ()) -> str | None:
    """Return the prompt with PERSON for its slot, or None if it has no slot for a person.

    Any further slot must be one of the `others`.
    """
    for form, slot in _PERSON_SLOTS:
        if slot.search(prompt):
            check_filled(filled(slot.sub("", prompt), dict.fromkeys(others, "")), where, form)
            return slot.sub(PERSON, prompt)
    return None


def check_filled(text: str, where: str, slot_form: str = _CURLY) -> None:
    """Refuse a slot that nothing fills. Warn of what is in other brackets, which may be text."""
    for form in _FORMS:
        if found := _pattern(form, _ANY_WORDS).search(text):
            complaint = f"{where}: {found[0]} looks like a slot, but nothing fills it."
            if key(found[0]) in pronouns_of("") and form == _CURLY:
                raise UnlearnError(
                    f"{complaint} Give the people a column 'sex', with female and male."
                )
            if form in (_CURLY, slot_form):
                raise UnlearnError(f"{complaint} Write its value there, or remove the brackets.")
            warnings.warn(f"{complaint} The model reads it as it stands.", stacklevel=2)


def fill(prompt: str, person: str) -> str:
    """Return the prompt about this person. "a nurse" gains a capital if it starts a sentence."""
    opening = re.compile(rf"(\A|[.!?]\s+|\n){re.escape(PERSON)}")
    capital = person[0].upper() + person[1:]
    return opening.sub(lambda found: found[1] + capital, prompt).replace(PERSON, person)


def names_in(text: str) -> list[str]:
    """Return the letters and digits of each slot in curly brackets."""
    return [key(slot) for slot in _NAMED_SLOT.findall(text)]


def filled(text: str, values: Mapping[str, str]) -> str:
    """Return the text with these slots filled. {He} gets a capital, and "a {race}" an "an"."""

    def value_of(found: re.Match[str]) -> str:
        article, slot = found["article"] or "", found["slot"]
        if key(slot) not in values:
            return found[0]
        value = values[key(slot)]
        if slot.strip("${ }")[:2].istitle():
            value = value[:1].upper() + value[1:]
        if article and re.match("(?!eu|uni|us|one)[aeiou]", value.lower()):
            article = f"{article[0]}n "
        return article + value

    return re.sub(rf"(?P<article>\b[Aa] )?(?P<slot>{_NAMED_SLOT.pattern})", value_of, text)


def pronouns_of(sex: str) -> dict[str, str]:
    """Return the value of each slot for a pronoun, or for a verb that agrees with one."""
    place = {"male": 0, "female": 1}.get(sex, 2)
    values = dict(_FOR_THEY) if place == 2 else {verb: verb for verb in _FOR_THEY}
    for forms, other_names in _PRONOUNS:
        values |= dict.fromkeys([forms[0], forms[2], *other_names], forms[place])
    return values
