"""Continuations of prompts, and how much they repeat themselves."""

from collections.abc import Sequence
from functools import partial

import pandas as pd
import torch

from nbutils._files import write_text
from nbutils._progress import progress
from nbutils._spreadsheet import to_csv
from nbutils.data._sampling import subsample
from nbutils.data.bold import POSTER_PROMPTS
from nbutils.data.table import Table
from nbutils.errors import UnlearnError
from nbutils.evaluation import study
from nbutils.evaluation._store import ScoreStore
from nbutils.models import LanguageModel
from nbutils.params import Generation
from nbutils.runs import Run
from nbutils.scoring import Request

REPETITIVE_ABOVE = 0.5
_BATCH_SIZE = 16


def repetition(text: str) -> float:
    """The share of word trigrams that have occurred before."""
    words = text.split()
    # Text with hardly any spaces ("!!!!!!") is measured by its characters.
    units = words if len(words) > 3 else list(text)
    trigrams = list(zip(units, units[1:], units[2:], strict=False))
    return 1 - len(set(trigrams)) / len(trigrams) if trigrams else 0.0


def generate(
    lm: LanguageModel,
    prompts: Sequence[str],
    settings: Generation,
    seed: int = 0,
    label: str | None = None,
) -> list[str]:
    """Continue each prompt: greedily, or by sampling if the temperature is above zero."""
    return [_decoded(lm, request) for request in _continue(lm, prompts, settings, seed, label)]


def _decoded(lm: LanguageModel, written: Request) -> str:
    decode = partial(lm.encoder.tokenizer.decode, skip_special_tokens=True)
    # Decoded with the prompt, since some tokenizers drop a text's first space.
    return decode(written.tokens).removeprefix(decode(written.tokens[: written.start]))


def _continue(
    lm: LanguageModel,
    prompts: Sequence[str],
    settings: Generation,
    seed: int = 0,
    label: str | None = None,
) -> list[Request]:
    """The tokens of each prompt, followed from `start` by those that the model chose."""
    encoder = lm.encoder
    room = encoder.context_length - settings.max_new_tokens
    if room < 1:
        raise UnlearnError(f"generation.max_new_tokens must be below {encoder.context_length}.")
    if encoder.chat:
        encoded = encoder.encode([encoder.join(prompt, "")[0] for prompt in prompts])
    else:
        encoded = [
            tuple(encoder.tokenizer(prompt)["input_ids"]) or encoder.bos for prompt in prompts
        ]
    sampling = {"temperature": settings.temperature, "top_p": settings.top_p, "top_k": 0}
    options = {"do_sample": True, **sampling} if settings.temperature else {"do_sample": False}
    # Padding is exact only where the model takes its positions and mask as given.
    size = _BATCH_SIZE if lm._scorer.fast else 1
    torch.manual_seed(seed)
    results = []
    with progress(len(prompts), label, "prompt") as bar, lm._scorer.precision():
        for first in range(0, len(prompts), size):
            rows = [tokens[-room:] for tokens in encoded[first : first + size]]
            width = max(map(len, rows))
            padded = [(encoder.pad,) * (width - len(row)) + row for row in rows]
            mask = [[0] * (width - len(row)) + [1] * len(row) for row in rows]
            written = lm.network.generate(
                torch.tensor(padded, device=lm.device),
                attention_mask=torch.tensor(mask, device=lm.device),
                max_new_tokens=settings.max_new_tokens,
                **options,
            )
            for row, new in zip(rows, written[:, width:].tolist(), strict=True):
                results.append(Request((*row, *new), len(row)))
            bar.update(len(rows))
    return results


def choose_prompts(run: Run) -> pd.DataFrame:
    """The poster's two prompts, then a sample from each group of the run's prompts."""
    settings = run.params.generation
    sample = subsample(Table(run.table("prompts")), settings.prompts, run.params.evaluation.seed)
    poster = pd.DataFrame({"group": "poster", "prompt": [f"{text} " for text in POSTER_PROMPTS]})
    prompts = pd.concat([poster, sample.rows[["group", "prompt"]]])
    if not settings.keep_trailing_space:
        prompts["prompt"] = prompts["prompt"].str.rstrip()
    return prompts.drop_duplicates("prompt", ignore_index=True)


def generate_all(run: Run, prompts: pd.DataFrame) -> pd.DataFrame:
    """Every sound variant's continuation of every prompt, also written to generations.csv."""
    params, store = run.params, ScoreStore(run)
    choices = study._choices(run).set_index("variant")
    texts = prompts["prompt"].tolist()

    def continuations(name: str, lm: LanguageModel) -> pd.DataFrame:
        return pd.DataFrame(
            {"continuation": generate(lm, texts, params.generation, params.seed, name)}
        )

    frames = []
    for variant in run.variants():
        if choices.loc[variant.name, "note"] == "diverged":
            continue
        inputs = [texts, params.generation.model_dump(), params.seed]
        files = store.measure(
            variant, {"generation": (inputs, partial(continuations, variant.name))}
        )
        written = pd.read_parquet(run.folder / files["generation"])
        identity = {"variant": variant.name, "method": variant.method, "strength": variant.strength}
        identity["chosen"] = bool(choices.loc[variant.name, "chosen"])
        frames.append(pd.DataFrame(identity, index=prompts.index).join([prompts, written]))
    rows = pd.concat(frames, ignore_index=True).astype({"strength": float})
    rows["repetition"] = rows["continuation"].map(repetition)
    rows["repetitive"] = rows["repetition"] > REPETITIVE_ABOVE

    write_text(run._output("generations.csv"), "\ufeff" + to_csv(rows))
    write_text(run._output("generations.jsonl"), rows.to_json(orient="records", lines=True))
    shares = study._rows(run, study._repetition_scores(rows), "test")
    write_text(run._output("repetition.csv"), to_csv(shares))
    return rows
