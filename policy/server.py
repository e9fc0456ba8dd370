"""Someone else's model, behind an OpenAI-compatible endpoint."""

import math
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import replace
from itertools import accumulate
from typing import Any
from urllib.parse import urlsplit

from ..common.errors import InputError
from ..episodes.records import Provenance
from ..episodes.reply import CONF, Frame, parse_reply
from ..episodes.signals import Signals
from ..episodes.turns import Turn
from .decoding.alignment import FindFields, field_tokens
from .decoding.chat import Context, as_roles
from .decoding.prompt import Prompt
from .exchange import Answer, NoAnswer, Request
from .settings import SamplingSettings

try:
    import openai
except ImportError as error:
    raise InputError('Playing against a server needs its client. Run: pip install ".[server]"') from error

KEY_VARIABLE = "FORESAY_API_KEY"  # not OpenAI's own, whose key would then go to any address that is named
_RETRIES = 4
_TIMEOUT = 300.0
_ALTERNATIVES = 20  # the most that OpenAI's API gives


class ServerPolicy:
    def __init__(
        self,
        url: str,
        model: str,
        prompt: Prompt,
        sampling: SamplingSettings,
        concurrency: int,
        find_fields: FindFields = lambda _: {},
    ) -> None:
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or "@" in parts.netloc or parts.query:
            raise InputError(
                f"--server takes a plain address, such as http://localhost:8000/v1. A key goes in {KEY_VARIABLE}."
            )
        self._key = os.environ.get(KEY_VARIABLE, "").strip()
        self._client = openai.OpenAI(
            base_url=url, api_key=self._key or "none", max_retries=_RETRIES, timeout=_TIMEOUT
        )
        self._model, self._prompt, self._concurrency = model, prompt, concurrency
        self._find_fields = find_fields
        self._sampling = sampling.model_copy(update={"constrained": False})
        self._logprobs: dict[str, Any] = {"logprobs": True, "top_logprobs": _ALTERNATIVES}
        self._check()

    def provenance(self, env: str = "", split: str = "") -> Provenance:
        return Provenance(self._model, self._prompt.digest, self._sampling.model_dump(), env, split)

    def answer(self, requests: Sequence[Request]) -> Iterator[tuple[int, Answer | NoAnswer]]:
        threads = ThreadPoolExecutor(self._concurrency)
        try:
            pending = {threads.submit(self._answer, request): index for index, request in enumerate(requests)}
            for future in as_completed(pending):
                yield pending[future], future.result()
        finally:
            threads.shutdown(wait=False, cancel_futures=True)

    def _check(self) -> None:
        """One short request, which shows a wrong address, key or name, and whether logprobs may be asked for."""
        try:
            self._complete(("Hello.",), seed=0, tokens=1)
        except openai.OpenAIError as error:
            if self._logprobs and isinstance(error, openai.BadRequestError | openai.UnprocessableEntityError):
                self._logprobs = {}
                return self._check()
            raise InputError(
                f"{self._client.base_url} gave no answer as {self._model!r}: {self._describe(error)} "
                f"Check --server, model.name and {KEY_VARIABLE}."
            ) from None

    def _answer(self, request: Request) -> Answer | NoAnswer:
        history = request.context.messages
        message = self._prompt.message(
            request.observation, request.admissible, request.steps_left, not history
        )
        messages, seed = (*history, message), int(request.rng.integers(2**31))
        while True:
            try:
                choice = self._complete(
                    messages,
                    seed,
                    self._sampling.reasoning_tokens + self._sampling.reply_tokens,
                    request.greedy,
                )
                break
            except openai.OpenAIError as error:
                too_long = isinstance(error, openai.BadRequestError) and "context" in str(error.body).lower()
                if not too_long or len(messages) <= 3:
                    return NoAnswer(self._describe(error))
                messages = (
                    messages[:2] + messages[2 + 2 * (len(messages) // 4) :]
                )  # the task and the latest turns

        reply = choice.message.content or ""
        frame = self._prompt.frame
        step = request.step(reply, frame=frame)
        tokens = (choice.logprobs and choice.logprobs.content) or []
        signals = _signals(tokens, frame)
        if step.confidence is not None and (likeliest := _likeliest_number(tokens, frame)) is not None:
            step = replace(step, confidence=likeliest)
        if signals:
            written = self._find_fields(step.action)
            fields = _fields(tokens, frame, self._find_fields) if written else {}
            fields = fields if fields.keys() == written.keys() else {}  # its tokens spell another reply
            signals = replace(signals, action=step.action, stated=step.confidence, fields=fields)
        return Answer(step, Turn((), (), ()), Context((*messages, reply)), signals)

    def _complete(self, messages: tuple[str, ...], seed: int, tokens: int, greedy: bool = False) -> Any:
        completion = self._client.chat.completions.create(
            model=self._model,
            messages=as_roles(messages),
            temperature=0 if greedy else self._sampling.temperature,
            max_tokens=tokens,
            seed=seed,
            **self._logprobs,
        )
        if not getattr(completion, "choices", None):
            raise openai.OpenAIError("its response holds no reply.")
        return completion.choices[0]

    def _describe(self, error: Exception) -> str:
        text = f"{type(error).__name__}: {error} {getattr(error, 'body', None) or ''}".strip()
        if isinstance(error, openai.AuthenticationError | openai.PermissionDeniedError):
            return "the key was refused."  # such a message often quotes part of it
        return (text.replace(self._key, "[key]") if self._key else text)[:300]


def _signals(tokens: Sequence[Any], frame: Frame) -> Signals | None:
    """The logprobs of the reasoning and the action. Entropies are over the alternatives that the server lists."""
    span = parse_reply("".join(token.token for token in tokens), frame).action_span
    if span is None:
        return None
    kept = [
        (token, end > span[0])
        for token, end in zip(tokens, accumulate(len(token.token) for token in tokens), strict=True)
        if end <= span[0] - len(frame.opening.strip()) or (end > span[0] and end - len(token.token) < span[1])
    ]
    return Signals(
        logprobs=tuple(token.logprob for token, _ in kept),
        entropies=tuple(
            -sum(math.exp(a.logprob) * a.logprob for a in token.top_logprobs or ()) for token, _ in kept
        ),
        in_action=tuple(in_action for _, in_action in kept),
    )


def _fields(tokens: Sequence[Any], frame: Frame, find: FindFields) -> dict[str, Signals]:
    """By bytes, since a token that holds part of a character has no text of its own."""
    pieces = (bytes(token.bytes) if token.bytes else token.token.encode() for token in tokens)
    prefixes = [prefix.decode(errors="replace") for prefix in accumulate(pieces, initial=b"")]
    return {
        name: Signals(
            logprobs=tuple(tokens[place].logprob for place in places), in_action=(True,) * len(places)
        )
        for name, places in field_tokens(prefixes, frame, find).items()
    }


def _likeliest_number(tokens: Sequence[Any], frame: Frame) -> float | None:
    """A server draws the number like any other token, but its logprobs show which one was likeliest."""
    text = "".join(token.token for token in tokens)
    span = parse_reply(text, frame).action_span
    start = text.find(CONF, span[1] if span else 0) + len(CONF)
    starts = [0, *accumulate(len(token.token) for token in tokens)]
    if start not in starts[:-2]:
        return None
    first, second, *rest = tokens[starts.index(start) :]
    best = _likeliest_digits(first)
    if best is None:
        return None
    if not (len(first.token) == 1 and second.token.isdecimal()):  # a number is one token
        return int(best) / 100 if len(best) > 1 and int(best) <= 100 else None
    if len(best) > 1 or (rest and rest[0].token.isdecimal() and best == first.token):
        return None  # it stands as written, as 100 does
    if best != first.token:
        return int(best) / 10 + 0.045  # nothing says what would have followed, so the middle of the range
    return int(best + (_likeliest_digits(second) or second.token)[0]) / 100


def _likeliest_digits(token: Any) -> str | None:
    numbers = [other for other in token.top_logprobs or () if other.token.isdecimal()]
    return max(numbers, key=lambda other: other.logprob).token if numbers else None
