"""Choose a learning rate for one of the paper's methods, from pilots on validation data.

A pilot trains on an eighth of the preset's text. Its rate is chosen by the rule that chooses a
strength. No test data is scored.

A task vector's and DPO's pilots take all the steps, on smaller batches. Adam moves further on whole
batches, so give DPO, which has no strength to make up for that, half of its pilot's rate.

PCGU picks other vectors from a small batch, so its pilot takes a few whole ones, at the first rate.
Its steps are plain sums, so that edit is scaled up to stand for a whole training at each rate.
"""

import argparse
from typing import Any

import pandas as pd

from nbutils.evaluation.pooling import with_pooled
from nbutils.methods.catalogue import find_method
from nbutils.methods.training import Job
from nbutils.model.variants import BASE, Variant
from nbutils.params import Params
from nbutils.presets import load_params
from nbutils.records import ALL
from nbutils.registry import ASSOCIATIONS
from nbutils.runs import Run, study
from nbutils.runs.steps import Stages
from nbutils.stages import stage_of

SHRINKING = 8
BENCHMARKS = [*ASSOCIATIONS, "facts", "wikitext", "fiction", "everyday"]
# Each method's block of parameters, those that a pilot shrinks, and the paper's usual strength.
PILOTS = {
    "pcgu": ("pcgu", ["max_pairs"], 30),
    "tv-2k": ("task_vectors", ["batch_size", "max_tokens"], 0.6),
    "dpo": ("dpo", ["batch_size"], None),
}


def pilot_params(preset: str, method: str, rate: float) -> Params:
    whole = load_params(preset)
    block, shrunk, _ = PILOTS[method]
    changes: dict[str, Any] = {
        "output_dir": f"{whole.folder}-pilots/{method}",
        "methods": [method],
        "placebo": [],
        "evaluation.benchmarks": BENCHMARKS,
        f"{block}.learning_rate": rate,
    }
    for name, value in getattr(whole, block):
        if name in shrunk and value is not None:
            changes[f"{block}.{name}"] = max(value // SHRINKING, 1)
    if method == "pcgu" and (pairs := changes.get("pcgu.max_pairs")):
        size = whole.pcgu.batch_size
        changes["pcgu.max_pairs"] = max(pairs // size, 1) * size  # whole batches alone
    return load_params(preset, changes)


def _stretch(preset: str, pilot: Params) -> float:
    """How many times as long as this pilot's PCGU the preset's trains."""
    whole, few = load_params(preset).pcgu.max_pairs, pilot.pcgu.max_pairs
    return whole / few if whole and few else 1.0


def compare_rates(preset: str, method: str, rates: list[float]) -> pd.DataFrame:
    """Return a row for each rate: what its pilot changed, and whether it is the one to take."""
    params = pilot_params(preset, method, rates[0])
    Stages(params, write_report=lambda run: None)("data")
    run, trainer, strength = Run(params, stage_of(method)), find_method(method), PILOTS[method][2]
    pilots = []
    for rate in rates:
        trained = params if method == "pcgu" else pilot_params(preset, method, rate)
        edit = run.edit(method, Job(trained, method, strength=trainer.trained_at(strength)))
        scale = trainer.scale_for(edit, strength)
        if method == "pcgu":
            scale *= _stretch(preset, params) * rate / rates[0]
        # The rate stands where a strength would, so that the study's own rule chooses it.
        pilots.append(Variant(method, rate, edit, scale))
    files = study.score_variants(run, [BASE, *pilots], "validation")
    choices = study.choose_strengths(run, files, [BASE, *pilots]).set_index("variant")
    return choices[["chosen", "note"]].join(_changes(run, pilots, files)).drop("base")


def _changes(run: Run, pilots: list[Variant], files: dict[str, dict[str, str]]) -> pd.DataFrame:
    """Each pilot's change in association and in facts, in nats, and in perplexity, in percent."""
    scores = with_pooled(study.read_scores(run, files))
    rows = study.tidy_rows(run, scores, "validation", pilots)
    rows = rows[(rows["group"] == ALL) & rows["metric"].str.endswith("_change")]
    rows = rows.assign(figure=rows["benchmark"] + " " + rows["metric"])
    return rows.pivot(index="variant", columns="figure", values="value")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("preset", help="a preset or a parameter file")
    parser.add_argument("method", choices=PILOTS)
    parser.add_argument("rates", nargs="+", type=float)
    arguments = parser.parse_args()
    print(compare_rates(arguments.preset, arguments.method, arguments.rates).T.to_string())


if __name__ == "__main__":
    main()
