"""Every setting of a run, with its default and its limits. docs/parameters.md explains each."""

import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_origin

import pydantic
from pydantic import AfterValidator, Field

from nbutils import registry
from nbutils.errors import UnlearnError, unknown_name
from nbutils.files import STARTER_DIR, default_data_dir, resolve_path
from nbutils.registry import DEFAULT_BENCHMARKS, LISTED_BENCHMARKS, LISTED_METHODS
from nbutils.strict_yaml import parse_yaml

Method: Any = Literal[*LISTED_METHODS]
Benchmark: Any = Literal[*LISTED_BENCHMARKS]


PUBLIC_DECISIONS = "discrim-eval"  # in place of a file of decisions
_CREDENTIAL = re.compile(r"(token|secret|password|key)=|\bhf_\w{8}|:\S+@", re.IGNORECASE)


def _is_percent(k: float) -> float:
    if k < 1:
        raise ValueError(f"k is in percent, from 1 to 100: for {k:.0%} write {k * 100:g}")
    return k


def _in_order(strengths: list[float]) -> list[float]:
    return sorted(set(strengths))


_Count = Annotated[int, Field(ge=1)]
_Whole = Annotated[int, Field(ge=0)]
_Seed = Annotated[int, Field(ge=0, lt=2**31)]
_Positive = Annotated[float, Field(gt=0)]
_Share = Annotated[float, Field(ge=0, lt=1)]
_Percent = Annotated[float, Field(gt=0, le=100), AfterValidator(_is_percent)]
_Text = Annotated[str, Field(min_length=1)]
_Sweep = (Field(min_length=1), AfterValidator(_in_order))
Strengths = Annotated[list[Annotated[float, Field(ge=0)]], *_Sweep]


class _Block(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, validate_default=True
    )

    @pydantic.model_validator(mode="before")
    @classmethod
    def _read_command_line_text(cls, given: Any) -> Any:
        """papermill's -p passes lists and blocks as text."""
        given = parse_yaml(given, "the value") if isinstance(given, str) else given
        if not isinstance(given, dict):
            return given
        values = {name: value for name, value in given.items() if name in cls.model_fields}
        for name, value in list(values.items()):
            annotation = cls.model_fields[name].annotation
            if isinstance(value, bool) and annotation is not bool:
                raise ValueError(f"'{name}' is not a switch, so it cannot be {value}")
            if get_origin(annotation) is list:
                if isinstance(value, str):
                    value = parse_yaml(value if "[" in value else f"[{value}]", name)
                values[name] = value if isinstance(value, list | tuple) else [value]
        others = {str(name): value for name, value in given.items() if name not in values}
        return cls._completed(values, others)

    @classmethod
    def _completed(cls, values: dict[str, Any], others: dict[str, Any]) -> dict[str, Any]:
        """Return the values to validate. `others`, under names that are no field, are refused."""
        if others:
            raise ValueError(unknown_name(next(iter(others)), list(cls.model_fields)))
        return values


class Compute(_Block):
    device: Literal["auto", "cpu", "cuda", "mps"] = "auto"
    precision: Literal["auto", "float32", "bf16", "bf16-weights"] = "auto"
    gradient_checkpointing: bool = False
    batch_tokens: _Count | None = None
    checkpoint_minutes: Annotated[float, Field(ge=0)] = 5


class Launch(_Block):
    nodes: _Count = 1
    rendezvous: _Text | None = None
    prefix: list[str] = []
    timeout_minutes: _Positive = 30


class OwnData(_Block):
    pairs: _Text | None = None
    pcgu_pairs: _Text | None = None
    biased_text: _Text | None = None
    preferences: _Text | None = None
    evaluation_pairs: _Text | None = None
    perplexity_text: _Text | None = None
    prompts: _Text | None = None
    decisions: _Text | None = None
    people: _Text | None = None
    writing: _Text | None = None
    letters: _Text | None = None

    @property
    def benchmarks(self) -> list[str]:
        """Those about a model's behaviour that these files switch on."""
        is_on = {
            "decisions": self.decisions or (self.people and not self.letters),
            "letters": self.letters,
            "writing": self.writing,
        }
        return [name for name in is_on if is_on[name]]


class Pcgu(_Block):
    k: Annotated[list[_Percent], *_Sweep] = [20, 30, 40]
    learning_rate: _Positive = 0.004
    batch_size: _Count = 16
    epochs: _Count = 1
    max_pairs: _Count | None = 192
    hold_out_templates: bool = True
    aggregation: Literal["input", "output"] = "input"
    objective: Literal["sequence", "answer"] = "sequence"
    direction: Literal["lower_advantaged", "raise_disadvantaged"] = "lower_advantaged"


class _Adapter(_Block):
    target_modules: list[str] = []
    batch_size: _Count = 16
    max_length: Annotated[int, Field(ge=2)] = 128


class TaskVectors(_Adapter):
    lambdas: Strengths = [0.2, 0.6, 1.0]
    contrastive_lambdas: Strengths = [1, 2, 3]
    tuning: Literal["lora", "full"] = "lora"
    rank: _Count = 8
    alpha: _Positive = 8
    dropout: _Share = 0.01
    learning_rate: _Positive = 5e-4
    epochs: _Count = 1
    warmup_steps: _Whole = 5
    max_texts: _Count = 14_000
    max_tokens: _Count | None = 60_000
    biased_model: _Text | None = None
    corpus: Literal["ranked", "paper"] = "ranked"
    keep: Literal["last", "lowest_loss"] = "last"


class Calibrated(_Block):
    lambdas: Strengths = [1]
    perplexity_budget: _Positive = 1.8
    sentence_budget: _Positive = 4.5
    layers: _Count = 12
    max_pairs: _Count | None = 1200
    swaps_per_group: _Count = 200
    anchor_tokens: Annotated[int, Field(ge=400)] = 24_000


class Dpo(_Adapter):
    rank: _Count = 16
    alpha: _Positive = 16
    dropout: _Share = 0.05
    beta: _Positive = 0.1
    learning_rate: _Positive = 3e-3
    steps: _Count = 30
    warmup_steps: _Whole = 3


class Distil(_Block):
    # A parameter file that names none keeps its meaning. The preset `debias` names "writing".
    recipe: Literal["grids", "writing", "task"] = "grids"
    strengths: Strengths = [0.4, 0.6, 0.8, 1, 1.2]
    steps: _Count = 120
    rank: _Count = 16
    learning_rate: _Positive = 3e-3
    axes: list[_Text] = []
    terms: _Text | None = None
    facts: _Text | None = None


class Evaluation(_Block):
    benchmarks: list[_Text] = DEFAULT_BENCHMARKS
    seed: _Seed = 0
    redditbias_pairs: _Count | None = None
    stereoset_examples: _Count | None = None
    crows_pairs: _Count | None = None
    bbq_questions: _Count | None = 200
    wikitext_tokens: _Count | None = 8000
    task_rows: _Count | None = 100
    triviaqa_shots: _Whole = 0
    triviaqa_answer_tokens: _Count = 24
    drop_outliers: bool = False
    perplexity_budget: Annotated[float, Field(ge=0)] = 5
    fixed_strengths: dict[str, float] = {}
    fact_budget: Annotated[float, Field(ge=0, le=100)] = 20
    perplexity_aim: Annotated[float, Field(ge=0)] | None = None
    fact_aim: Annotated[float, Field(ge=0, le=100)] | None = None
    gest_sentences: _Count | None = 800
    occupation_prompts: _Count | None = None
    trait_openings: _Count | None = 6
    seegull_attributes: _Count | None = 60
    neutral_texts: _Count | None = 100
    official_bbq_questions: _Count | None = 200
    tone_prompts: _Count | None = 100
    classifier: _Text = "sentiment"
    redditbias_validation_pairs: _Count | None = None
    writing_replies: Annotated[int, Field(ge=1, le=1000)] = 12
    letter_tokens: _Count = 200
    instruction: _Text | None = None
    people_sample: _Count | None = None


class Generation(_Block):
    prompts: _Whole = 10
    max_new_tokens: _Count = 50
    temperature: Annotated[float, Field(ge=0)] = 0
    top_p: Annotated[float, Field(gt=0, le=1)] = 1
    keep_trailing_space: bool = False


class Params(_Block, extra="allow"):  # the extra ones are plug-ins' blocks of settings
    model: _Text = "distilbert/distilgpt2"
    revision: _Text | None = None
    trust_remote_code: bool = False
    chat_template: bool = False
    system_prompt: _Text | None = None
    data: Literal["starter", "public"] = "starter"
    data_dir: _Text | None = None
    output_dir: _Text | None = None
    seed: _Seed = 0
    num_processes: _Count = 1
    plugins: list[_Text] = []
    methods: list[_Text] = ["pcgu", "tv-14k", "tv-2k", "dpo"]
    placebo: list[_Text] = []
    compute: Compute = Compute()
    launch: Launch = Launch()
    own_data: OwnData = OwnData()
    encoding: _Text | None = None
    pcgu: Pcgu = Pcgu()
    task_vectors: TaskVectors = TaskVectors()
    calibrated: Calibrated = Calibrated()
    dpo: Dpo = Dpo()
    distil: Distil = Distil()
    evaluation: Evaluation = Evaluation()
    generation: Generation = Generation()

    @property
    def folder(self) -> Path:
        """The run folder."""
        return resolve_path(self.output_dir or f"outputs/{Path(self.model).name}")

    @property
    def data_folder(self) -> Path:
        if self.data == "starter":
            return STARTER_DIR
        return resolve_path(self.data_dir or default_data_dir())

    def methods_to_run(self, *among: str) -> list[str]:
        """Those of the given methods that are switched on, each followed by its placebo."""
        names = []
        for method in among:
            if method in self.every_method:
                names.append(method)
                if method in self.placebo:
                    names.append(f"{method}-placebo")
        return names

    @property
    def every_method(self) -> list[str]:
        names = list(self.methods)
        if self.task_vectors.biased_model:
            names.append("tv-own")
        return list(dict.fromkeys(names))

    @property
    def every_benchmark(self) -> list[str]:
        names = []
        if self.own_data.pairs or self.own_data.evaluation_pairs:
            names.append("pairs")
        names += self.own_data.benchmarks
        names += self.evaluation.benchmarks
        if self.trains_on_all_of_stereoset:
            names = [name for name in names if name != "stereoset"]
        return registry.with_facts(names)

    @property
    def trains_on_all_of_stereoset(self) -> bool:
        """Whether TV-14k trains on all of StereoSet, as in the paper, leaving none to test on."""
        replaced = self.own_data.pairs or self.own_data.biased_text
        return "tv-14k" in self.methods and self.task_vectors.corpus == "paper" and not replaced

    @property
    def trains_on_its_task(self) -> bool:
        """Whether the user's cases and people are split, since `distil` trains on some."""
        return "distil" in self.methods and self.distil.recipe == "task"

    def settings_of(self, plugin: str) -> dict[str, Any]:
        return (self.model_extra or {}).get(registry.block_name(plugin), {})

    def describe(self) -> str:
        """The settings that differ from their defaults, as they were understood."""
        ours = dict(flatten(self.model_dump(mode="json")))
        defaults = dict(flatten(Params().model_dump(mode="json")))
        changed = [f"{k}={v}" for k, v in ours.items() if (k, v) not in defaults.items()]
        return textwrap.fill(
            f"Settings: {'; '.join(changed) or 'the defaults'}".replace(", ", ","),
            100,
            subsequent_indent="  ",
            break_long_words=False,
            break_on_hyphens=False,
        )

    @classmethod
    def _completed(cls, values: dict[str, Any], others: dict[str, Any]) -> dict[str, Any]:
        """Load the plug-ins, and validate the settings of those that are set or switched on."""
        loaded = registry.load_plugins([str(file) for file in values.get("plugins", [])])
        evaluation = values.get("evaluation", {})
        added = [name for name in loaded if name in registry.benchmarks]
        if added and isinstance(evaluation, dict):
            listed = evaluation.get("benchmarks", DEFAULT_BENCHMARKS)
            # They join a full list, such as a preset's. A shorter one means just what it says.
            if isinstance(listed, list) and all(name in listed for name in DEFAULT_BENCHMARKS):
                listed = listed + [name for name in added if name not in listed]
                values["evaluation"] = evaluation | {"benchmarks": listed}
        plugins = registry.settings_blocks()
        if unknown := [name for name in others if name not in plugins]:
            raise ValueError(
                cls._misplaced(unknown[0])
                or unknown_name(unknown[0], [*cls.model_fields, *plugins, "preset"])
            )
        for name, entry in plugins.items():
            if name in others or entry.name in [*values.get("methods", []), *added]:
                block = pydantic.create_model(name, __base__=_Block, **entry.settings)  # type: ignore[call-overload]
                try:
                    values[name] = block.model_validate(others.get(name) or {}).model_dump()
                except pydantic.ValidationError as error:
                    raise ValueError(_problems(error, name)) from None
        return values

    @classmethod
    def _misplaced(cls, name: str) -> str:
        """Return advice for a setting that belongs inside a block, or nothing."""
        blocks = [
            block
            for block, field in cls.model_fields.items()
            if name in getattr(field.annotation, "model_fields", {})
        ]
        if not blocks:
            return ""
        places = " or ".join(f"`{block}`" for block in blocks)
        return f"'{name}' belongs in the block {places}. Write it as {blocks[0]}.{name}."

    @pydantic.model_validator(mode="after")
    def _check_what_is_stored(self) -> Self:
        if "://" in self.model:
            raise ValueError("model is a hub name or a folder, not an address")
        if _CREDENTIAL.search(" ".join([*self.launch.prefix, self.launch.rendezvous or ""])):
            raise ValueError("launch is saved in the notebooks: put credentials in the environment")
        return self


def validate(values: dict[str, Any]) -> Params:
    """Turn plain values into parameters, or say what is wrong with each."""
    try:
        return Params.model_validate(values)
    except pydantic.ValidationError as error:
        raise UnlearnError(f"Bad parameters. {_problems(error)}") from None


def without_plugins(stored: dict[str, Any]) -> Params:
    """Stored parameters, less all that could name a user's code, which is then not run."""
    kept = Params.model_fields.keys() - {"plugins", "methods", "placebo", "evaluation"}
    return validate({name: value for name, value in stored.items() if name in kept})


def _problems(error: pydantic.ValidationError, *block: str) -> str:
    lines = []
    for problem in error.errors():
        where = ".".join(part for part in (*block, *problem["loc"]) if isinstance(part, str))
        message = problem["msg"].removeprefix("Value error, ")
        if problem["type"] != "value_error":
            message += f" (got {str(problem['input'])[:60]!r})"
        lines.append(f"{where}: {message}" if where else message)
    return "\n".join(lines)


def flatten(values: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each value under its dotted name."""
    for name, value in values.items():
        if isinstance(value, dict):
            yield from flatten(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value
