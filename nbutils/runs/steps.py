"""The notebooks' work without their lessons and figures, for a study inside one process."""

from collections.abc import Callable
from dataclasses import dataclass

import pandas as pd

from nbutils.benchmarks import Benchmark
from nbutils.evaluation.split import COST
from nbutils.model.placement import check_machine
from nbutils.model.preflight import check_against_model
from nbutils.model.tokens import load_encoder
from nbutils.model.variants import Variant
from nbutils.params import Params
from nbutils.records import is_placebo
from nbutils.registry import ASSOCIATIONS, TASKS
from nbutils.runs import Run, construction, generation, study
from nbutils.stages import METHOD_STAGES


@dataclass(frozen=True)
class Stages:
    """Does a stage's work when it is called with the stage's name."""

    params: Params
    write_report: Callable[[Run], object]
    # If so, the strength is searched for, a placebo is scored only as far as that choice needs it,
    # and only the chosen variants write. That suits a study whose one aim is an edit.
    frugal: bool = False

    def __call__(self, stage: str) -> None:
        if stage == "data":
            check_machine(self.params)
        run = Run(self.params, stage)
        if stage in METHOD_STAGES:
            run.finish(run.train())
            return
        work = {
            "data": _build_data,
            "evaluation": _evaluate_frugally if self.frugal else _evaluate,
            "generation": self._generate,
            "report": self._report,
        }
        work[stage](run)
        run.finish()

    def _generate(self, run: Run) -> None:
        only = []
        if self.frugal:
            chosen = _chosen(run, study.stored_choices(run))
            only = [variant for variant in chosen if not is_placebo(variant.method)]
        generation.generate_all(run, generation.choose_prompts(run), only)

    def _report(self, run: Run) -> None:
        study.save_verdict(run)
        self.write_report(run)


def is_for_placebo(benchmark: Benchmark) -> bool:
    """Whether a placebo needs it: to be compared on the deciding figure, and at its cost."""
    may_decide = benchmark.info.priority > 0 or benchmark.name in (*ASSOCIATIONS, *TASKS)
    return may_decide or benchmark.info.role == "fact" or benchmark.name == COST[0]


def _build_data(run: Run) -> None:
    params, encoder = run.params, load_encoder(run.params)
    check_against_model(params, encoder)
    training = construction.training_tables(params, encoder, *params.methods)
    construction.save_tables(run, training, construction.evaluation_tables(params, encoder))


def _evaluate(run: Run) -> None:
    validation = study.score_variants(run, run.variants(), "validation")
    choices = study.choose_strengths(run, validation)
    test = study.score_variants(run, _chosen(run, choices), "test")
    study.save_results(run, choices, validation, test)


def _evaluate_frugally(run: Run) -> None:
    real = [variant for variant in run.variants() if not is_placebo(variant.method)]
    sweep = [variant for variant in real if variant.edit and not variant.diverged]
    needed = [benchmark.name for benchmark in run.benchmarks() if is_for_placebo(benchmark)]
    if sweep:
        validation = study.search_strengths(run, sweep)
        real = [variant for variant in real if variant.name in validation]
    else:  # training diverged, so there is nothing to choose
        validation = study.score_variants(run, real, "validation", needed, rough=True)
    chosen = _chosen(run, study.choose_strengths(run, validation, real))
    strengths = [variant.strength for variant in chosen]
    placebos = [v for v in run.variants() if is_placebo(v.method) and v.strength in strengths]
    validation |= study.score_variants(run, placebos, "validation", needed, rough=True)
    test = study.score_variants(run, chosen, "test")
    test |= study.score_variants(run, placebos, "test", needed)
    choices = study.choose_strengths(run, validation, real + placebos)
    study.save_results(run, choices, validation, test)


def _chosen(run: Run, choices: pd.DataFrame) -> list[Variant]:
    names = set(choices.loc[choices["chosen"], "variant"])
    return [variant for variant in run.variants() if variant.name in names]
