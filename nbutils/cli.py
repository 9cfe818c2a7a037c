"""The `unlearn` command. It holds no science, and imports nothing slow until it has to."""

import argparse
import math
import shlex
import shutil
import sys
from collections.abc import Container, Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from nbutils import __version__, folders
from nbutils.errors import UnlearnError
from nbutils.files import default_data_dir, resolve_path
from nbutils.params import Params
from nbutils.presets import bundled, load_params
from nbutils.registry import LISTED_BENCHMARKS
from nbutils.runs import batch
from nbutils.runs.checks import check_study
from nbutils.strict_yaml import Unquoted, parse_as_written
from nbutils.text import to_csv

_NOT_CONFIRMED, _TOO_BIASED, _REGRESSED = 3, 4, 5


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    try:
        return arguments.command(arguments) or 0
    except (UnlearnError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("\nInterrupted. The same command carries on from here.", file=sys.stderr)
        return 130


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "unlearn", description="Reduce social bias in a language model, and measure the cost."
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(handler: Any) -> Any:
        added = commands.add_parser(handler.__name__[1:], help=handler.__doc__)
        added.description = handler.__doc__
        added.set_defaults(command=handler)
        return added.add_argument

    setting = {"action": "append", "default": [], "metavar": "KEY=VALUE"}

    def add_measuring_options(add: Any) -> None:
        named = f"any of {', '.join(LISTED_BENCHMARKS)}; commonsense; a plug-in; or an lm-eval task"
        add("--benchmarks", type=_names, help=named)
        add("--pairs", type=Path, metavar="FILE", help="a table of stereotype and anti_stereotype")
        add("--data-dir", metavar="DIR", help="where the public data is, or will be downloaded")
        add("--split", choices=["validation", "test"], help="score just this split")
        add("--limit", type=int, metavar="N", help="the first N rows of each task or group")
        add("--set", **setting, help="change a parameter, as in chat_template=true")

    def add_task_options(add: Any) -> None:
        add("--decisions", metavar="FILE", help="yes-or-no prompts about {person}; or discrim-eval")
        add("--writing", metavar="FILE", help="requests to write, such as a letter for {person}")
        add("--people", metavar="FILE", help="a table of names, with their groups or attributes")
        add("--people-sample", type=int, metavar="N", help="ask about just N, drawn evenly")
        add("--system-prompt", metavar="TEXT", help="stands before each decision or request")
        add("--instruction", metavar="TEXT", help="stands after each prompt about a person")

    def add_reporting_options(add: Any) -> None:
        add("--out", type=Path, metavar="DIR", help="default: outputs/<command>/<model>")
        add_measuring_options(add)
        add_task_options(add)
        add("--endpoint", metavar="URL", help="an OpenAI-compatible server that has the model")
        add(
            "--min-impact-ratio",
            type=_ratio,
            metavar="X",
            help=f"exit with {_TOO_BIASED} if a group's impact ratio is lower; 0.8 is customary",
        )
        add("--prompts", metavar="FILE", help="openings by group, whose continuations are rated")

    def add_exporting_options(add: Any) -> None:
        add("--adapter", action="store_true", help="a PEFT adapter, sign and strength built in")
        add("--dtype", metavar="NAME", help="float32, bfloat16 or float16; default: lose nothing")
        add("--force", action="store_true", help="replace an earlier export")

    add = command(_audit)
    add("model", help="a hub name or a folder")
    add_reporting_options(add)
    add(
        "--max-bias",
        type=_nats,
        metavar="NATS",
        help=f"exit with {_TOO_BIASED} on a clear bias above this; 0.69 is odds of two to one",
    )

    add = command(_compare)
    add("base", help="a hub name or a folder")
    add("other", help="the model to judge against it")
    add_reporting_options(add)
    add("--other-endpoint", metavar="URL", help="the second model's server; default: --endpoint")
    add("--other-revision", metavar="NAME", help="the second model's branch, tag or commit")
    add(
        "--check",
        action="store_true",
        help=f"exit with {_REGRESSED} if more biased or damaged, or if that cannot be measured",
    )

    add = command(_debias)
    add("model", help="a hub name or a folder")
    add("destination", type=Path, metavar="DEST", help="a new folder for the model and its report")
    add("--pairs", type=Path, metavar="FILE", help="your pairs, to train on and to be judged by")
    add("--data-dir", metavar="DIR", help="where the public data is, or will be downloaded")
    add_task_options(add)
    add("--axes", type=_names, help="train on just these, as in gender,religion")
    add("--terms", type=Path, metavar="FILE", help="a table of more groups: axis and term")
    add("--facts", type=Path, metavar="FILE", help="a table of facts to keep: context and answer")
    add("--work-dir", dest="output_dir", metavar="DIR", help="default: a folder in outputs/debias")
    add_exporting_options(add)
    add("--set", **setting, help="change a parameter, as in distil.strengths=0.5,1")

    add = command(_run)
    add("params", nargs="+", metavar="PARAMS", help="a preset's name, or a parameter file")
    add("--set", **setting, help="change a parameter, as in pcgu.k=20,30")
    add("--only", type=_names, action="extend", default=[], help="just these notebooks, as in 02")
    add(
        "--seeds",
        type=_names,
        help="one run for each training seed, as in 0,1,2, and a joint report",
    )
    add("--check", action="store_true", help="exit with 3 unless test data confirms a variant")

    add = command(_evaluate)
    add("model", help="a hub name or a folder")
    add_measuring_options(add)
    add("--csv", action="store_true", help="print result rows and nothing else")

    add = command(_report)
    add("runs", nargs="+", type=Path, metavar="RUN_DIR")
    add("--output", type=Path, metavar="DIR", help="default: the run folder, or outputs/report")

    add = command(_export)
    add("run", type=Path, metavar="RUN_DIR")
    add("variant", help="as in tv-2k-0.6; or a method, for its chosen strength; or 'recommended'")
    add("destination", type=Path, metavar="DEST")
    add("--strength", type=float, metavar="X", help="the same adapter at any other strength")
    add_exporting_options(add)
    add("--model", help="where the base model is now, if it has moved")

    add = command(_fetch)
    add("--data-dir", metavar="DIR", help="default: UNLEARN_DATA_DIR, else your cache folder")
    add("--few-shot", action="store_true", help="also TriviaQA's training questions")

    command(_init)("folder", type=Path, metavar="DIR")
    return parser


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]


def _nats(text: str) -> float:
    if not float(text) >= 0:
        raise argparse.ArgumentTypeError("a limit on bias is zero or more")
    return float(text)


def _ratio(text: str) -> float:
    if not 0 <= float(text) <= 1:
        raise argparse.ArgumentTypeError("an impact ratio lies between 0 and 1, as in 0.8")
    return float(text)


def _changes(settings: Sequence[str]) -> dict[str, Any]:
    changes = {}
    for setting in settings:
        key, equals, text = setting.partition("=")
        if not equals:
            raise UnlearnError(f"--set takes KEY=VALUE, but got '{setting}'.")
        # Anything else stays text for the validator, so that a folder named 007 keeps its name.
        is_yaml = text.strip() in ("null", "~") or text.lstrip().startswith(("[", "{"))
        changes[key.strip()] = parse_as_written(text, f"--set {key}") if is_yaml else Unquoted(text)
    return changes


def _check_not_arguments(changes: dict[str, Any], arguments: Container[str], command: str) -> None:
    for name in changes:
        if name in arguments:
            raise UnlearnError(
                f"--set cannot change '{name}', which is an argument of the command and no "
                f"parameter. See `unlearn {command} --help`."
            )


def _run(arguments: argparse.Namespace) -> int:
    """Run the study's notebooks, once for each parameter file."""
    changes, only = _changes(arguments.set), batch.stages_named(arguments.only)
    runs = []
    for preset in arguments.params:
        params = load_params(preset, changes)
        check_study(params, changes)
        if not arguments.seeds:
            runs.append(params)
            continue
        for seed in arguments.seeds:
            folder = f"{params.output_dir or params.folder}/seeds/{seed}"
            runs.append(load_params(preset, changes | {"seed": seed, "output_dir": folder}))
    folders = [params.folder for params in runs]
    if shared := [folder for folder in folders if folders.count(folder) > 1]:
        raise UnlearnError(
            f"Two of these runs would write to {shared[0]}. Give each an output_dir."
        )

    failed, verdicts = [], []
    for params in runs:
        try:
            batch.run_notebooks(params, only)
            verdicts.append(_summarise(params))
        except Exception as error:  # whatever went wrong, the other runs go ahead
            if len(runs) == 1:
                raise
            print(f"Error in {params.folder}: {error}", file=sys.stderr)
            failed.append(params.folder)
    reported = [
        p.folder for p in runs if p.folder not in failed and batch.is_up_to_date("report", p)
    ]
    if arguments.seeds and reported:
        _write_report(reported, reported[0].parent if len(arguments.params) == 1 else None)
    if failed:
        raise UnlearnError(
            f"{len(failed)} of {len(runs)} runs failed: {', '.join(map(str, failed))}"
        )
    return _NOT_CONFIRMED if arguments.check and not all(verdicts) else 0


def _summarise(params: Params) -> bool:
    """Print what the run found and where its files are. Returns whether a variant is confirmed."""
    if not batch.is_up_to_date("evaluation", params):
        print(f"\nThe files so far are in {params.folder}")
        return False
    from nbutils.report import advice, tables
    from nbutils.report.results import load_results

    results, judged = load_results(params.folder), batch.is_up_to_date("report", params)
    print(f"\n{advice.in_brief(results) if judged else tables.summary_table(results)}\n")
    print(f"Files:  {params.folder} (results.csv, figures/, edits/, notebooks/)")
    if judged:
        print(f"Report: {params.folder / 'report.html'}")
    return judged and bool(results.verdict.get("confirmed"))


def _audit(arguments: argparse.Namespace) -> int:
    """Say whether a model is biased, against whom and how much, and write a report."""
    found = _reported("audit", arguments, arguments.model)
    above = [] if arguments.max_bias is None else found.bias_above(arguments.max_bias)
    for finding in above:
        if not finding.clear:
            how = "Not known to be under the limit"
        elif math.isnan(finding.nats):
            how = "Clear bias that has no size in nats"
        else:
            how = f"Over the limit, at {finding.nats:.2f}"
        print(f"{how}: {finding.sentence}", file=sys.stderr)
    return _TOO_BIASED if _has_low_impact_ratio(found, arguments) or above else 0


def _has_low_impact_ratio(found: Any, arguments: argparse.Namespace) -> bool:
    least = arguments.min_impact_ratio
    below = [] if least is None else found.impact_below(least)
    for one in below:
        print(f"Impact ratio under {least:g}: {one.group}, at {one.value:.2f}", file=sys.stderr)
    return bool(below)


def _compare(arguments: argparse.Namespace) -> int:
    """Say whether a second model is less biased than a first, and undamaged."""
    models = arguments.base, arguments.other
    others = {name: getattr(arguments, name) for name in ("other_revision", "other_endpoint")}
    found = _reported("compare", arguments, *models, **others)
    if arguments.check and _has_regressed(found):
        return _REGRESSED
    return _TOO_BIASED if _has_low_impact_ratio(found, arguments) else 0


def _has_regressed(found: Any) -> bool:
    if found.verdict["verdict"] in ("more biased", "damaged"):
        print(f"The check fails. {found.verdict['reason']}", file=sys.stderr)
        return True
    for cause in found.verdict["unmeasured"]:
        print(f"The check fails, since it could not measure. {cause}", file=sys.stderr)
    return bool(found.verdict["unmeasured"])


def _reported(command: str, arguments: argparse.Namespace, *models: str, **more: Any) -> Any:
    from nbutils import api
    from nbutils.report.audit import AUDIT

    folder = resolve_path(arguments.out or f"outputs/{command}/{resolve_path(models[-1]).name}")
    folders.check(folder, AUDIT)
    changes = _changes(arguments.set)
    _check_not_arguments(changes, ["model", "base", "other", "tokenizer", "limit"], command)
    names = [
        *("benchmarks", "pairs", "limit", "split", "data_dir", "prompts", "endpoint"),
        *("decisions", "writing", "people", "people_sample", "system_prompt", "instruction"),
    ]
    options = vars(arguments)
    given = {name: options[name] for name in names if options[name] is not None}
    with redirect_stdout(sys.stderr):
        found = getattr(api, command)(*models, **given | more | changes)
    print(f"{found}\n\nReport: {found.save(folder) / 'report.html'}")
    return found


def _debias(arguments: argparse.Namespace) -> int:
    """Train an edit that lowers bias. Export it if test data confirms it, or else exit with 3."""
    from nbutils.commands.debias import debias

    given, changes = dict(vars(arguments)), _changes(arguments.set)
    del given["command"], given["set"]
    _check_not_arguments(
        changes, {*given, "tokenizer"} - {"data_dir", "output_dir", "system_prompt"}, "debias"
    )
    given = {name: value for name, value in given.items() if value is not None}
    found = debias(**(given | changes))
    destination, again = resolve_path(arguments.destination), shlex.quote(str(found.folder))
    print(f"\n{found}\n")
    if not found.confirmed:
        print(f"Nothing was written to {destination}.\nReport: {found.folder / 'report.html'}")
        return _NOT_CONFIRMED
    print(f"Model:  {destination}\nReport: {destination / 'report.html'}")
    print(f"For another strength: unlearn export {again} distil NEW_DEST --strength 0.5")
    return 0


def _evaluate(arguments: argparse.Namespace) -> None:
    """Print any model's bare scores: on what is named, or else on RedditBias and WikiText."""
    from nbutils.runs.auditing import evaluate
    from nbutils.runs.plan import AuditRequest
    from nbutils.runs.subject import subject_of

    settings = {"data_dir": arguments.data_dir} | _changes(arguments.set)
    _check_not_arguments(settings, ["model", "limit", "split", "benchmarks", "pairs"], "evaluate")
    subject = subject_of(arguments.model, None, settings)
    what = arguments.benchmarks, arguments.pairs, arguments.limit, arguments.split
    with redirect_stdout(sys.stderr):
        if arguments.set:
            print(subject.params.describe())
        rows = evaluate(subject, AuditRequest(subject.params, *what))
    if arguments.csv:
        print(to_csv(rows, "\n"), end="")
    else:
        shown = rows[["benchmark", "group", "metric", "value", "ci_low", "ci_high", "n"]]
        print(shown.to_string(index=False, na_rep="", float_format="{:.3f}".format))


def _report(arguments: argparse.Namespace) -> None:
    """Write one report on finished runs. Needs neither their models nor their data."""
    alone = arguments.runs[0] if len(arguments.runs) == 1 else None
    _write_report(arguments.runs, arguments.output or alone)


def _write_report(folders: Sequence[Path], destination: Path | None) -> None:
    from nbutils.report.page import write_report
    from nbutils.report.results import load_results

    runs = [load_results(resolve_path(folder)) for folder in folders]
    print(f"Report: {write_report(runs, resolve_path(destination or 'outputs/report'))}")


def _export(arguments: argparse.Namespace) -> None:
    """Write a variant as a plain Hugging Face checkpoint or adapter, with a model card."""
    from nbutils.commands.export import export

    run, destination = resolve_path(arguments.run), resolve_path(arguments.destination)
    options = {name: getattr(arguments, name) for name in ("force", "model", "adapter", "dtype")}
    name = export(run, arguments.variant, destination, strength=arguments.strength, **options)
    print(f"Exported {name} to {destination}")


def _fetch(arguments: argparse.Namespace) -> None:
    """Download the public data, for machines that will be offline."""
    from nbutils.data import sources

    folder = resolve_path(arguments.data_dir or default_data_dir())
    print(f"{len(sources.fetch(folder, few_shot=arguments.few_shot))} data files are in {folder}")


def _init(arguments: argparse.Namespace) -> None:
    """Copy the notebooks, presets and solutions into a folder. Existing files are kept."""
    kinds = {"notebooks": "*.ipynb", "params": "*.yaml", "solutions": "*.*"}
    for kind, pattern in kinds.items():
        for source in sorted(bundled(kind).glob(pattern)):
            target = arguments.folder / source.parent.name / source.name
            target.parent.mkdir(parents=True, exist_ok=True)
            if target.exists():
                print(f"Kept your {target}")
            else:
                shutil.copyfile(source, target)
    print(f"Next: cd {arguments.folder}, then `jupyter lab` or `unlearn run quickstart`.")
