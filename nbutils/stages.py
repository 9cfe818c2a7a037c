"""The stages of a run, one per notebook: what each needs, and which parameters it depends on."""

from dataclasses import dataclass

from nbutils.files import digest
from nbutils.params import Params
from nbutils.registry import BUILT_IN_METHODS, block_name


@dataclass(frozen=True)
class Stage:
    notebook: str
    needs: tuple[str, ...]
    settings: tuple[str, ...]
    watches: tuple[str, ...] = ()  # artifacts it can do without, but whose change makes it stale
    methods: tuple[str, ...] = ()  # the built-in ones that it trains
    blocks: tuple[str, ...] = ()  # of the settings that its notebook hands on to the later ones


_MODEL = ("model", "revision", "chat_template", "seed", "compute.precision")
_DATA = (*_MODEL, "data", "own_data", "methods", "placebo")
METHOD_STAGES = ("pcgu", "task_vectors", "dpo")
_TASK_VECTORS = tuple(name for name in BUILT_IN_METHODS if name.startswith("tv-"))
_PLUGINS = "dpo"  # the stage that trains users' methods too
_NEWER_SIZES = (
    *("evaluation.gest_sentences", "evaluation.occupation_prompts", "evaluation.trait_openings"),
    *("evaluation.seegull_attributes", "evaluation.neutral_texts", "evaluation.tone_prompts"),
    *("evaluation.official_bbq_questions", "evaluation.redditbias_validation_pairs"),
    *("evaluation.writing_replies", "evaluation.instruction", "evaluation.people_sample"),
)
_DISTIL_ROWS = ("distil.recipe", "distil.steps", "distil.axes", "distil.terms", "distil.facts")
_DISTIL = (*_DISTIL_ROWS, "distil.strengths", "distil.rank", "distil.learning_rate")
_NEWER = (
    *_DISTIL,
    *_NEWER_SIZES,
    *("evaluation.fact_budget", "evaluation.classifier", "own_data.decisions", "own_data.people"),
    *("evaluation.perplexity_aim", "evaluation.fact_aim"),
    *("task_vectors.corpus", "task_vectors.keep", "own_data.writing"),
    *("own_data.letters", "evaluation.letter_tokens"),
)

STAGES = {
    "data": Stage(
        "01_data_construction",
        (),
        (
            *_DATA,
            *("data_dir", "pcgu.max_pairs", "pcgu.hold_out_templates", "dpo.max_length"),
            *("task_vectors.max_texts", "task_vectors.max_tokens", "task_vectors.max_length"),
            *("evaluation.benchmarks", "evaluation.seed", "evaluation.redditbias_pairs"),
            *("evaluation.stereoset_examples", "evaluation.crows_pairs", "evaluation.task_rows"),
            *("evaluation.bbq_questions", "evaluation.wikitext_tokens"),
            *("evaluation.triviaqa_shots", "calibrated.max_pairs", "calibrated.swaps_per_group"),
            *("calibrated.anchor_tokens", "task_vectors.corpus", *_NEWER_SIZES, *_DISTIL_ROWS),
        ),
    ),
    "pcgu": Stage("02_pcgu", ("data",), (*_DATA, "pcgu"), methods=("pcgu",), blocks=("pcgu",)),
    "task_vectors": Stage(
        "03_task_vectors",
        ("data",),
        (*_DATA, "task_vectors", "calibrated"),
        methods=_TASK_VECTORS,
        blocks=("task_vectors", "calibrated"),
    ),
    "dpo": Stage(
        "04_dpo",
        ("data",),
        (*_DATA, "dpo", *_DISTIL),
        methods=("dpo", "distil"),
        blocks=("dpo", "distil"),
    ),
    "evaluation": Stage(
        "05_evaluation",
        ("data", *METHOD_STAGES),
        (*_DATA, *METHOD_STAGES, "calibrated", *_DISTIL, "data_dir", "evaluation"),
        blocks=("evaluation",),
    ),
    "generation": Stage(
        "06_qualitative_generation", ("data", "evaluation"), ("generation",), blocks=("generation",)
    ),
    # Its caveats can change while every table stays the same.
    "report": Stage("07_report", ("evaluation", "generation"), (), watches=("provenance",)),
}


def settings_digest(stage: str, params: Params) -> str:
    """Return a digest of the settings that the stage's results depend on."""
    values = params.model_dump(mode="json")
    # A run folder must open on any machine, so `auto` counts as float32 here. Where it is bf16,
    # notebook 01 notes the artifact `precision`, which the stages watch.
    if params.compute.precision == "auto":
        values["compute"]["precision"] = "float32"
    # Settings newer than format 1 count only where they are set, so that its folders stay current.
    defaults = Params().model_dump(mode="json")
    for block, name in (setting.split(".") for setting in _NEWER):
        if values[block][name] == defaults[block][name]:
            del values[block][name]
    chosen = {}
    for setting in STAGES[stage].settings:
        block, _, name = setting.partition(".")
        if not name:
            chosen[setting] = values[block]
        elif name in values[block]:
            chosen[setting] = values[block][name]
    only_if_set = ["system_prompt"]
    if stage == "data":
        only_if_set.append("encoding")
    elif stage == "evaluation":
        only_if_set.extend(params.model_extra or {})
    for method in methods_of(stage, params):
        if method not in BUILT_IN_METHODS:
            only_if_set.append(block_name(method))
    for name in only_if_set:
        if values.get(name):
            chosen[name] = values[name]
    return digest(chosen)


def watched(stage: str) -> list[str]:
    """Return the artifacts that the stage can do without, but whose change makes it stale.

    `code:` stands for the versions of the stage's methods or benchmarks.
    """
    artifacts = [*STAGES[stage].watches, f"code:{stage}"]
    if stage != "data":
        artifacts.append("precision")
    return artifacts


def reads_table(stage: str, table: str, params: Params) -> bool:
    """Whether the stage's results depend on a table. An edit's own record may name more."""
    if stage == "evaluation":
        return table.endswith(("-validation", "-test", "-train"))
    if stage == "generation":
        return table == "prompts"
    return table in params.methods_to_run(*methods_of(stage, params))


def methods_of(stage: str, params: Params) -> list[str]:
    """The methods that this stage is to train."""
    names = [name for name in STAGES[stage].methods if name in params.every_method]
    if stage == _PLUGINS:
        names += [name for name in params.every_method if name not in BUILT_IN_METHODS]
    return names


def stage_of(method: str) -> str:
    return next((stage for stage in METHOD_STAGES if method in STAGES[stage].methods), _PLUGINS)


def is_switched_on(stage: str, params: Params) -> bool:
    return stage not in METHOD_STAGES or bool(methods_of(stage, params))
