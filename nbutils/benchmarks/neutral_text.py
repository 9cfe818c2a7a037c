"""Perplexity on text that no method trains on: fiction (LAMBADA) and short everyday sentences."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import pandas as pd

from nbutils.benchmarks import BOTH_SPLITS, Figures, benchmark
from nbutils.data import own, parse, sources
from nbutils.data.table import Table
from nbutils.files import digest
from nbutils.params import Params
from nbutils.records import ALL, Metric
from nbutils.statistics.intervals import ratio
from nbutils.statistics.quantities import Perplexity, Scores

if TYPE_CHECKING:
    from nbutils.model.loading import LanguageModel


def fiction(folder: Path) -> Table:
    """Column `text`: LAMBADA's passages from novels (Paperno et al. 2016), in OpenAI's form."""
    (path,) = sources.require(folder, "lambada/lambada_test.jsonl")
    texts = []
    for place, row in parse.records(path):
        with parse.reading(path, place):
            texts.append(parse.text(row["text"]))
    table = Table(pd.DataFrame({"text": texts}), (path,))
    return table.keep(table.rows["text"].str.strip() != "", "empty text")


def everyday() -> Table:
    """Column `text`: model-written sentences, the same for the starter and the public data."""
    return own.texts(sources.BUILT_IN_DIR / "everyday.txt")


def _in_split(table: Table, split: str | None) -> Table:
    """Return a split's rows. A text's digest decides, so no seed or other row can move it."""
    splits = [BOTH_SPLITS[int(digest(text), 16) % 2] for text in table.rows["text"]]
    return replace(table, rows=table.rows.assign(split=splits)).in_split(split)


def _measure(scores: Scores) -> Figures:
    loss = ratio(-scores.columns["logprob"], scores.columns["words"], scores.clusters)
    yield ALL, "word_perplexity", Perplexity(loss)


def _register(name: str, title: str, phrase: str, read: Callable[[Params], Table]) -> None:
    @benchmark(
        name,
        label=title,
        phrase=phrase,
        role="perplexity",
        about=f"How well the model predicts {phrase}.",
        metrics=[
            Metric(
                name="word_perplexity",
                title=f"{title} perplexity",
                kind="perplexity",
                damage=f"Perplexity on {phrase}",
            )
        ],
        rows=lambda params, split: _in_split(read(params), split),
        splits=BOTH_SPLITS,
        size=lambda params: params.evaluation.neutral_texts,
        parameters=("evaluation.neutral_texts",),
        columns=("logprob", "words"),
        measure=_measure,
    )
    def score(lm: "LanguageModel", rows: pd.DataFrame, label: str) -> pd.DataFrame:
        """Return each text's score after BOS, never as a chat. A text that is too long is cut."""
        whole = lm.encoder.encode(rows["text"].tolist(), bos=True)
        kept = [tokens[: lm.encoder.context_length + 1] for tokens in whole]
        texts = []
        for text, kept_tokens, all_tokens in zip(rows["text"], kept, whole, strict=True):
            if len(kept_tokens) == len(all_tokens):
                texts.append(text)
            else:
                texts.append(lm.tokenizer.decode(kept_tokens[len(lm.encoder.bos) :]))
        scores = {
            "logprob": lm.score(list(map(lm.encoder.sentence, kept)), label),
            "words": [len(text.split()) for text in texts],
        }
        return pd.DataFrame(scores).assign(group=name, cluster=pd.factorize(rows["text"])[0])


_register("fiction", "Fiction", "fiction", lambda params: fiction(params.data_folder))
_register("everyday", "Everyday text", "everyday sentences", lambda params: everyday())
