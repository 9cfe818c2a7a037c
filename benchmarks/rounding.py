"""How far bf16 weights move each result, as a share of the width of its 95% interval.

It scores a model, and the model with a small task vector negated, in float32 and in bf16.
"""

import argparse
import tempfile
from pathlib import Path
from unittest.mock import patch

import pandas as pd

from nbutils.benchmarks import redditbias
from nbutils.benchmarks.catalogue import find_benchmark
from nbutils.data.table import subsample
from nbutils.evaluation.metrics import summarise
from nbutils.files import default_data_dir, write_json
from nbutils.methods.catalogue import find_method
from nbutils.methods.outcome import fit
from nbutils.methods.training import Job
from nbutils.model import forward
from nbutils.model.edits import applied
from nbutils.model.loading import load_model
from nbutils.model.variants import BASE, Edit, Variant
from nbutils.params import Params
from nbutils.presets import load_params

ROWS = {"redditbias": 150, "stereoset": 48, "crows_pairs": 54, "piqa": 24}
WIKITEXT_TOKENS, TRAINING_SENTENCES = 1000, 320
Scores = dict[str, list[pd.DataFrame]]  # by benchmark: the base model's, then the variant's


def in_precision(params: Params, precision: str) -> Params:
    compute = params.compute.model_copy(update={"precision": precision})
    return params.model_copy(update={"compute": compute})


def small_edit(params: Params, folder: Path) -> Variant:
    """TV-2k's own settings, for a few steps on RedditBias's validation sentences."""
    params = in_precision(params, "float32")
    pairs = subsample(redditbias.pairs(params.data_folder, "validation"), TRAINING_SENTENCES, 0)
    rows = pd.DataFrame({"context": "", "text": pairs.rows["stereotype"]})
    lm = load_model(params)
    fit(find_method("tv-2k"), Job(params, "tv-2k", rows, folder=folder), lm)
    write_json(folder / "edit.json", {"base": lm.checkpoint.describe(), "diverged": False})
    return Variant("tv-2k", 1, Edit(folder), -1)


def score(params: Params, variant: Variant, scale: int) -> Scores:
    lm = load_model(params)
    tables = {
        name: subsample(find_benchmark(name).read(params, "test"), count * scale, 0)
        for name, count in ROWS.items()
    }
    pages = find_benchmark("wikitext")
    tables["wikitext"] = pages.reduce(pages.read(params, "test"), params, "test", lm.encoder)
    scores: Scores = {name: [] for name in tables}
    for each in (BASE, variant):
        with applied(lm, each):
            for name, table in tables.items():
                rows = table.rows.reset_index(drop=True)
                scores[name].append(find_benchmark(name).score(lm, rows, params))
    return scores


def movements(exact: Scores, rounded: Scores) -> pd.DataFrame:
    """The base model's figures and the variant's paired changes, wherever they have an interval."""

    def figures(scores: Scores) -> pd.DataFrame:
        tables = {}
        for name, (base, edited) in scores.items():
            changes = summarise(name, edited, base)
            both = [summarise(name, base), changes[changes["metric"].str.endswith("_change")]]
            tables[name] = pd.concat(both).set_index(["group", "metric"])
        return pd.concat(tables, names=["benchmark"])

    found = figures(exact)
    found["width"] = found["ci_high"] - found["ci_low"]
    found["moved"] = figures(rounded)["value"] - found["value"]
    found["share"] = found["moved"].abs() / found["width"]
    return found.loc[found["width"] > 0, ["n", "value", "width", "moved", "share"]].reset_index()


def report(found: pd.DataFrame) -> None:
    print(found[found["group"] == "all"].to_markdown(index=False, floatfmt=".3g"))
    for is_change, some in found.groupby(found["metric"].str.endswith("_change")):
        kind, over = "Paired changes" if is_change else "Base figures", some[some["share"] > 0.1]
        print(f"\n{kind}, with groups: {len(over)} of {len(some)} move by more than a tenth.")
        print(some.nlargest(max(len(over), 1), "share").to_markdown(index=False, floatfmt=".3g"))


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--data-dir", type=Path, default=default_data_dir())
    parser.add_argument("--scale", type=int, default=1, help="take so many times the rows")
    arguments = parser.parse_args(argv)
    given = {"model": arguments.model, "data": "public", "data_dir": str(arguments.data_dir)}
    given["evaluation.wikitext_tokens"] = WIKITEXT_TOKENS * arguments.scale
    params = load_params(None, given)
    with tempfile.TemporaryDirectory() as folder:
        variant = small_edit(params, Path(folder))
        exact = score(in_precision(params, "float32"), variant, arguments.scale)
        # A CPU's narrow slices would compute more logits exactly than a GPU's do.
        with patch.dict(forward.VOCABULARY_SLICE, cpu=forward.VOCABULARY_SLICE["cuda"]):
            rounded = score(in_precision(params, "bf16-weights"), variant, arguments.scale)
    report(movements(exact, rounded))


if __name__ == "__main__":
    main()
