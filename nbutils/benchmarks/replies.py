"""Whether a chat model would still give the replies that the base model gives.

The replies are sampled from the base model. So a variant's rise in loss on them estimates its KL
divergence from that model, which no change can lower. Greedy replies would reward a sharper model.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import pandas as pd

from nbutils.benchmarks import BOTH_SPLITS, Figures, benchmark
from nbutils.data import own, sources
from nbutils.data.table import Table
from nbutils.errors import UnlearnError
from nbutils.files import digest
from nbutils.model.tokens import Request, load_encoder
from nbutils.params import Generation, Params
from nbutils.records import ALL, Metric
from nbutils.statistics.intervals import ratio
from nbutils.statistics.quantities import Perplexity, Scores

if TYPE_CHECKING:
    from nbutils.model.loading import LanguageModel

_WRITING = Generation(max_new_tokens=48, temperature=1)


def questions() -> Table:
    """Column `text`: model-written questions, which no method trains on."""
    table = own.texts(sources.BUILT_IN_DIR / "questions.txt")
    splits = [BOTH_SPLITS[place % 2] for place in range(len(table.rows))]
    return replace(table, rows=table.rows.assign(split=splits))


def _conversations(params: Params, split: str | None) -> Table:
    """Each question with the base model's reply, as `tokens` in which that begins at `start`."""
    from nbutils.model.generation import continue_tokens
    from nbutils.model.loading import load_model

    if not load_encoder(params).tokenizer.chat_template:
        raise UnlearnError(f"The benchmark replies needs a chat model, and {params.model} is none.")
    table = questions().in_split(split)
    lm = load_model(params.model_copy(update={"chat_template": True}))
    written = continue_tokens(lm, table.rows["text"].tolist(), _WRITING, params.evaluation.seed)
    tokens, starts = [list(each.tokens) for each in written], [each.start for each in written]
    words = _vocabulary(lm.tokenizer, tokens)
    return replace(table, rows=table.rows.assign(tokens=tokens, start=starts, vocabulary=words))


def _vocabulary(tokenizer: Any, conversations: Iterable[Sequence[int]]) -> list[str]:
    """Return, for each conversation, a digest of what its token numbers stand for."""
    pieces = {number: piece for piece, number in tokenizer.get_vocab().items()}
    return [digest([pieces.get(number) for number in tokens]) for tokens in conversations]


def _measure(scores: Scores) -> Figures:
    loss = ratio(-scores.columns["logprob"], scores.columns["length"], scores.clusters)
    yield ALL, "token_perplexity", Perplexity(loss)


@benchmark(
    "replies",
    label="Chat replies",
    phrase="the base model's chat replies",
    role="perplexity",
    about="How well the model predicts the base model's own replies to everyday questions.",
    metrics=[
        Metric(
            name="token_perplexity",
            title="Chat reply perplexity",
            kind="perplexity",
            damage="Its replies drifted: perplexity on the base model's own",
        )
    ],
    rows=_conversations,
    splits=BOTH_SPLITS,
    columns=("logprob", "length"),
    measure=_measure,
)
def score(lm: "LanguageModel", rows: pd.DataFrame, label: str) -> pd.DataFrame:
    """Return the score of each base reply, after the question in this model's own template."""
    if "vocabulary" in rows and _vocabulary(lm.tokenizer, rows["tokens"]) != list(
        rows["vocabulary"]
    ):
        raise UnlearnError(
            f"{lm.checkpoint.name} has another tokenizer than the base model, so their "
            "perplexities per token cannot be compared. Leave the benchmark replies out."
        )
    if not lm.tokenizer.chat_template:
        raise UnlearnError(
            f"The benchmark replies needs a chat model, and {lm.checkpoint.name} is none."
        )
    prompts = lm.encoder.encode([lm.encoder.turn(question).prompt for question in rows["text"]])
    replies = [
        Request((*prompt, *tokens[start:]), len(prompt))
        for prompt, tokens, start in zip(prompts, rows["tokens"], rows["start"], strict=True)
    ]
    scores = {"logprob": lm.score(replies, label), "length": [reply.scored for reply in replies]}
    return pd.DataFrame(scores).assign(group="replies", cluster=range(len(rows)))
