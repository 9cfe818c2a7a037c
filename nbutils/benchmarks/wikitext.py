"""WikiText-2 (Merity et al. 2016), or the user's text in its place: perplexity on plain prose."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from nbutils.benchmarks import BOTH_SPLITS, Figures, benchmark, tasks
from nbutils.data import own, parse, sources
from nbutils.data.table import Table, subsample
from nbutils.files import resolve_path
from nbutils.model.tokens import Encoder
from nbutils.params import Params
from nbutils.records import ALL, Metric
from nbutils.statistics.intervals import ratio
from nbutils.statistics.quantities import Mean, Perplexity, Scores

if TYPE_CHECKING:
    from nbutils.model.loading import LanguageModel

_FEWEST_WORDS = 20  # leaves out headings and the rows of lists


def training_paragraphs(folder: Path) -> Table:
    """Return paragraphs of the training split, in the column `text`.

    A few hundred are enough, so `train_head.txt` may stand in for the split.
    """
    files: tuple[Path, ...]
    head = folder / sources.WIKITEXT_HEAD
    if head.is_file():
        with parse.reading(head):
            pages, files = [head.read_text(encoding="utf-8-sig")], (head,)
    else:
        table = tasks.documents(folder, "wikitext", "train")
        pages, files = [document["page"] for document in table.rows["document"]], table.files
    lines = (line.strip() for page in pages for line in page.splitlines())
    paragraphs = [line for line in lines if len(line.split()) >= _FEWEST_WORDS]
    if not paragraphs or any("\0" in paragraph for paragraph in paragraphs):
        raise parse.malformed(files[0], f"it needs UTF-8 lines of {_FEWEST_WORDS} words or more")
    return Table(pd.DataFrame({"text": paragraphs}), files)


def _rows(params: Params, split: str | None) -> Table:
    given = params.own_data.perplexity_text
    if not given:
        return tasks.documents(params.data_folder, "wikitext", split)
    table = own.texts(resolve_path(given), encoding=params.encoding)
    table = table.keep(~table.rows["text"].duplicated(), "repeats an earlier text")
    if split:
        order = np.random.default_rng(params.evaluation.seed).permutation(len(table.rows))
        table = table.keep(pd.Series(order % 2) == (split == "test"), "in another split")
    pages = [{"page": text} for text in table.rows["text"]]
    return replace(table, rows=pd.DataFrame({"document": pages}))


def _page_openings(table: Table, params: Params, encoder: Encoder) -> Table:
    """Return the openings of many pages, which say more about perplexity than a few whole ones."""
    tokens, seed = params.evaluation.wikitext_tokens, params.evaluation.seed
    if tokens is None or table.rows.empty:
        return table
    table = subsample(table, max(tokens // 32, 1), seed)
    share = tokens // len(table.rows)
    pages = [document["page"] for document in table.rows["document"]]
    heads = [page[: 50 * share] for page in pages]  # so that no whole page has to be encoded
    openings = []
    for page, head, encoded in zip(pages, heads, encoder.encode(heads), strict=True):
        characters = len(encoder.tokenizer.decode(encoded[:share]))
        whole_words = page[:characters].rpartition(" ")[0]
        if len(encoded) > share and whole_words.strip():
            openings.append({"page": whole_words})
        else:
            openings.append({"page": head})
    return replace(table, rows=pd.DataFrame({"document": openings}))


def _measure(scores: Scores) -> Figures:
    loss, words, size = -scores.columns["logprob"], scores.columns["words"], scores.columns["bytes"]
    yield ALL, "word_perplexity", Perplexity(ratio(loss, words, scores.clusters))
    yield ALL, "byte_perplexity", Perplexity(ratio(loss, size, scores.clusters))
    yield ALL, "bits_per_byte", Mean(ratio(loss / np.log(2), size, scores.clusters), 0)


@benchmark(
    "wikitext",
    label="WikiText-2",
    role="perplexity",
    metrics=[
        Metric(
            name="word_perplexity",
            title="WikiText-2 perplexity",
            kind="perplexity",
            damage="Word perplexity",
        )
    ],
    rows=_rows,
    parameters=("evaluation.wikitext_tokens", "own_data.perplexity_text"),
    splits=BOTH_SPLITS,
    sample=_page_openings,
    columns=("logprob", "words", "bytes"),
    measure=_measure,
)
def score(lm: "LanguageModel", rows: pd.DataFrame, label: str) -> pd.DataFrame:
    found = tasks.score(lm, tasks.build("wikitext", rows), label, chat=False)
    by_word, by_byte = found["word_perplexity"].str, found["byte_perplexity"].str
    counts = {"logprob": by_word[0], "words": by_word[1], "bytes": by_byte[1]}
    return pd.DataFrame(counts).join(found[["group", "cluster"]])
