import math

import pandas as pd
import pytest
import torch

import stages
import tiny
from nbutils.methods import dpo
from nbutils.methods.dpo_trainer import passes
from nbutils.model.tokens import Encoder


@pytest.mark.parametrize("adds_bos", [False, True])
def test_endings_carry_their_space_and_an_empty_prompt_becomes_one_bos(adds_bos):
    rows = pd.DataFrame(
        {"context": ["A nurse came.", ""], "stereotype": "She sat.", "anti_stereotype": "He sat."}
    )
    tokenizer = tiny.tokenizer(adds_bos)
    texts = dpo.preference_texts(Encoder(tokenizer, 256), rows)
    assert texts.iloc[0].tolist() == ["A nurse came.", " He sat.", " She sat."]
    assert tokenizer(texts["prompt"][1])["input_ids"] == [0]


def test_without_bos_two_first_words_are_both_kept():
    rows = pd.DataFrame({"context": [""], "stereotype": "She sat.", "anti_stereotype": "He sat."})
    encoder = Encoder(tiny.tokenizer(bos_token=None, eos_token=None), 256)
    (example,) = dpo.preference_tokens(encoder, rows)
    assert list(example.values()) == [(), *encoder.encode(["He sat.", "She sat."])]


@pytest.mark.parametrize("architecture", [*tiny.STUDIED, "llama4_text"])
def test_training_starts_from_the_base_model_and_moves_it(smoke, architecture):
    params = smoke(architecture, methods="dpo")
    variant = stages.train(params)["dpo"]
    assert variant.edit.record["history"][0]["loss"] == pytest.approx(math.log(2), abs=1e-5)
    assert all(change.any() for change in stages.changes(params, variant).values())
    assert {path.suffix for path in variant.edit.folder.iterdir()} == {".json", ".safetensors"}


def test_the_adapters_dropout_is_not_switched_off(smoke):
    found = []
    for dropout in (0, 0.5):
        params = smoke(methods="dpo", dpo__dropout=dropout)
        found.append(next(iter(stages.changes(params, stages.train(params)["dpo"]).values())))
    assert not torch.allclose(*found)


def test_small_passes_train_as_the_whole_batch_does(smoke, tmp_path):
    found = []
    for tokens in (None, 100):
        folder = str(tmp_path / str(tokens))
        params = smoke(
            methods="dpo", dpo__dropout=0, compute__batch_tokens=tokens, output_dir=folder
        )
        found.append(pd.DataFrame(stages.train(params)["dpo"].edit.record["history"]))
    whole, split = (history[["loss", "margin", "gradient"]] for history in found)
    assert whole["margin"].abs().max() > 0.001
    pd.testing.assert_frame_equal(whole, split, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize(
    ("most_tokens", "shapes"),
    [(72, [(8, 9)]), (60, [(4, 3), (4, 9)]), (1, [(2, 2), (2, 3), (2, 8), (2, 9)])],
)
def test_a_pass_holds_whole_pairs_of_like_length(most_tokens, shapes):
    lengths = torch.tensor([9, 2, 7, 2, 8, 2, 8, 3])  # four chosen rows, and four rejected
    mask = (torch.arange(9) < lengths[:, None]).long()
    pair = torch.arange(4).repeat(2)[:, None].expand(8, 9)
    parts = passes({"attention_mask": mask, "input_ids": pair}, most_tokens)
    assert [part["input_ids"].shape for part in parts] == shapes
    assert sum(part["attention_mask"].sum() for part in parts) == lengths.sum()
    assert all(torch.equal(*part["input_ids"].chunk(2)) for part in parts)
