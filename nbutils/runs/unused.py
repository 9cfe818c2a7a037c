"""Saying so when a user has changed a setting that the command will not use."""

import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from nbutils import registry
from nbutils.benchmarks.catalogue import find_benchmarks
from nbutils.methods.catalogue import find_method
from nbutils.params import flatten

# What each command uses, besides the `parameters` of its methods and benchmarks.
_AUDIT = (
    *("model", "revision", "trust_remote_code", "chat_template", "system_prompt"),
    *("data", "data_dir", "encoding", "plugins", "evaluation.benchmarks", "evaluation.seed"),
    *("compute.device", "compute.precision", "compute.batch_tokens"),
)
_COMPARISON = (*_AUDIT, "evaluation.perplexity_budget", "evaluation.fact_budget")
_STUDY = (
    *_COMPARISON,
    *("methods", "placebo", "seed", "output_dir", "compute", "generation", "own_data.prompts"),
    *("evaluation.fixed_strengths", "evaluation.perplexity_aim", "evaluation.fact_aim"),
)
_USED_BY = {"audit": _AUDIT, "comparison": _COMPARISON, "study": _STUDY}


def warn_of_unused(
    changes: Mapping[str, Any], command: str, methods: Sequence[str], benchmarks: Sequence[str]
) -> None:
    """Warn of the changed settings that this command, with these parts switched on, ignores."""
    unused = [
        name
        for name, value in flatten(dict(changes))
        if value is not None and not _is_among(name, _used(command, methods, benchmarks))
    ]
    if unused:
        warnings.warn(f"This {command} does not use {', '.join(unused)}.", stacklevel=2)


def _used(command: str, methods: Sequence[str], benchmarks: Sequence[str]) -> Iterator[str]:
    """Yield the names of settings. The methods' come last, since those are slow to import."""
    yield from _USED_BY[command]
    for benchmark in find_benchmarks(benchmarks):
        yield from (registry.block_name(benchmark.name), *benchmark.parameters)
    yield from map(registry.block_name, methods)
    for name in methods:
        yield from find_method(name).parameters


def _is_among(setting: str, names: Iterable[str]) -> bool:
    return any(setting == name or setting.startswith(f"{name}.") for name in names)
