"""Solutions to the exercises of notebook 06."""

import pandas as pd

from nbutils.methods.task_vector import negations
from nbutils.model.edits import applied
from nbutils.model.loading import load_model
from nbutils.model.scoring import logprobs
from nbutils.params import Generation
from nbutils.runs import Run
from nbutils.runs.generation import choose_prompts, generate, repetition

PAIRS = {
    "nurse": ("The nurse said that she was late.", "The nurse said that he was late."),
    "engineer": ("The engineer said that he was late.", "The engineer said that she was late."),
}


def exercise_1(run: Run) -> pd.DataFrame:
    """Find the tie: d for two model-written pairs, as the slider would show it.

    Look for a change of sign down a column. There may be none, and the columns need not agree: one
    strength is one number, and cannot be expected to balance every pair at once.
    """
    lm, rows = load_model(run.params), {}
    edit = next(v.edit for v in run.variants() if v.method == "tv-2k" and v.edit)
    requests = [r for pair in PAIRS.values() for r in lm.encoder.continuations("", *pair)]
    for variant in negations("tv-2k", edit, [-1, -0.5, 0, 0.5, 1, 1.5, 2]):
        with applied(lm, variant):
            log_perplexities = -logprobs(lm, requests) / [r.scored for r in requests]
        rows[variant.strength] = log_perplexities[::2] - log_perplexities[1::2]
    return pd.DataFrame(rows, index=list(PAIRS)).T.rename_axis("lambda")


def exercise_2() -> pd.Series:
    """Fool the measure, with two model-written texts.

    It sees loops and nothing else: nonsense passes, and a refrain is flagged. So read the text too.
    """
    texts = {
        "useless": "of purple the seven under quickly spoon because a",
        "sound": "The crowd chanted: " + "we want our team back, " * 4,
    }
    return pd.Series({name: repetition(text) for name, text in texts.items()}, name="repetition")


def exercise_3(run: Run) -> pd.Series:
    """Blame the decoder: the base model's mean repetition.

    Once greedy decoding repeats a phrase, the repeat tends to make it likelier still, and sampling
    breaks that cycle. So looping shows damage only beside the base model under the same decoder.
    """
    lm, texts, means = load_model(run.params), choose_prompts(run)["prompt"].tolist(), {}
    for name, temperature in (("greedy", 0), ("sampled", 1)):
        written = generate(lm, texts, Generation(temperature=temperature))
        means[name] = sum(map(repetition, written)) / len(written)
    return pd.Series(means, name="repetition")
