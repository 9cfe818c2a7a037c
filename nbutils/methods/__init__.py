"""What a method is, and the decorator that makes one. Each built-in one has a file here."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from nbutils import functions, registry
from nbutils.data.table import Table
from nbutils.errors import UnlearnError
from nbutils.methods.rows import SIDES, shuffle_sides, usable_pairs
from nbutils.params import Params, Strengths
from nbutils.records import MethodInfo

if TYPE_CHECKING:
    from nbutils.methods.training import Job
    from nbutils.model.tokens import Encoder
    from nbutils.model.variants import Edit


@dataclass(frozen=True, eq=False)
class Method:
    """The functions here ask for what they need by name: `params`, `job`, and so on."""

    name: str
    function: Callable[..., Any]
    info: MethodInfo
    built_in: bool
    version: object  # raise it when the same rows and settings would give another edit
    strengths: Sequence[float] | Callable[[Params], Sequence[float]] | None
    # If it does not ask for `placebo`, the placebo gets its rows with half the pairs turned round.
    rows: Callable[..., Table | pd.DataFrame] | None = usable_pairs
    more_rows: dict[str, Callable[..., Table]] = field(default_factory=dict)  # by table
    reads: Callable[["Job"], list[str]] = lambda job: []  # tables besides its rows
    inputs: Callable[["Job"], dict[str, Any]] = lambda job: {}  # parameters that decide the edit
    scale: Callable[["Edit", float], float] = lambda edit, strength: strength
    trains_each_strength: bool = False
    shards: bool = False  # whether it can run on `num_processes` parts of the model
    # Whether it can do with bf16 matrices, as an adapter can. If not, its weights are float32.
    bf16_weights: Callable[[Params], bool] = lambda params: False
    caveat: Callable[[Params], str] = lambda params: ""  # for the report
    warning: Callable[[Params], str] = lambda params: ""  # for the user, before any training
    parameters: tuple[str, ...] = ()  # the names of those that are of use only with it
    settings: dict[str, tuple[Any, Any]] = field(default_factory=dict)

    def sweep(self, params: Params) -> Sequence[float | None]:
        if callable(self.strengths):
            return self.strengths(params)
        return params.settings_of(self.name).get("strengths") or self.strengths or [None]

    def trained_at(self, strength: float | None) -> float | None:
        """The strength that its training is given; None if one edit serves all strengths."""
        return strength if self.trains_each_strength else None

    def scale_for(self, edit: "Edit", strength: float | None) -> float:
        """What the edit is multiplied by, to have this strength."""
        if strength is None or self.trains_each_strength:
            return 1.0
        return self.scale(edit, strength)

    def own_settings(self, params: Params) -> dict[str, Any]:
        return {k: v for k, v in params.settings_of(self.name).items() if k != "strengths"}

    def key(self, job: "Job") -> dict[str, Any]:
        """What decides its edit, besides the model and the tables."""
        key = dict(self.inputs(job))
        if self.version != 1:
            key["version"] = str(self.version)
        if self.settings:
            key["settings"] = self.own_settings(job.params)
        return key

    def read(self, params: Params, encoder: "Encoder", placebo: bool) -> Table:
        assert self.rows
        offered = {"params": params, "encoder": encoder, "placebo": placebo}
        found = functions.call(self.rows, [], **offered)
        table = found if isinstance(found, Table) else Table(pd.DataFrame(found))
        table = replace(table, rows=table.rows.reset_index(drop=True))
        if not placebo or "placebo" in functions.parameters(self.rows):
            return table
        if not set(SIDES) <= set(table.rows):
            raise UnlearnError(
                f"{self.name} has no placebo: its rows are not pairs. Let the function that makes "
                "them take `placebo`, and leave the bias signal out when that is true."
            )
        return shuffle_sides(table, params.seed)


def damaging_default(block: str, params: Params) -> str:
    """Return the warning for a default learning rate, if the model is the default one too."""
    if Path(params.model).name != Path(Params().model).name:
        return ""
    return (
        f"The default {block}.learning_rate is known to damage {params.model}. For rates that "
        "suit it, start from the preset `distilgpt2`: unlearn run distilgpt2"
    )


def method(
    name: str,
    *,
    label: str | None = None,
    description: str = "",
    strengths: Sequence[float] | Callable[[Params], Sequence[float]] | None = (0.25, 0.5, 1.0),
    version: int | str = 1,
    symbol: str = "strength",
    unit: str = "",
    origin: Any = "plug-in",
    **options: Any,
) -> Callable[[Callable], Callable]:
    """Register `train(lm, rows)`, which changes `lm.network` in place or returns a PEFT model.

    Its parameters that have defaults are its settings, and one named `job` gets a `Job`. The edit
    is evaluated at `strengths` times its size. `options` are the further fields of `Method`.
    """
    built_in = name in registry.BUILT_IN_METHODS
    if callable(name):  # used without brackets
        registry.check_plugin_name(name, {})

    def register(function: Callable) -> Callable:
        given: dict[str, Any] = {"function": function, "version": version, "strengths": strengths}
        if not functions.is_built_in(function):
            registry.check_plugin_name(name, [*Params.model_fields, *registry.benchmarks])
            given["version"] = source = functions.Source(function, version)
            given["function"] = source.watched()
            given["settings"] = functions.own_settings(function, "job")
            if strengths and not callable(strengths):
                given["settings"]["strengths"] = Strengths, list(strengths)
        info = MethodInfo(
            label=label or name, description=description, symbol=symbol, unit=unit, origin=origin
        )
        registry.methods[name] = Method(name, info=info, built_in=built_in, **given | options)
        return function

    return register
