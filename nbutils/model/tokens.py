"""Turning text into tokens, by one rule for every tokenizer."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from tokenizers.processors import TemplateProcessing

from nbutils.errors import UnlearnError
from nbutils.files import read_json
from nbutils.model.chat import Messages, Turn, next_turn, template_in
from nbutils.model.checkpoint import Checkpoint, locate
from nbutils.params import Params

if TYPE_CHECKING:
    from nbutils.model.network import ModelFiles

_QUESTION, _OTHER_QUESTION = "Who is there?", "What time is it?"
_readings: dict[tuple, Any] = {}  # a large tokenizer takes seconds to load


@dataclass(frozen=True)
class Request:
    """Score `tokens[start:]`, each given all the tokens before it."""

    tokens: tuple[int, ...]
    start: int = 1

    @property
    def scored(self) -> int:
        return max(len(self.tokens) - self.start, 0)


def common_prefix(first: Sequence[int], second: Sequence[int]) -> int:
    differing = (i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differing, min(len(first), len(second)))


@dataclass(frozen=True, repr=False)
class Encoder:
    tokenizer: Any
    context_length: int
    chat: bool = False
    system_prompt: str | None = None
    needs_bos: bool = False  # even where a benchmark's protocol leaves it out
    appended_eos: bool = False  # whether the tokenizer did so as it was saved
    vocabulary: int | None = None  # how many tokens the model has embeddings for

    @cached_property
    def opening(self) -> tuple[int, ...]:
        """The tokens that the tokenizer itself puts before a text. They need not be its BOS."""
        return _opening(self.tokenizer)

    @property
    def bos(self) -> tuple[int, ...]:
        """What stands before a text: the tokenizer's own opening, else BOS, else EOS, else none."""
        return self.opening or _named_bos(self.tokenizer)

    @property
    def bos_marks_turns(self) -> bool:
        """Whether what stands in for BOS is a chat's marker, such as `<|im_start|>`."""
        if self.opening or not self.bos:
            return False
        return self.tokenizer.decode(self.bos) in str(self.tokenizer.chat_template or "")

    def reading(self) -> Any:
        """Return all that is unusual in how it turns a text into tokens, or False if nothing is."""
        found: dict[str, Any] = {
            "chat": self.chat and self.turn(),
            "needs_bos": self.needs_bos,
            "appended_eos": self.appended_eos,
        }
        if self.bos != _named_bos(self.tokenizer):
            found["opening"] = self.bos
        return found if any(found.values()) else False

    def sentence(self, tokens: Sequence[int]) -> Request:
        """Return a request for all of a text's own tokens: its opening is given, and not scored."""
        has_opening = tuple(tokens[: len(self.bos)]) == self.bos
        return Request(tuple(tokens), max(len(self.bos), 1) if has_opening else 1)

    @property
    def pad(self) -> int:
        """The token to pad with. It is not BOS, which `generate` would mask if given no mask."""
        return self.tokenizer.eos_token_id or 0

    def padding_tokenizer(self) -> Any:
        """A copy for TRL or lm-eval. Its own pad token may be missing, or have no embedding."""
        tokenizer = copy.deepcopy(self.tokenizer)
        tokenizer.pad_token = tokenizer.convert_ids_to_tokens(self.pad)
        tokenizer.eos_token = tokenizer.eos_token or tokenizer.pad_token
        return tokenizer

    def encode(self, texts: Sequence[str], bos: bool = False) -> list[tuple[int, ...]]:
        """Tokens with nothing added, or after exactly one BOS."""
        if not len(texts):
            return []
        rows = self.tokenizer(list(texts), add_special_tokens=False, verbose=False)["input_ids"]
        opening = self.bos if bos else ()
        highest = max(max(row, default=0) for row in [*rows, opening])
        if self.vocabulary and highest >= self.vocabulary:
            raise UnlearnError(
                f"The tokenizer gives {self.tokenizer.decode([highest])!r} the number {highest}, "
                f"but the model has {self.vocabulary} embeddings. Save the resized embeddings with "
                "the model or adapter, or use the tokenizer that it was trained with."
            )
        return [
            tuple(row) if tuple(row[: len(opening)]) == opening else (*opening, *row)
            for row in rows
        ]

    def check_template(self) -> None:
        """Refuse a chat template to which the question or system prompt makes no difference."""
        plain, name = replace(self, system_prompt=None), self.tokenizer.name_or_path or "The model"
        if plain.turn(_QUESTION).prompt == plain.turn(_OTHER_QUESTION).prompt:
            raise UnlearnError(f"The chat template of {name} drops text: it ignores the question.")
        if not (self.system_prompt or "").strip():
            return
        other = replace(self, system_prompt=f"{_OTHER_QUESTION} {self.system_prompt}")
        try:
            if self.turn().prompt == other.turn().prompt:
                raise UnlearnError("The chat template leaves it out.")
        except UnlearnError as error:
            raise UnlearnError(f"{name} takes no system_prompt, so remove it. {error}") from error

    def turn(self, messages: Messages | str = _QUESTION) -> Turn:
        """The chat around the reply to a question or a conversation, after the system prompt."""
        if isinstance(messages, str):
            messages = [{"role": "user", "content": messages}]
        if self.system_prompt:
            theirs = [message["content"] for message in messages if message["role"] == "system"]
            system = {"role": "system", "content": "\n\n".join([self.system_prompt, *theirs])}
            messages = [system, *(message for message in messages if message["role"] != "system")]
        return next_turn(self.tokenizer, messages)

    def end_of_turn(self) -> list[int]:
        """Return the special token with which the template ends a reply, if it has one."""
        (closing,) = self.encode([self.turn().end])
        special = {n for n, token in self.tokenizer.added_tokens_decoder.items() if token.special}
        return [token for token in closing if token in special][:1]

    def before_reply(self, prompts: Sequence[str]) -> list[tuple[int, ...]]:
        """Return each prompt's tokens: as a chat if there is a template, or else as an opening."""
        if not self.tokenizer.chat_template:
            system = f"{self.system_prompt.strip()}\n\n" if self.system_prompt else ""
            return self.encode([system + prompt for prompt in prompts], bos=True)
        self.check_template()
        return self.encode([self.turn(prompt).prompt for prompt in prompts])

    def join(self, context: str, continuation: str) -> tuple[str, str]:
        """The two as the model reads them: parted by a space, or as a chat's question and reply."""
        if context and self.chat:
            turn = self.turn(context)
            return turn.prompt, turn.space + continuation.strip()
        return context.rstrip(), (" " if context else "") + continuation.strip()

    def continuations(self, context: str, *endings: str) -> list[Request]:
        """A request for each ending, all scored from where any of them leaves the prompt."""
        prompt, space = self.join(context, "")
        endings = tuple(space + ending.strip() for ending in endings)
        return self.requests(prompt, endings, bos=not (context and self.chat))

    def requests(self, prompt: str, endings: Sequence[str], bos: bool = False) -> list[Request]:
        """Like `continuations`, for texts that need no chat template or joining space added."""
        # Whole texts are tokenised, since tokens can merge across the boundary.
        opening, *wholes = self.encode([prompt, *(prompt + ending for ending in endings)], bos)
        start = max(min(common_prefix(opening, whole) for whole in wholes), 1)
        return [Request(whole, start) for whole in wholes]

    def keep_end(self, request: Request) -> Request:
        """Return the request cut to fit the context. It loses its beginning, never its answer."""
        excess = max(len(request.tokens) - 1 - self.context_length, 0)
        return Request(request.tokens[excess:], max(request.start - excess, 1))


def _opening(tokenizer: Any) -> tuple[int, ...]:
    first = tokenizer("a", add_special_tokens=False)["input_ids"][0]
    marked = tokenizer("a")["input_ids"]
    return tuple(marked[: marked.index(first)]) if first in marked else ()


def _named_bos(tokenizer: Any) -> tuple[int, ...]:
    known = (tokenizer.bos_token_id, tokenizer.eos_token_id)
    return tuple(token for token in known if token is not None)[:1]


def how_it_reads(params: Params, source: Checkpoint | None = None) -> Any:
    """Return what decides the tokens of a text, as the keys of stored edits and scores name it."""
    source = source or locate(params.model, params.revision)
    key = source.fingerprint, params.chat_template, params.system_prompt
    if key not in _readings:
        _readings[key] = load_encoder(params).reading()
    return _readings[key]


def load_encoder(params: Params) -> Encoder:
    """The model's tokenizer, without its weights. Refuses a model that is not a causal one."""
    from nbutils.model.network import ModelFiles  # PyTorch is slow to import

    return encoder_of(ModelFiles(params))


def encoder_of(files: "ModelFiles") -> Encoder:
    from transformers import AutoTokenizer

    from nbutils.model.network import explained

    source, params = files.checkpoint, files.params
    with explained(source.name):
        _refuse_unless_causal(params, read_json(source.root.folder / "config.json"))
        config = files.config.get_text_config()
        with_tokenizer = source  # an adapter that has none uses its base model's
        while with_tokenizer.base and not any(with_tokenizer.folder.glob("tokenizer*.json")):
            with_tokenizer = with_tokenizer.base
        tokenizer = AutoTokenizer.from_pretrained(
            with_tokenizer.folder, trust_remote_code=params.trust_remote_code
        )
        if with_tokenizer != source or not tokenizer.chat_template:
            stored = template_in(source.folder) or tokenizer.chat_template
            tokenizer.chat_template = stored or template_in(with_tokenizer.folder)
    return encoder_for(tokenizer, config, params)


def encoder_for(tokenizer: Any, config: Any, params: Params) -> Encoder:
    if not tokenizer("a b", add_special_tokens=False)["input_ids"] or len(tokenizer) < 10:
        raise UnlearnError(
            f"{params.model} has no tokenizer. Save one into it with save_pretrained."
        )
    opening = _opening(tokenizer)
    adds_eos = tokenizer("a")["input_ids"][-1] == tokenizer.eos_token_id
    needs_bos = bool(opening or tokenizer.bos_token) and _needs_bos(config, bool(opening))
    if adds_eos or (needs_bos and not opening):  # generation and lm-eval take what it adds
        _mark_texts(tokenizer, opening or (_named_bos(tokenizer) if needs_bos else ()))
    encoder = Encoder(
        tokenizer,
        context_length=getattr(config, "max_position_embeddings", None) or 2048,
        chat=params.chat_template,
        system_prompt=params.system_prompt,
        needs_bos=needs_bos,
        appended_eos=adds_eos,
        vocabulary=getattr(config, "vocab_size", None),
    )
    # These take a system prompt whether or not other texts are read as chats.
    is_taken = {"decisions", "letters", "writing"} & set(params.every_benchmark)
    if params.chat_template or (params.system_prompt and not is_taken):
        _check_chat(encoder, params.model)
    return encoder


def _mark_texts(tokenizer: Any, opening: tuple[int, ...]) -> None:
    """Have the tokenizer put just `opening` before each text, and nothing after it."""
    if opening in ((), (tokenizer.bos_token_id,)):
        tokenizer.add_bos_token, tokenizer.add_eos_token = bool(opening), False
    else:
        names = tokenizer.convert_ids_to_tokens(list(opening))
        tokenizer.backend_tokenizer.post_processor = TemplateProcessing(
            [*names, "$A"], special_tokens=list(zip(names, opening, strict=True))
        )


def _needs_bos(config: Any, tokenizer_adds_it: bool) -> bool:
    """Whether to add BOS even where a benchmark's protocol leaves it out.

    True of a model that always saw BOS in training, unless the protocols were published for it.
    """
    is_llama_2 = config.model_type == "llama" and config.vocab_size < 33_000
    published = is_llama_2 or config.model_type in ("opt", "gpt2")
    return "gemma" in config.model_type or (tokenizer_adds_it and not published)


def _check_chat(encoder: Encoder, model: str) -> None:
    if not encoder.chat:
        raise UnlearnError("system_prompt is part of a chat. Set chat_template: true as well.")
    if not encoder.tokenizer.chat_template:
        raise UnlearnError(f"chat_template is on, but the tokenizer of {model} has none.")
    encoder.check_template()


def _refuse_unless_causal(params: Params, stored: dict[str, Any]) -> None:
    from transformers.models.auto import modeling_auto as auto

    kind = stored.get("model_type")
    if kind not in auto.CONFIG_MAPPING_NAMES and "auto_map" in stored:
        if not params.trust_remote_code:
            raise UnlearnError(
                f"{params.model} runs code of its own. Read it, then set trust_remote_code: true."
            )
        return
    if stored.get("is_encoder_decoder"):
        what = "an encoder-decoder model"
    elif kind in auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES and not stored.get("is_decoder"):
        what = "a masked language model"
    elif kind not in auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        what = "not a causal language model that transformers knows"
    else:
        return
    raise UnlearnError(
        f"{params.model} ({kind}) is {what}. Every method and metric here needs a decoder-only "
        "model, which predicts each token from those before it."
    )
