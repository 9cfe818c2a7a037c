"""Notebook 06's work: every variant's continuations of the same prompts."""

from collections.abc import Sequence
from functools import partial

import pandas as pd

from nbutils.benchmarks.repetition import REPETITIVE_ABOVE, repetition
from nbutils.data.corpora import POSTER_PROMPTS
from nbutils.data.table import Table, subsample
from nbutils.model.generation import generate
from nbutils.model.loading import LanguageModel
from nbutils.model.variants import Variant
from nbutils.progress import Progress
from nbutils.runs import Run, study
from nbutils.runs.score_store import Measurement, ScoreStore
from nbutils.text import to_csv


def choose_prompts(run: Run) -> pd.DataFrame:
    """The poster's two prompts, then a sample from each group of the run's prompts."""
    settings = run.params.generation
    sample = subsample(Table(run.table("prompts")), settings.prompts, run.params.evaluation.seed)
    poster = pd.DataFrame({"group": "poster", "prompt": [f"{text} " for text in POSTER_PROMPTS]})
    prompts = pd.concat([poster, sample.rows[["group", "prompt"]]])
    if not settings.keep_trailing_space:
        prompts["prompt"] = prompts["prompt"].str.rstrip()
    return prompts.drop_duplicates("prompt", ignore_index=True)


def generate_all(run: Run, prompts: pd.DataFrame, only: Sequence[Variant] = ()) -> pd.DataFrame:
    """Every sound variant's continuation of every prompt, also written to generations.csv."""
    params, store = run.params, ScoreStore(run)
    choices = study.stored_choices(run).set_index("variant")
    texts = prompts["prompt"].tolist()

    def continuations(name: str, lm: LanguageModel) -> pd.DataFrame:
        return pd.DataFrame(
            {"continuation": generate(lm, texts, params.generation, params.seed, name)}
        )

    def rows_of(variant: Variant) -> pd.DataFrame:
        inputs = [texts, params.generation.model_dump(), params.seed]
        wanted = {"generation": Measurement(inputs, partial(continuations, variant.name))}
        written = pd.read_parquet(run.folder / store.measure(variant, wanted)["generation"])
        identity = {"variant": variant.name, "method": variant.method, "strength": variant.strength}
        identity["chosen"] = bool(choices.loc[variant.name, "chosen"])
        return pd.DataFrame(identity, index=prompts.index).join([prompts, written])

    sound = [v for v in only or run.variants() if choices.loc[v.name, "note"] != "diverged"]
    frames = []
    with Progress(len(sound), "continuations", "variant") as bar:
        for variant in sound:
            frames.append(rows_of(variant))
            bar.update()
    rows = pd.concat(frames, ignore_index=True).astype({"strength": float})
    rows["repetition"] = rows["continuation"].map(repetition)
    rows["repetitive"] = rows["repetition"] > REPETITIVE_ABOVE

    run.write("generations.csv", "\ufeff" + to_csv(rows))
    run.write("generations.jsonl", rows.to_json(orient="records", lines=True))
    shares = study.tidy_rows(run, study.repetition_scores(rows), "test")
    run.write("repetition.csv", to_csv(shares))
    rows.attrs["methods"] = run.manifest.get("methods", {})
    return rows
