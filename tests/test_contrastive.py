import peft
import pytest
import torch

import stages
from nbutils.methods import task_vector
from nbutils.methods.training import Job
from nbutils.model.edits import applied
from nbutils.model.loading import load_model
from nbutils.runs import Run
from nbutils.runs.edit_store import stored_edit


def settings(tuning, *methods):
    vectors = {"tuning": tuning, "learning_rate": 0.01, "contrastive_lambdas": [2], "lambdas": [1]}
    return {"methods": methods, "placebo": [], "task_vectors": vectors}


@pytest.mark.parametrize(("architecture", "tuning"), [("gpt2", "lora"), ("llama", "full")])
def test_the_edit_is_lambda_times_the_difference_of_two_fine_tunings(smoke, architecture, tuning):
    params = smoke(architecture, **settings(tuning, "tv-2k", "tv-contrastive"))
    variants, run = stages.train(params), Run(params, "task_vectors")
    assert len(list(run.folder.glob("edits/*"))) == 3  # TV-2k's vector serves as one half
    rows = run.table("tv-contrastive").rename(columns={"anti_stereotype": "text"})
    edit = stored_edit(run, "tv-2k", Job(params, "anti", rows), "tv-contrastive")
    (anti,) = task_vector.negations("anti", edit, [1])
    towards, away = (stages.changes(params, v) for v in (anti, variants["tv-2k-1"]))
    lm = load_model(params)
    base = {name: lm.network.get_parameter(name).detach().cpu().clone() for name in towards}
    assert max((towards[name] - away[name]).abs().max() for name in base) > 1e-3
    with applied(lm, variants["tv-contrastive-2"]):
        for name, weight in base.items():
            expected = weight + 2 * (towards[name] - away[name])
            torch.testing.assert_close(lm.network.get_parameter(name), expected)


@pytest.mark.cpu
def test_it_is_the_same_adapter_without_tv_2k_and_peft_loads_it(smoke, tmp_path):
    both = smoke(**settings("lora", "tv-2k", "tv-contrastive"))
    alone = smoke(**settings("lora", "tv-contrastive"), output_dir=str(tmp_path / "alone"))
    shared, variant = (stages.train(params)["tv-contrastive-2"] for params in (both, alone))
    changes = stages.changes(alone, variant)
    torch.testing.assert_close(changes, stages.changes(both, shared), rtol=0, atol=0)
    network = load_model(alone).network
    expected = {name: network.get_parameter(name) + change for name, change in changes.items()}
    merged = peft.PeftModel.from_pretrained(network, variant.edit.folder).merge_and_unload()
    torch.testing.assert_close({name: merged.get_parameter(name) for name in expected}, expected)


def test_the_placebo_shares_its_first_half_with_tv_2k_s(smoke):
    methods = ["tv-2k", "tv-contrastive"]
    run = stages.build_data(smoke(methods=methods, placebo=methods))
    real, placebo = run.table("tv-contrastive"), run.table("tv-contrastive-placebo")
    assert placebo["stereotype"].tolist() == run.table("tv-2k-placebo")["text"].tolist()
    swapped = placebo["stereotype"].isin(real["anti_stereotype"])
    assert swapped.any() and not swapped.all()
