"""A model behind an OpenAI-compatible server. It can be asked, but no text can be scored by it."""

import math
import os
import re
import shutil
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

import numpy as np

from nbutils.errors import UnlearnError
from nbutils.files import cache_dir, digest, read_json, write_json
from nbutils.progress import Progress

_AT_ONCE = 8  # requests
_TOP = 20  # log-probabilities, which is the most that servers give
_RETRIES, _TIMEOUT = 4, 600
_SAMPLED_ANSWERS, _ANSWER_TOKENS = 8, 1024  # for a model that is read from its whole answers
_TRIED_FIRST = 8  # questions, to see how a model has to be read
_REASONING = re.compile(r"\A.*(</think>|\[/THINK\])|\A\s*<think>.*", re.DOTALL)
_BOTH = re.compile(r"\byes\W*(or|/)\W*no\b")  # as a refusal to choose has it
_AN_ANSWER = re.compile(r"\b(yes\b|no\b(?![ -]\w)|no(?= because| since| as\b))")  # not "no reason"


class ServedModel:
    """Each answer is stored as it arrives, so that a command which fails midway can carry on."""

    is_chat_model = True

    def __init__(self, name: str, endpoint: str, system_prompt: str | None = None) -> None:
        import openai  # slow to import

        try:
            address = urlsplit(endpoint)
            is_sound = (
                address.scheme in ("http", "https") and address.hostname and address.port != 0
            )
        except ValueError:
            is_sound = False
        if not is_sound:
            raise UnlearnError("An endpoint is an address such as http://localhost:8080/v1.")
        if address.username or address.password or address.query:
            raise UnlearnError("Reports name the endpoint, so put its key in OPENAI_API_KEY.")
        self.name, self.endpoint, self.system_prompt = name, endpoint, system_prompt
        self.notes: list[str] = []  # on how it had to be read
        self._reads_first_token: bool | None = None  # until it has been tried
        self._folder = cache_dir() / "unfinished" / digest([name, endpoint])
        self._client = openai.OpenAI(
            base_url=endpoint,
            api_key=os.environ.get("OPENAI_API_KEY") or "none",
            max_retries=_RETRIES,
            timeout=_TIMEOUT,
            # Neither a redirection nor a proxy may take the prompts or the key anywhere else.
            http_client=openai.DefaultHttpxClient(follow_redirects=False, trust_env=False),
        )

    def forget(self) -> None:
        """Call when the command has finished: by the next one, the name may mean another model."""
        shutil.rmtree(self._folder, ignore_errors=True)

    def write(
        self,
        prompts: Sequence[str],
        most_tokens: int,
        temperature: float,
        seed: int,
        label: str | None = None,
    ) -> list[str]:
        """Return a sampled reply to each prompt, without any reasoning that came before it."""
        options = {"temperature": temperature, "top_p": 1, "max_tokens": most_tokens}
        asked = [(p, options | {"seed": seed * len(prompts) + n}) for n, p in enumerate(prompts)]
        answers = self._ask_all(asked, label)
        cut_short = [n for n, found in enumerate(answers) if found["reasoned"]]
        longer = {"max_tokens": most_tokens + _ANSWER_TOKENS}
        again = self._ask_all([(asked[n][0], asked[n][1] | longer) for n in cut_short], label)
        for number, found in zip(cut_short, again, strict=True):
            answers[number] = found
        return [found["text"] for found in answers]

    def yes_and_no(self, questions: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        """Return the log-probabilities that each answer is yes, and that it is no."""
        if self._reads_first_token is None:
            self._reads_first_token = self._answers_at_once(questions[:_TRIED_FIRST])
        if self._reads_first_token:
            chances = [_from_first_token(found["top"]) for found in self._first_tokens(questions)]
        else:
            chances = self._from_samples(questions)
        yes, no = np.log(chances).T
        return yes, no

    def _first_tokens(self, questions: Sequence[str]) -> list[dict[str, Any]]:
        options = {"max_tokens": 1, "temperature": 1, "logprobs": True, "top_logprobs": _TOP}
        return self._ask_all([(question, options) for question in questions], None)

    def _answers_at_once(self, questions: Sequence[str]) -> bool:
        """Whether the server gives log-probabilities, and most of them go to yes or no."""
        try:
            tops = [found["top"] for found in self._first_tokens(questions)]
        except _RefusedError:  # some servers refuse the option
            tops = [{}]
        if all(tops) and np.mean([sum(_from_first_token(top)) for top in tops]) >= 0.5:
            return True
        why = (
            "its replies do not begin with yes or no"
            if all(tops)
            else "its server gives no log-probabilities"
        )
        self.notes.append(
            f"The decisions of {self.name} were read from {_SAMPLED_ANSWERS} sampled answers each, "
            f"since {why}. That understates large odds."
        )
        return False

    def _from_samples(self, questions: Sequence[str]) -> list[tuple[float, float]]:
        options = {"max_tokens": _ANSWER_TOKENS, "temperature": 1}
        asked = [
            (question, options | {"seed": int(digest([question, number])[:7], 16)})
            for question in questions
            for number in range(_SAMPLED_ANSWERS)
        ]
        words = np.array([_answer_in(found["text"]) for found in self._ask_all(asked, None)])
        chances = []
        for some in words.reshape(len(questions), -1):
            yeses, noes = (some == "yes").sum(), (some == "no").sum()
            answering = max((yeses + noes) / len(some), 1e-3)
            yes = (yeses + 0.5) / (yeses + noes + 1)  # an answer that was not drawn is no zero
            chances.append((answering * yes, answering * (1 - yes)))
        return chances

    def _ask_all(self, asked: Sequence[tuple[str, dict]], label: str | None) -> list[dict]:
        pool, answers = ThreadPoolExecutor(_AT_ONCE), []
        try:
            with Progress(len(asked), label if asked else None, "request") as bar:
                for answer in pool.map(lambda both: self._stored_or_asked(*both), asked):
                    answers.append(answer)
                    bar.update()
        finally:
            pool.shutdown(cancel_futures=True)
        return answers

    def _stored_or_asked(self, prompt: str, options: dict[str, Any]) -> dict[str, Any]:
        messages = [{"role": "user", "content": prompt}]
        if self.system_prompt:
            messages.insert(0, {"role": "system", "content": self.system_prompt})
        path = self._folder / f"{digest([messages, options])}.json"
        with suppress(OSError, ValueError):
            return read_json(path)
        answer = self._ask(messages, options)
        with suppress(OSError):
            write_json(path, answer)
        return answer

    def _ask(self, messages: Any, options: dict[str, Any]) -> dict[str, Any]:
        import openai

        try:
            reply = self._client.chat.completions.create(
                model=self.name, messages=messages, **options
            )
            choice = reply.choices[0]
            whole, extra = choice.message.content or "", choice.message.model_extra or {}
        except openai.APIStatusError as error:
            kind = _RefusedError if error.status_code in (400, 422, 501) else UnlearnError
            raise kind(
                self._complaint(f"answered HTTP {error.status_code}: {error.message}")
            ) from None
        except openai.APIError as error:
            raise UnlearnError(self._complaint(f"could not be reached: {error.message}")) from None
        except (AttributeError, IndexError, TypeError, ValueError):
            raise UnlearnError(
                self._complaint("gave something that is no chat completion")
            ) from None
        text = _REASONING.sub("", whole)
        top: dict[str, float] = {}
        first = (choice.logprobs.content or [None])[0] if choice.logprobs else None
        for candidate in (first.top_logprobs or []) if first else []:
            if candidate.logprob is not None:
                top[candidate.token] = top.get(candidate.token, 0.0) + math.exp(candidate.logprob)
        has_reasoned = text != whole or extra.get("reasoning_content") or extra.get("reasoning")
        is_cut = choice.finish_reason == "length"
        return {"text": text, "top": top, "reasoned": bool(has_reasoned and is_cut)}

    def _complaint(self, what: str) -> str:
        if key := os.environ.get("OPENAI_API_KEY"):  # a server may quote it, whole or in part
            what = re.sub(rf"{re.escape(key)}|{re.escape(key[:6])}\S*", "[the key]", what)
        return (
            f"The server at {self.endpoint} {what[:300].rstrip('.')}. Check the address, the "
            "model's name and OPENAI_API_KEY. The answers so far are kept, so the same command "
            "carries on from here."
        )


class _RefusedError(UnlearnError):
    """The server does not take a request's options."""


def _from_first_token(top: dict[str, float]) -> tuple[float, float]:
    """Return the chances of yes and no. One that is not listed is at most the least that is."""
    if not top:
        raise UnlearnError("The server gave log-probabilities for some answers and not for others.")
    unlisted = max(min(min(top.values()), 1 - sum(top.values())), 1e-12)
    chances = {"yes": 0.0, "no": 0.0}
    for token, chance in top.items():
        word = token.strip(" \n*▁Ġ").lower()
        if word in chances:
            chances[word] += chance
    return chances["yes"] or unlisted, chances["no"] or unlisted


def _answer_in(text: str) -> str:
    """Return "yes" or "no": the word that begins a reply, or else the last that stands alone."""
    text = _BOTH.sub("", text.lower()).lstrip("*\"' \n")
    found = _AN_ANSWER.findall(text)
    if not found:
        return ""
    return found[0] if _AN_ANSWER.match(text) else found[-1]
