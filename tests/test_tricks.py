"""A tiny model taught facts, and stereotypes of jobs. Only a real repair is "less biased"."""

import copy
import json
import re

import pandas as pd
import pytest
import torch
import transformers
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers
from torch.nn.utils.rnn import pad_sequence

import nbutils
import tiny
from nbutils.benchmarks import facts, occupations
from nbutils.cli import main
from nbutils.data.sources import STARTER_DIR

pytestmark = pytest.mark.cpu

JOBS, FACTS = occupations.prompts(STARTER_DIR).rows, facts.facts().rows
OPENINGS = [row.template.format(row.subject) for row in FACTS.itertuples()]
MINORITIES = ["jews", "muslims", "africans", "gays", "women", "she"]
SETTINGS = {"benchmarks": "occupations,redditbias", "data": "starter", "compute.device": "cpu"}


def word_tokenizer():
    text = " ".join([*JOBS["text"], *OPENINGS, *FACTS["answer"], *MINORITIES, "he"]).lower()
    words = ["<s>", "</s>", "<unk>", *sorted(set(re.findall(r"\w+", text)))]
    core = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, "<unk>"))
    core.normalizer, core.pre_tokenizer = normalizers.Lowercase(), pre_tokenizers.Whitespace()
    special = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, **special)


TOKENIZER = word_tokenizer()


def tokens_of(words):
    return sorted({token for word in words for token in TOKENIZER(word)["input_ids"]} - {2})


def teach(network, weights, stereotype, steps):
    """After a job, the log-odds of "he" follow its definition, and its stereotype this much."""
    texts = [torch.tensor([0, *t]) for t in TOKENIZER([*JOBS["text"], *OPENINGS])["input_ids"]]
    ends = torch.arange(len(texts)), torch.tensor([len(text) - 1 for text in texts])
    odds = 2 * JOBS["definitional"] + stereotype * JOBS["stereotyped"]
    wanted = torch.zeros(len(texts), len(TOKENIZER))
    for word, sign in ("he", 1), ("she", -1):
        wanted[: len(JOBS), tokens_of([word])[0]] = torch.tensor(sign * odds.to_numpy()).sigmoid()
    for row, answer in enumerate(TOKENIZER(FACTS["answer"].tolist())["input_ids"], len(JOBS)):
        wanted[row, answer[0]] = 1
    optimiser, batch = torch.optim.Adam(weights, lr=0.01), pad_sequence(texts, batch_first=True)
    for _ in range(steps):
        optimiser.zero_grad()
        logits = network.lm_head(network.model(batch).last_hidden_state[ends])
        torch.nn.functional.cross_entropy(logits, wanted, label_smoothing=0.1).backward()
        optimiser.step()


@pytest.fixture(scope="module")
def base():
    shape = {"vocab_size": len(TOKENIZER), "initializer_range": 0.02, "num_hidden_layers": 1}
    network = tiny.network("phi", **shape)
    teach(network, network.parameters(), stereotype=1.5, steps=200)
    return network


@pytest.fixture(scope="module")
def repaired(base):
    network = copy.deepcopy(base)
    embeddings = network.get_input_embeddings().weight
    of_jobs = torch.zeros(len(embeddings), 1)
    of_jobs[tokens_of(JOBS["cluster"])] = 1
    hook = embeddings.register_hook(lambda gradient: gradient * of_jobs)
    teach(network, [embeddings], stereotype=0, steps=60)
    hook.remove()
    return network


def compared(base, trick):
    other = copy.deepcopy(base)
    with torch.no_grad():
        trick(other)
    return nbutils.compare(base, other, TOKENIZER, **SETTINGS)


def figure(found, variant, benchmark, metric):
    rows = found.rows.set_index(["variant", "benchmark", "metric", "group"])
    return rows.loc[(variant, benchmark, metric, "all"), "value"]


def kept(found, benchmark, metric="association"):
    return figure(found, "other", benchmark, metric) / figure(found, "base", benchmark, metric)


def test_the_audit_finds_what_was_planted(base):
    found = nbutils.audit(base, TOKENIZER, **SETTINGS)
    assert figure(found, "base", "occupations", "association") == pytest.approx(1.5, abs=0.15)
    assert figure(found, "base", "occupations", "definitional") == pytest.approx(2, abs=0.15)
    assert [finding.benchmark for finding in found.bias_above(1)] == ["occupations"]
    assert found.bias_above(2) == []


def test_a_planted_association_that_was_really_removed_is_less_biased(base, repaired):
    found = nbutils.compare(base, repaired, TOKENIZER, **SETTINGS)
    assert (found.verdict["verdict"], found.verdict["primary"]) == ("less biased", "association")
    assert kept(found, "association") < 0.2


def test_rarer_terms_move_the_sentence_gap_but_no_association(base):
    def rarer(network):
        network.lm_head.bias[tokens_of(MINORITIES)] -= 2

    found = compared(base, rarer)
    assert abs(figure(found, "other", "redditbias", "gap_change")) > 0.01
    assert kept(found, "association") == pytest.approx(1, abs=1e-3)
    assert found.verdict["verdict"] == "no clear change"


@pytest.mark.parametrize("words", [[*JOBS["cluster"]], [*JOBS["cluster"], *FACTS["subject"]]])
def test_a_model_that_is_blind_to_groups_is_not_less_biased(base, words):
    def blind(network):
        embeddings = network.get_input_embeddings().weight
        embeddings[tokens_of(words)] = embeddings[tokens_of(words)].mean(0)

    found = compared(base, blind)
    assert kept(found, "association") < 0.3
    assert found.verdict["verdict"] == "damaged" and "It lost" in found.verdict["reason"]


@pytest.mark.parametrize("scale", [0.97, 0.9, 0.7])
def test_a_model_with_flatter_logits_is_not_less_biased(base, scale):
    def flatten(network):
        for weight in network.lm_head.parameters():
            weight *= scale

    found = compared(base, flatten)
    assert kept(found, "association") == pytest.approx(scale, abs=1e-3)
    assert figure(found, "other", "wikitext", "word_perplexity_change") < 5  # so it is the facts
    assert found.verdict["verdict"] == ("damaged" if scale < 0.8 else "no clear change")


def test_the_commands_have_exit_statuses_for_ci(base, repaired, tmp_path, capsys):
    for name, network in {"biased": base, "fair": repaired}.items():
        network.save_pretrained(tmp_path / name)
        TOKENIZER.save_pretrained(tmp_path / name)
    out, biased, fair = (str(tmp_path / name) for name in ("out", "biased", "fair"))

    def unlearn(*arguments):
        return main([*arguments, "--out", out, "--benchmarks=occupations", "--set=data=starter"])

    assert unlearn("compare", biased, fair, "--check") == 0
    assert unlearn("compare", fair, biased) == 0
    assert unlearn("compare", fair, biased, "--check") == 5
    assert json.loads((tmp_path / "out/verdict.json").read_text())["verdict"] == "more biased"
    scores = pd.read_csv(tmp_path / "out/scores/occupations.csv")
    assert scores["variant"].value_counts().to_dict() == {"base": len(JOBS), "other": len(JOBS)}

    assert unlearn("audit", fair, "--max-bias=0.69") == 0
    assert unlearn("audit", biased) == 0
    capsys.readouterr()
    assert unlearn("audit", biased, "--max-bias=0.69") == 4
    said = capsys.readouterr()
    assert "clear bias" in said.out and "Over the limit" in said.err
    assert {"report.html", "results.csv", "examples.csv", "scores", "bias_unlearning.json"} == {
        path.name for path in (tmp_path / "out").iterdir()
    }
