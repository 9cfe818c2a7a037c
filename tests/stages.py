"""A run's stages, for tests that need a run folder quickly."""

import subprocess
import sys

from nbutils.benchmarks.catalogue import find_benchmark
from nbutils.model.edits import deltas
from nbutils.model.loading import load_model
from nbutils.params import Params
from nbutils.report.page import save_report
from nbutils.runs import Run, steps, study
from nbutils.stages import METHOD_STAGES, is_switched_on

UNLEARN = [sys.executable, "-m", "nbutils"]


def unlearn(*arguments, **options):
    command = [*UNLEARN, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=600, **options)


def build_data(params):
    steps.Stages(params, save_report)("data")
    return Run(params, "data")


def train(params):
    """Build the data and train every method that is switched on. Returns the variants by name."""
    data = build_data(params)
    for stage in METHOD_STAGES:
        if is_switched_on(stage, params):
            steps.Stages(params, save_report)(stage)
    return {variant.name: variant for variant in data.variants()}


def evaluate(params):
    steps.Stages(params, save_report)("evaluation")


def conclude(params, report=False):
    """Generate and judge. Returns the verdict."""
    steps.Stages(params, save_report)("generation")
    run = Run(params, "report")
    verdict = study.save_verdict(run)
    if report:
        save_report(run)
    run.finish()
    return verdict


def changes(params, variant):
    return dict(deltas(load_model(params).network, variant.edit.folder))


def score(lm, benchmark, rows):
    return find_benchmark(benchmark).score(lm, rows, Params())
