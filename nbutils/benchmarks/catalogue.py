"""Looking benchmarks up by name. A built-in one's file is imported when it is first needed."""

from collections.abc import Iterable, Sequence
from importlib import import_module

from nbutils import registry
from nbutils.benchmarks import Benchmark
from nbutils.errors import UnlearnError


def find_benchmark(name: str) -> Benchmark:
    """Return a built-in benchmark, a plug-in, or else an lm-eval task by its name or its file."""
    if name in registry.BUILT_IN_BENCHMARKS:
        import_module(f"nbutils.benchmarks.{registry.BUILT_IN_BENCHMARKS[name]}")
    if name in registry.benchmarks:
        return registry.benchmarks[name]
    from nbutils.benchmarks.named_task import register_task  # lm-eval is slow to import

    return register_task(name)


def find_benchmarks(names: Sequence[str]) -> list[Benchmark]:
    """Return the benchmarks of these names, each once."""
    found: dict[str, Benchmark] = {}
    for given in dict.fromkeys(names):
        benchmark = find_benchmark(given)
        if found.setdefault(benchmark.name, benchmark).version != benchmark.version:
            raise UnlearnError(
                f"Two benchmarks are named {benchmark.name}. Rename that in {given}."
            )
    return list(found.values())


def benchmarks_in_order(names: Iterable[str]) -> list[Benchmark]:
    """Return these benchmarks in the order of a report, the built-in ones first."""
    names = list(names)
    built_in = [name for name in registry.BUILT_IN_BENCHMARKS if name in names]
    return [find_benchmark(name) for name in dict.fromkeys([*built_in, *names])]
