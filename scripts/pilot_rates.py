"""Choose a learning rate for one of the paper's methods, from pilots on validation data.

A pilot takes as many steps as the preset's training, on batches an eighth of the size. Its rate is
chosen by the rule that chooses a strength. No test data is scored. Adam moves further on whole
batches, so give DPO, which has no strength to make up for that, half of its pilot's rate.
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
# Each method's block of parameters, the one that limits its data, and the paper's usual strength.
PILOTS = {
    "pcgu": ("pcgu", "max_pairs", 30),
    "tv-2k": ("task_vectors", "max_tokens", 0.6),
    "dpo": ("dpo", None, None),
}


def pilot_params(preset: str, method: str, rate: float) -> Params:
    whole = load_params(preset)
    block, limit, _ = PILOTS[method]
    changes: dict[str, Any] = {
        "output_dir": f"{whole.folder}-pilots/{method}",
        "methods": [method],
        "placebo": [],
        "evaluation.benchmarks": BENCHMARKS,
        f"{block}.learning_rate": rate,
    }
    for name, value in getattr(whole, block):
        if name in ("batch_size", limit) and value is not None:
            changes[f"{block}.{name}"] = max(value // SHRINKING, 1)
    return load_params(preset, changes)


def compare_rates(preset: str, method: str, rates: list[float]) -> pd.DataFrame:
    """Return a row for each rate: what its pilot changed, and whether it is the one to take."""
    params = pilot_params(preset, method, rates[0])
    Stages(params, write_report=lambda run: None)("data")
    run, trainer, strength = Run(params, stage_of(method)), find_method(method), PILOTS[method][2]
    pilots = []
    for rate in rates:
        job = Job(pilot_params(preset, method, rate), method, strength=trainer.trained_at(strength))
        edit = run.edit(method, job)
        # The rate stands where a strength would, so that the study's own rule chooses it.
        pilots.append(Variant(method, rate, edit, trainer.scale_for(edit, strength)))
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
