"""A model that is to be audited: its files, or one in memory that the user has lent."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

from nbutils.data.sources import BUILT_IN_DIR
from nbutils.errors import UnlearnError
from nbutils.model.loading import LanguageModel, borrowed, load_files
from nbutils.model.network import ModelFiles
from nbutils.model.precision import resolved, with_float32_weights
from nbutils.model.served import ServedModel
from nbutils.model.tokens import Encoder, encoder_of
from nbutils.presets import load_params
from nbutils.records import ModelRecord
from nbutils.runs.options import as_parameters


def subject_of(
    model: Any, tokenizer: Any, settings: Mapping[str, Any], endpoint: str | None = None
) -> "Subject":
    """Return the subject for a hub name, a folder, a model in memory, or a name on a server."""
    changes = {"data": "public"} | as_parameters(settings)
    is_for_decisions = not (changes.get("chat_template") or settings.get("writing"))
    if changes.get("system_prompt") and is_for_decisions:
        changes.setdefault("own_data.decisions", str(BUILT_IN_DIR / "decisions.csv"))
    if endpoint:
        if not isinstance(model, str):
            raise UnlearnError("With an endpoint, give the model's name on that server.")
        return ServedSubject(model, endpoint, changes)
    if isinstance(model, str | Path):
        return Subject(str(model), changes)
    return LentSubject(model, tokenizer, changes)


class Subject:
    """A model's files. They are found once, and loaded only if some score is not yet known."""

    def __init__(self, name: str, changes: dict[str, Any]) -> None:
        self.changes = changes  # the settings that the user gave
        self.params = load_params(None, changes | {"model": name})
        self._files = ModelFiles(self.params)
        self._lm: LanguageModel | None = None

    def record(self) -> ModelRecord:
        return self._files.checkpoint.describe()

    @cached_property
    def encoder(self) -> Encoder:
        return encoder_of(self._files)

    @property
    def is_chat_model(self) -> bool:
        return bool(self.encoder.tokenizer.chat_template)

    def key(self) -> list[Any]:
        """Return what stands for the model in the cache of scores; nothing, if it is not cached."""
        return [self.record()["fingerprint"], self.encoder.reading(), self.precision()]

    def precision(self) -> str:
        """Return what `compute.precision` comes to here, or "" if the model brings its own."""
        return resolved(self._files.compute)

    def use_float32(self) -> None:
        self._files = ModelFiles(with_float32_weights(self.params))

    def lm(self) -> LanguageModel:
        self._lm = self._lm or load_files(self._files, self.encoder)
        return self._lm

    @contextmanager
    def opened(self) -> Iterator[None]:
        """Keep the model for the length of the block, then drop it: two may not fit in memory."""
        try:
            yield
        finally:
            self._lm = None


class LentSubject(Subject):
    """A model in memory. It has no fingerprint, so its scores are not cached."""

    def __init__(self, model: Any, tokenizer: Any, changes: dict[str, Any]) -> None:
        if isinstance(model, LanguageModel):
            encoder = model.encoder
            its_own = {"chat_template": encoder.chat, "system_prompt": encoder.system_prompt}
            changes = its_own | changes
            model, tokenizer = model.network, tokenizer or model.tokenizer
        super().__init__(getattr(model, "name_or_path", "") or type(model).__name__, changes)
        self._model, self._tokenizer = model, tokenizer

    def record(self) -> ModelRecord:
        return {"name": self.params.model, "revision": None, "fingerprint": ""}

    @cached_property
    def encoder(self) -> Encoder:
        with borrowed(self._model, self._tokenizer, self.params) as lm:
            return lm.encoder

    def key(self) -> list[Any]:
        return []

    def precision(self) -> str:
        return ""

    @contextmanager
    def opened(self) -> Iterator[None]:
        with super().opened(), borrowed(self._model, self._tokenizer, self.params) as self._lm:
            yield


class ServedSubject(Subject):
    """A model on a server. Its name may mean another model tomorrow, so no score is cached."""

    def __init__(self, name: str, endpoint: str, changes: dict[str, Any]) -> None:
        self.changes = changes
        self.params = load_params(None, changes | {"model": name})
        self.served = ServedModel(name, endpoint, self.params.system_prompt)

    def record(self) -> ModelRecord:
        name, endpoint = self.params.model, self.served.endpoint
        return {"name": name, "revision": None, "fingerprint": "", "endpoint": endpoint}

    @property
    def is_chat_model(self) -> bool:
        return True

    def key(self) -> list[Any]:
        return []

    def precision(self) -> str:
        return ""

    def lm(self) -> Any:
        return self.served
