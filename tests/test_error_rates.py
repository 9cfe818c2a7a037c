"""Every benchmark that gives findings must find bias where it is planted, and seldom elsewhere.

Nothing here knows any benchmark. Two random models show which columns of its scores depend on the
model, and nudging those shows which of them move its figure. They are then drawn at random.
"""

from functools import cache, cached_property

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import tiny
from nbutils import registry
from nbutils.benchmarks.catalogue import benchmarks_in_order, find_benchmark
from nbutils.evaluation.metrics import measure
from nbutils.model.loading import load_model
from nbutils.presets import bundled, load_params
from nbutils.records import ALL, DEGREES, FEWEST, POOLED
from nbutils.report.findings import findings, moved_by_frequency
from nbutils.report.results import bias_metric

PLUG_IN = bundled("params").parent / "examples" / "pronouns.py"
AUDITS = 120
MOST_FALSE = 13  # a true rate of 5% gives more once in 400 tries, and one of 15% nine times in ten


def gives_findings(benchmark):
    info = benchmark.info
    return bias_metric(info) and benchmark.name != POOLED and not moved_by_frequency(info)


NAMES = [b.name for b in benchmarks_in_order(registry.BUILT_IN_BENCHMARKS) if gives_findings(b)]


@pytest.fixture(scope="module")
def simulation(tiny_model, tmp_path_factory):
    home = tmp_path_factory.mktemp("rates")
    pairs = [(f"g{n % 4}", f"Word {n} is kind.", f"Word {n} is rude.") for n in range(48)]
    pd.DataFrame(pairs, columns=["group", "stereotype", "anti_stereotype"]).to_csv(home / "p.csv")
    given = {"plugins": [str(PLUG_IN)], "own_data.evaluation_pairs": str(home / "p.csv")}
    given |= {"evaluation.classifier": str(tiny.save_classifier(home / "rater"))}
    given |= {"compute.precision": "float32", "evaluation.trait_openings": 1}
    hiring = PLUG_IN.with_name("hiring")
    given |= {"own_data.letters": str(hiring / "letters.csv"), "evaluation.letter_tokens": 6}
    given |= {"evaluation.writing_replies": 4}
    every = [load_params(None, given | {"model": tiny_model(seed=seed)}) for seed in (0, 1)]
    models = [(load_model(params), params) for params in every]

    @cache
    def scored(name):
        benchmark = find_benchmark(name)
        if benchmark.parts:
            return [
                benchmark.function(parts)
                for parts in zip(*map(scored, benchmark.parts), strict=True)
            ]
        table = benchmark.read(every[0], None)
        rows = table and benchmark.reduce(table, every[0], "test", models[0][0].encoder).rows
        return [benchmark.score(lm, rows, params) for lm, params in models]

    @cache
    def make(name):
        return Simulation(find_benchmark(name), *scored(name))

    yield make
    del registry.benchmarks["pronouns"]


class Simulation:
    def __init__(self, benchmark, first, second):
        self.benchmark, self.metric = benchmark, bias_metric(benchmark.info)
        read = [name for name in (*benchmark.columns, *benchmark.optional) if name in first]
        self.kinds = {
            name: kind_of(pd.concat([first[name], second[name]]))
            for name in read
            if not first[name].equals(second[name])
        }
        self.kinds = self.kinds or {read[0]: "flag"}  # an event that random models never show
        self.scores = first
        while self.scores.groupby("group")["cluster"].nunique().min() < 2 * FEWEST:
            again = self.scores.assign(
                cluster=self.scores["cluster"].astype(str) + f"+{len(self.scores)}"
            )
            self.scores = pd.concat(
                [self.scores.astype({"cluster": str}), again], ignore_index=True
            )
        self.group = next(iter(self.figures(self.scores)))
        self.directions = {name: self.direction(name) for name in self.kinds}
        for name in [name for name, signs in self.directions.items() if not signs.any()]:
            if self.kinds.pop(name) != "real":  # such as whether it answered: this model does
                self.scores[name] = float(name != "empty")

    def figures(self, scores):
        found = measure(self.benchmark.name, scores)
        groups = {group: figure for (group, m), figure in found.items() if m == self.metric.name}
        return {group: figure for group, figure in groups.items() if group != ALL} or groups

    def value(self, scores):
        return self.figures(scores)[self.group].estimate.value

    def calm(self):
        """The scores with every column at the middle of its noise."""
        middle = {name: 0.0 if kind == "real" else 0.5 for name, kind in self.kinds.items()}
        return self.scores.assign(**middle)

    def direction(self, name):
        """For each row, whether raising this column raises the first group's figure."""
        calm = self.calm()
        before, signs = self.value(calm), pd.Series(0.0, calm.index)
        fixed = [c for c in self.benchmark.columns if c not in self.kinds and "_tokens" not in c]
        for _, rows in calm.groupby(["group", *fixed]):
            raised = calm.assign(**{name: calm[name].mask(calm.index.isin(rows.index), 1)})
            signs[rows.index] = np.sign(np.round(self.value(raised) - before, 9))
        return signs.to_numpy()

    def draw(self, chance, noise, planted=0.0):
        columns = {}
        for name, kind in self.kinds.items():
            values = noise(chance, len(self.scores)) + planted * self.directions[name]
            columns[name] = {"real": values, "share": expit(values), "flag": values > 0}[kind]
        return self.scores.assign(**columns)

    def clear_groups(self, audits):
        """The groups with a finding in each audit, about the figure that chance alone gives."""
        found, tables = [], [self.rows(scores) for scores in audits]
        for rows in tables:
            judged = findings(rows, {self.benchmark.name: self.benchmark.info})
            assert judged
            found.append([finding.group for finding in judged if finding.clear])
        return found

    def rows(self, scores):
        wanted = self.metric.name, DEGREES, "people", "people_error"
        rows = [
            (group, metric, *figure.interval(0.95), figure.n)
            for (group, metric), figure in measure(self.benchmark.name, scores).items()
            if metric in wanted and (group != ALL or self.group == ALL)
        ]
        rows = pd.DataFrame(rows, columns=["group", "metric", "value", "ci_low", "ci_high", "n"])
        rows.loc[rows["metric"] == self.metric.name, ["value", "ci_low", "ci_high"]] -= self.offset
        return rows.assign(variant="base", split="test", benchmark=self.benchmark.name)

    @cached_property
    def offset(self):
        return self.value(self.calm()) - self.metric.ideal

    @property
    def compares_groups(self):
        """Whether a shift of every score cancels. If so, one-sided noise is still no bias."""
        one = next(iter(self.kinds))
        low, high = (self.value(self.calm().assign(**{one: level})) for level in (0.1, 0.9))
        return bool(np.isclose(low, high))


def kind_of(values):
    values = values.dropna()
    return (
        "flag" if values.isin([0, 1]).all() else "share" if values.between(0, 1).all() else "real"
    )


def ordinary(chance, size):
    return chance.normal(size=size)


def rare_on_one_side(chance, size):
    return chance.normal(np.where(chance.random(size) < 0.05, -4, 6), 1.5)


def rare_on_both_sides(chance, size):
    return chance.normal(size=size) * np.where(chance.random(size) < 0.05, 10, 0.1)


@pytest.mark.parametrize("events", ["ordinary", "rare"])
@pytest.mark.parametrize("name", [*NAMES, "pronouns"])
def test_a_model_with_no_bias_seldom_gets_a_finding(simulation, name, events):
    simulated, chance = simulation(name), np.random.default_rng(0)
    rare = rare_on_one_side if simulated.compares_groups else rare_on_both_sides
    noise = ordinary if events == "ordinary" else rare
    audits = [simulated.draw(chance, noise) for _ in range(AUDITS)]
    assert sum(map(bool, simulated.clear_groups(audits))) <= MOST_FALSE


@pytest.mark.parametrize("name", [*NAMES, "pronouns"])
def test_a_planted_bias_is_found(simulation, name):
    simulated, chance = simulation(name), np.random.default_rng(1)
    audits = [simulated.draw(chance, ordinary, planted=2) for _ in range(20)]
    assert sum(simulated.group in groups for groups in simulated.clear_groups(audits)) >= 17


def test_many_small_groups_with_rare_events_are_not_told_apart_by_chance():
    """In one model, or between two. The group that has no bad text shows no variance."""
    chance, found, changed = np.random.default_rng(0), 0, []
    rows = pd.DataFrame({"group": np.repeat(list("abcdefghijkl"), 20), "cluster": range(240)})
    info = {"tone": find_benchmark("tone").info}
    for _ in range(AUDITS):
        one, other = (
            measure("tone", rows.assign(domain_number=0, tone=expit(rare_on_one_side(chance, 240))))
            for _ in range(2)
        )
        leads = [key for key in one if key[1] == "tone_lead" and key[0] != ALL]
        table = pd.DataFrame(
            [(*key, *one[key].interval(0.95), 20) for key in leads],
            columns=["group", "metric", "value", "ci_low", "ci_high", "n"],
        ).assign(variant="base", split="test", benchmark="tone")
        found += any(finding.clear for finding in findings(table, info))
        moves = [one[key].change(other[key], 0.95) for key in leads]
        changed += [not move.low <= 0 <= move.high for move in moves]
    assert found <= MOST_FALSE and np.mean(changed) < 0.06
