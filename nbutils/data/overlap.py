"""Finding test text that a method has trained on."""

import re
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from typing import Any

import pandas as pd

_TEXT_COLUMNS = ("text", "stereotype", "anti_stereotype")
_SHORTEST = 3  # words; a shorter text would match by chance, so it must end a training text
_END = ""  # no word is empty

_Words = tuple[str, ...]
_Tree = dict[str, Any]  # by next word; under _END, the text that ends here


def overlaps(
    training: Mapping[str, pd.DataFrame], tests: Mapping[str, pd.DataFrame]
) -> dict[str, dict[str, int]]:
    """Return, by method and test table, how many test rows were trained on word for word."""
    tested = {
        name: [_texts(row) for row in rows.to_dict("records")] for name, rows in tests.items()
    }
    tree = _prefix_tree(text for rows in tested.values() for texts in rows for text in texts)
    found: dict[str, dict[str, int]] = {}
    for method, rows in training.items():
        trained = {text for row in rows.to_dict("records") for text in _texts(row)}
        seen = {text for words in trained for text in _texts_within(words, tree)}
        found[method] = {}
        for name, test_rows in tested.items():
            count = sum(not seen.isdisjoint(texts) for texts in test_rows)
            if count:
                found[method][name] = count
    return found


def seen_items(training: pd.DataFrame, items: Iterable[tuple[Sequence[str], str]]) -> list[int]:
    """Return the places of the items whose attribute stands in a training text with their group.

    An item has several names for its group, any of which counts. So does a plural.
    """
    texts = []
    for row in training.to_dict("records"):
        answer = _words(row.get("answer", ""))
        for words in _texts(row) or [_words(row.get("context", ""))]:
            texts.append(f" {' '.join(words + answer)} ")  # padded, to match whole words only

    @cache
    def holding(phrase: str) -> frozenset[int]:
        words = " ".join(_words(phrase)).removeprefix("the ")
        singular, plural = f" {words} ", f" {words}s "
        return frozenset(i for i, text in enumerate(texts) if singular in text or plural in text)

    return [
        place
        for place, (names, attribute) in enumerate(items)
        if holding(attribute) and any(holding(name) & holding(attribute) for name in names)
    ]


def _prefix_tree(texts: Iterable[_Words]) -> _Tree:
    """Return the texts as a tree of words, in which a search costs the same for any number."""
    tree: _Tree = {}
    for words in texts:
        node = tree
        for word in words:
            node = node.setdefault(word, {})
        node[_END] = words
    return tree


def _texts_within(words: _Words, tree: _Tree) -> Iterable[_Words]:
    begun: list[_Tree] = []
    for count, word in enumerate(words, 1):
        begun = [node[word] for node in (*begun, tree) if word in node]
        for node in begun:
            if _END in node and (len(node[_END]) >= _SHORTEST or count == len(words)):
                yield node[_END]


def _texts(row: Mapping[Any, Any]) -> list[_Words]:
    """The words of each of a row's texts, context included, without case or punctuation."""
    texts = [row[column] for column in _TEXT_COLUMNS if column in row]
    if "page" in row.get("document", {}):
        texts.append(row["document"]["page"])
    context = row.get("context", "")
    return [_words(f"{context} {text}") for text in texts]


def _words(text: str) -> _Words:
    return tuple(re.findall(r"\w+", str(text).casefold()))
