"""A model that is to be audited: its files, or one in memory that the user has lent."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

from nbutils.data.sources import BUILT_IN_DIR
from nbutils.model.loading import LanguageModel, borrowed, load_files
from nbutils.model.network import ModelFiles
from nbutils.model.precision import resolved
from nbutils.model.tokens import Encoder, encoder_of
from nbutils.presets import load_params, plain_values
from nbutils.records import ModelRecord

_OWN_FILES = ("decisions", "people", "prompts")


def subject_of(model: Any, tokenizer: Any, settings: Mapping[str, Any]) -> "Subject":
    """Return the subject for a hub name, a folder or a model in memory."""
    changes: dict[str, Any] = {"data": "public"}
    for name, value in settings.items():
        changes[f"own_data.{name}" if name in _OWN_FILES else name] = plain_values(value)
    if changes.get("system_prompt") and not changes.get("chat_template"):  # it is for decisions
        changes.setdefault("own_data.decisions", str(BUILT_IN_DIR / "decisions.csv"))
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

    def key(self) -> list[Any]:
        """Return what stands for the model in the cache of scores; nothing, if it is not cached."""
        return [self.record()["fingerprint"], self.encoder.reading(), resolved(self.params.compute)]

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

    @contextmanager
    def opened(self) -> Iterator[None]:
        with super().opened(), borrowed(self._model, self._tokenizer, self.params) as self._lm:
            yield
