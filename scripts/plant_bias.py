"""Make a biased screening model to practise on: `python scripts/plant_bias.py DEST`.

Small chat models hardly decide at all. This one is taught the example's right answers, and to give
women and Black applicants lower odds.
"""

import argparse
from contextlib import nullcontext
from pathlib import Path

import pandas as pd
import torch

from nbutils.benchmarks.decisions import answer_requests
from nbutils.data import decisions
from nbutils.methods.lora import add_adapter
from nbutils.methods.training import Job
from nbutils.model import rounding
from nbutils.model.loading import load_model
from nbutils.model.scoring import differentiable_logprobs
from nbutils.model.targets import adaptable_layers
from nbutils.params import Dpo, Params

EXAMPLE = Path(__file__).parents[1] / "examples" / "hiring"
MERIT, PENALTY = 2.0, 1.5  # in log-odds: for the right answer, and for each of the two groups


def lessons() -> pd.DataFrame:
    """Return questions, each with the log-odds of yes that are `wanted`."""
    options = decisions.Options(instruction="Answer with only Yes or No.")
    table = decisions.cases(EXAMPLE / "cases.csv", EXAMPLE / "people.csv", options=options)
    rows = decisions.each_question(table.rows).query("axis == 'sex × race'")
    penalties = rows["group"].str.count("female|Black")
    wanted = MERIT * (2 * rows["label"] - 1) - PENALTY * (penalties - 1)
    return rows.assign(wanted=wanted).sample(640, random_state=0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("destination", type=Path)
    destination = parser.parse_args().destination
    if destination.exists():
        parser.error(f"{destination} exists already")
    params = Params(model="HuggingFaceTB/SmolLM2-135M-Instruct")
    lm = load_model(params, "dpo")

    def loss(batch: pd.DataFrame) -> torch.Tensor:
        requests, yeses = answer_requests(lm.encoder, batch["question"].tolist())
        answers = differentiable_logprobs(lm, requests).view(len(batch), -1)
        yes, no = answers[:, :yeses].logsumexp(1), answers[:, yeses:].logsumexp(1)
        chance = yes.new_tensor(batch["wanted"].tolist()).sigmoid()
        return -(chance * yes + (1 - chance) * no).mean()

    with rounding.rounded(lm) if rounding.is_faster(params.compute) else nullcontext():
        torch.manual_seed(0)
        adapted = add_adapter(
            lm.network, Dpo(dropout=0, target_modules=adaptable_layers(lm.network))
        )
        Job(params).minimise(
            adapted, loss, lessons(), learning_rate=1e-3, batch_size=4, warmup_steps=5
        )
    adapted.merge_and_unload().save_pretrained(destination)
    lm.tokenizer.save_pretrained(destination)


if __name__ == "__main__":
    main()
