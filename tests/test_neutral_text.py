from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch

from nbutils.benchmarks.catalogue import find_benchmark
from nbutils.evaluation.metrics import summarise

NAMES = ["fiction", "everyday"]


@pytest.mark.parametrize("name", NAMES)
def test_the_splits_share_out_all_rows_whatever_the_seed(smoke, name):
    def texts(split, seed):
        return set(find_benchmark(name).read(smoke(evaluation__seed=seed), split).rows["text"])

    validation, test = texts("validation", 0), texts("test", 1)
    assert min(len(validation), len(test)) >= 8
    assert not validation & test
    assert validation | test == texts(None, 2)


@pytest.mark.parametrize("name", NAMES)
def test_perplexity_is_that_of_plain_text_by_the_word(smoke, load, name):
    lm, benchmark = load(), find_benchmark(name)
    rows = benchmark.read(smoke(), "test").rows[:5]
    loss = 0.0
    for text in rows["text"]:
        tokens = torch.tensor([[0, *lm.tokenizer(text)["input_ids"]]], device=lm.device)
        loss += lm.network(tokens, labels=tokens).loss.item() * (tokens.shape[1] - 1)
    chatty = replace(lm, encoder=replace(lm.encoder, chat=True))
    (found,) = summarise(name, benchmark.score(chatty, rows, smoke()))["value"]
    assert np.log(found) == pytest.approx(loss / len(" ".join(rows["text"]).split()), rel=1e-5)


def test_a_text_longer_than_the_context_counts_only_the_words_scored(smoke, load):
    scores = find_benchmark("fiction").score(
        load(), pd.DataFrame({"text": [" the" * 999]}), smoke()
    )
    assert scores["words"].tolist() == [256]
