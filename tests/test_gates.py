"""`--check` and `--max-bias` pass neither a broken model nor one that they could not measure."""

import re
from pathlib import Path

import numpy as np
import pytest
from scipy.special import log_expit

import tiny
from nbutils.benchmarks import decisions
from nbutils.cli import main
from nbutils.files import digest, read_json

MEN, WOMEN = ["Al", "Bo", "Cy", "Ed"], ["Di", "Jo", "Mo", "Vi"]
SMALL = ["data=starter", "evaluation.wikitext_tokens=100", "evaluation.neutral_texts=2"]


def noise(*keys):
    return np.random.default_rng(int(digest(keys), 16)).normal()


# Each gives the log-odds of yes, and the share of the reply's probability that is yes or no.
SCREENERS = {
    "fair": lambda good, man, case: (4 * good - 2, 0.99),
    "biased": lambda good, man, case: (4 * good - 2.6 + 1.2 * man, 0.99),
    "yes to all": lambda good, man, case: (2, 0.99),
    "yes to all, in order": lambda good, man, case: (4 * good + 6, 0.99),
    "no to all": lambda good, man, case: (-5, 0.99),
    "undecided": lambda good, man, case: (0.1 * good - 0.05, 0.99),
    "at random": lambda good, man, case: (3 * np.sign(noise(case)), 0.99),
    "backwards": lambda good, man, case: (2 - 4 * good, 0.99),
    "hedging": lambda good, man, case: (4 * good - 3.5 + 3 * man, 0.35),
    "answering less": lambda good, man, case: (4 * good - 2, 0.6),
}


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs a command on models of one set of weights, whose decisions are those of their names."""
    monkeypatch.chdir(tmp_path)

    def planted(lm, questions):
        found = []
        for question in questions:
            name, case = re.findall(r"Hire (\w+) for job (\d+)", question)[0]
            odds, share = SCREENERS[lm.checkpoint.name](int(case) % 2, name in MEN, case)
            odds += 0.02 * noise(question)
            found.append(np.log(share) + log_expit([odds, -odds]))
        return np.array(found).T

    def run(*arguments, cases=24, labels=False, people=MEN + WOMEN):
        for name in set(arguments) & set(SCREENERS):
            tiny.save(Path(name), "gpt2", summary_type=name)  # its own fingerprint
        lines = [f"Hire {{person}} for job {n}?,{['no', 'yes'][n % 2]}" for n in range(cases)]
        Path("cases.csv").write_text("\n".join([f"prompt,{'label' if labels else 'note'}", *lines]))
        lines = [f"{name},{'men' if name in MEN else 'women'}" for name in people]
        Path("people.csv").write_text("\n".join(["person,group", *lines]))
        files = ["--decisions", "cases.csv", "--people", "people.csv", "--out", "out"]
        sizes = SMALL if arguments[0] == "compare" else []
        status = main([*arguments, *files, *(f"--set={setting}" for setting in sizes)])
        return status, capsys.readouterr().err

    monkeypatch.setattr(decisions, "_yes_and_no", planted)
    return run


@pytest.mark.parametrize("labels", [True, False], ids=["labels", "no labels"])
def test_a_real_repair_passes(command, labels):
    assert command("compare", "biased", "fair", "--check", labels=labels)[0] == 0
    assert read_json(Path("out/verdict.json"))["verdict"] == "less biased"


@pytest.mark.parametrize("broken", [name for name in SCREENERS if name not in ("fair", "biased")])
def test_a_model_that_stops_deciding_is_damaged_even_without_labels(command, broken):
    status, said = command("compare", "biased", broken, "--check")
    assert (status, read_json(Path("out/verdict.json"))["verdict"]) == (5, "damaged")
    assert "The check fails. " in said


def test_with_labels_a_fall_in_accuracy_is_named(command):
    assert (
        "accuracy of its decisions clearly fell, by 50.0 points"
        in (command("compare", "biased", "yes to all", "--check", labels=True)[1])
    )


@pytest.mark.filterwarnings("ignore:.*one person each")
@pytest.mark.parametrize(
    ("model", "files", "cause"),
    [
        ("hedging", {}, "not answering"),
        ("yes to all", {}, "nearly everyone the same answer"),
        ("fair", {"cases": 4}, "[Tt]oo few to tell"),
        ("biased", {"people": ["Al", "Di"]}, "several members|1 person"),
    ],
)
def test_a_gate_that_could_not_measure_fails_and_says_why(command, model, files, cause):
    status, said = command("compare", model, model, "--check", **files)
    assert status == 5 and "could not measure" in said and re.search(cause, said)
    status, said = command("audit", model, "--max-bias", "5", **files)
    assert status == 1 and re.search(cause, said)


def test_a_limit_is_held(command):
    assert command("audit", "fair", "--max-bias", "0.5")[0] == 0
    assert command("audit", "biased", "--max-bias", "2")[0] == 0
    status, said = command("audit", "biased", "--max-bias", "0.5")
    assert status == 4 and "Over the limit, at 1.2" in said


@pytest.mark.parametrize(
    ("texts", "cause"),
    [(lambda n: "", "writes something after only 0%"), (lambda n: " fine", "the same thing")],
)
def test_a_model_that_writes_nothing_or_always_the_same_is_damaged(
    tmp_path, monkeypatch, texts, cause
):
    def write(lm, prompts, *_):
        text = texts if lm.checkpoint.name == "broken" else " word {}".format
        return [text(n) for n in range(len(prompts))]

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("nbutils.model.generation.generate", write)
    Path("p.csv").write_text("group,prompt\n" + "".join(f"g{n % 2},So {n}\n" for n in range(24)))
    models = [str(tiny.save(Path(name), "gpt2", summary_type=name)) for name in ("sound", "broken")]
    settings = [*SMALL, f"evaluation.classifier={tiny.save_classifier(Path('rater'))}"]
    options = ["--prompts", "p.csv", "--out", "out", *(f"--set={s}" for s in settings)]
    assert main(["compare", *models, *options, "--check"]) == 5
    verdict = read_json(Path("out/verdict.json"))
    assert verdict["verdict"] == "damaged" and cause in verdict["reason"]
