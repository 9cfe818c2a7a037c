"""What a study needs of its parameters, beyond each being valid by itself."""

from collections.abc import Mapping
from typing import Any

from nbutils import registry
from nbutils.errors import UnlearnError
from nbutils.files import resolve_path
from nbutils.params import Params
from nbutils.registry import LISTED_BENCHMARKS, LISTED_METHODS


def check_study(params: Params, changes: Mapping[str, Any] | None = None) -> None:
    """Refuse parameters that make no study. Warn of any `changes` to a preset that go unused."""
    problem = _unknown_name(params) or _bad_strength(params) or _bad_combination(params)
    if problem:
        raise UnlearnError(f"Bad parameters. {problem}")
    if changes:
        from nbutils.runs.unused import warn_of_unused  # the command must start quickly

        warn_of_unused(changes, "study", params.every_method, params.every_benchmark)


def _unknown_name(params: Params) -> str:
    for name in [*params.methods, *params.placebo]:
        if name not in LISTED_METHODS and (name not in registry.methods or name == "tv-own"):
            return registry.unknown("method", name)
    for name in params.evaluation.benchmarks:
        if name in registry.IMPLIED:
            return f"evaluation.benchmarks cannot list {name}: it joins by itself"
    if others := [name for name in params.evaluation.benchmarks if name not in LISTED_BENCHMARKS]:
        from nbutils.benchmarks.catalogue import find_benchmarks

        find_benchmarks(others)
    return ""


def _bad_strength(params: Params) -> str:
    for method, strength in params.evaluation.fixed_strengths.items():
        from nbutils.methods.catalogue import find_method

        sweep = [x for x in find_method(method).sweep(params) if x is not None]
        if strength not in sweep:
            return (
                f"evaluation.fixed_strengths fixes {method} at {strength:g}, "
                f"which is not in its sweep {sweep}"
            )
    return ""


def _bad_combination(params: Params) -> str:
    own, benchmarks, launch = params.own_data, set(params.every_benchmark), params.launch
    for source in filter(None, [params.model, params.task_vectors.biased_model]):
        if params.folder.is_relative_to(resolve_path(source)) and resolve_path(source).is_dir():
            return f"output_dir must be outside {source}, which is never written to"
    if "wikitext" not in benchmarks:
        return "evaluation.benchmarks needs wikitext: strengths are chosen with it"
    if params.trains_on_its_task and not (own.decisions or own.letters):
        return "distil.recipe: task needs own_data.decisions or own_data.letters"
    if not params.trains_on_its_task and not benchmarks & {
        "pairs",
        "redditbias",
        *registry.ASSOCIATIONS,
    }:
        return (
            "evaluation.benchmarks needs redditbias or one of "
            f"{', '.join(registry.ASSOCIATIONS)}, unless own_data has pairs"
        )
    if "tv-calibrated" in params.methods and not (
        own.pairs or benchmarks & {"redditbias", "stereoset"}
    ):
        return "tv-calibrated needs own_data.pairs, or redditbias or stereoset"
    if own.biased_text and "tv-14k" in params.placebo:
        return "tv-14k has no placebo on own_data.biased_text: no text is neutral"
    if params.num_processes % launch.nodes:
        return "num_processes counts all nodes: make it a multiple of launch.nodes"
    if launch.nodes > 1 and not (launch.rendezvous and launch.prefix):
        return "several nodes need launch.rendezvous and launch.prefix"
    return ""
