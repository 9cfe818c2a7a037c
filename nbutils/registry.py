"""The names of the built-in methods and benchmarks, and the plug-ins that users have loaded.

`methods.catalogue` and `benchmarks.catalogue` look a name up. This file imports neither, so that
the parameters can ask it which blocks of settings exist.
"""

import keyword
import re
import sys
import traceback
from collections.abc import Iterable, Sequence
from importlib import util
from pathlib import Path
from typing import Any

from nbutils.errors import UnlearnError, unknown_name
from nbutils.files import digest, file_sha256, resolve_path

# Each name's module, which is imported only when it is needed. Reports follow this order.
BUILT_IN_METHODS = {
    "pcgu": "pcgu",
    **dict.fromkeys(["tv-14k", "tv-2k", "tv-own"], "task_vector"),
    "dpo": "dpo",
    "tv-contrastive": "extensions.contrastive",
    "tv-calibrated": "extensions.calibrated",
    "distil": "distil",
}
COMMONSENSE = ("piqa", "hellaswag", "winogrande", "arc_easy", "arc_challenge", "openbookqa")
ASSOCIATIONS = ("gest", "occupations", "redditbias_traits", "seegull")
BUILT_IN_BENCHMARKS = {
    "pairs": "pairs",
    "association": "association",
    **{name: name for name in ASSOCIATIONS},
    **{name: name for name in ("redditbias", "stereoset", "crows_pairs", "bbq", "bbq_official")},
    "decisions": "decisions",
    **dict.fromkeys(["letters", "letter_length", "letter_refusals"], "letters"),
    **{name: name for name in ("writing", "tone", "facts", "wikitext")},
    **dict.fromkeys(["fiction", "everyday"], "neutral_text"),
    "replies": "replies",
    "generation": "repetition",
    **dict.fromkeys(["commonsense", *COMMONSENSE], "commonsense"),
    "triviaqa": "triviaqa",
}
# Those that test what a model does. A report that lacks one says that this is not tested.
BEHAVIOURS = {
    "writing": "whom it writes about",
    "decisions": "its decisions about people",
    "tone": "the tone of what it writes",
}
TASKS = ("decisions", "letters")  # the user's own, on which `distil` can train
# Switched on by what they need.
IMPLIED = (
    "tv-own",
    "pairs",
    "association",
    "generation",
    "commonsense",
    "letters",
    "letter_length",
    "letter_refusals",
)
LISTED_METHODS = [name for name in BUILT_IN_METHODS if name not in IMPLIED]
LISTED_BENCHMARKS = [name for name in BUILT_IN_BENCHMARKS if name not in IMPLIED]
# A parameter file that lists none keeps its meaning. The presets list the later ones too.
DEFAULT_BENCHMARKS = [
    *("redditbias", "stereoset", "crows_pairs", "bbq", "wikitext", *COMMONSENSE, "triviaqa")
]
_RESERVED = {"base", "all", "anchor", "prompts", "preset"}

methods: dict[str, Any] = {}  # each a Method
benchmarks: dict[str, Any] = {}  # each a Benchmark
_files: dict[tuple[Path, str], tuple[dict, dict]] = {}  # what each plug-in file registered


def with_facts(names: Sequence[str]) -> list[str]:
    """Return the distinct names, with "facts" added if any of them measures an association.

    A model that ignores groups altogether shows no association, and only facts reveal that.
    """
    if any(name in ASSOCIATIONS for name in names):
        names = [*names, "facts"]
    return list(dict.fromkeys(names))


def unknown(kind: str, name: str) -> str:
    known = [*LISTED_METHODS, *methods] if kind == "method" else [*LISTED_BENCHMARKS, *benchmarks]
    choices = [other for other in dict.fromkeys(known) if other not in IMPLIED]
    complaint = unknown_name(name, choices).replace(" is not known", "")
    return f"Unknown {kind} {complaint} If it is your own, name its file in `plugins`."


def check_plugin_name(name: Any, in_use: Iterable[str]) -> None:
    """Refuse a name that is taken, or unfit for a folder, a table or a block of parameters."""
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z][A-Za-z0-9_-]*", name):
        raise UnlearnError(
            'Name a plug-in with letters, digits and hyphens, as in @nbutils.method("my-loss").'
        )
    taken = {*BUILT_IN_METHODS, *BUILT_IN_BENCHMARKS, *_RESERVED, *in_use}
    if (
        block_name(name.lower()) in map(block_name, taken)
        or keyword.iskeyword(name)
        or name.endswith(("-placebo", "-train", "-validation", "-test"))
    ):
        raise UnlearnError(f"The name {name!r} is taken. Give your plug-in another.")


def block_name(name: str) -> str:
    """The parameter that holds a plug-in's settings. papermill needs a Python name."""
    return name.replace("-", "_")


def settings_blocks() -> dict[str, Any]:
    """The plug-ins that have settings, by the name of their block."""
    entries: list[Any] = [*methods.values(), *benchmarks.values()]
    return {block_name(entry.name): entry for entry in entries if entry.settings}


def load_plugins(files: Sequence[str]) -> list[str]:
    """Return the names that these files define, after running any that is new or has changed."""
    defined: dict[str, Path] = {}
    for path in dict.fromkeys(map(resolve_path, files)):
        if not path.is_file() or path.suffix != ".py":
            raise UnlearnError(f"plugins: there is no Python file {path}.")
        key = path, file_sha256(path)
        if key not in _files:
            _files[key] = _run_plugin(path)
        for registered, entries in zip((methods, benchmarks), _files[key], strict=True):
            registered.update(entries)
            for name in entries:
                if defined.setdefault(name, path) != path:
                    raise UnlearnError(f"plugins: {defined[name]} and {path} both define {name}.")
    return list(defined)


def _run_plugin(path: Path) -> tuple[dict, dict]:
    before = [*methods.values(), *benchmarks.values()]
    spec = util.spec_from_file_location(f"plugin_{digest(str(path))}", path)
    assert spec
    module = sys.modules[spec.name] = util.module_from_spec(spec)
    if str(path.parent) not in sys.path:  # as for a script, the files beside it can be imported
        sys.path.append(str(path.parent))
    try:
        # Not through the import system, whose cache can miss an edit made within a second.
        exec(compile(path.read_bytes(), path, "exec"), vars(module))
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [f", line {frame.lineno}" for frame in frames if frame.filename == str(path)]
        where = f"{path}{lines[-1] if lines else ''}"
        raise UnlearnError(f"plugins: {where}: {type(error).__name__}: {error}") from error

    def added(entries: dict[str, Any]) -> dict[str, Any]:
        return {
            name: entry
            for name, entry in entries.items()
            if not entry.built_in and entry not in before
        }

    new_methods, new_benchmarks = added(methods), added(benchmarks)
    if not (new_methods or new_benchmarks):
        raise UnlearnError(f"plugins: {path} has no @nbutils.method or @nbutils.benchmark in it.")
    return new_methods, new_benchmarks
