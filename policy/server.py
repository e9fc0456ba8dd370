"""Someone else's model, behind an OpenAI-compatible endpoint."""

import logging
import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import replace
from typing import Any, TypeVar
from urllib.parse import urlsplit

from ..common.errors import InputError
from ..episodes.messages import Message, join_messages
from ..episodes.records import Provenance, Step
from ..episodes.reply import CONF, END_CONF
from ..episodes.turns import Turn
from .decoding.alignment import FindFields
from .decoding.chat import Context
from .decoding.markers import escape_tags
from .decoding.prompt import Prompt
from .decoding.roles import to_api_messages, to_messages
from .decoding.server_logprobs import read_likeliest_number, read_signals
from .exchange import Answer, NoAnswer, Request
from .settings import SamplingSettings

try:
    import openai
except ImportError as error:
    raise InputError('Playing against a server needs its client. Run: pip install ".[server]"') from error

log = logging.getLogger(__name__)

Returned = TypeVar("Returned")

KEY_VARIABLE = "FORESAY_API_KEY"  # Not OpenAI's own, whose key would then go to any address that is named.
_RETRIES = 4
_TIMEOUT = 300.0
_ALTERNATIVES = 20  # The most that OpenAI's API gives.
_REFUSALS = (openai.BadRequestError, openai.UnprocessableEntityError)
# How a request can be changed for a server that refuses it, in the order in which they are tried:
# the words in a refusal that call for the change, and what the user is told.
_ADAPTATIONS = {
    "max_completion_tokens": ("max_tokens", "takes max_completion_tokens in place of max_tokens"),
    "top_logprobs=5": ("logprobs", "lists at most 5 alternatives for a token"),
    "no top_logprobs": (
        "logprobs",
        "lists no alternatives, so the confidence is the drawn number, not the likeliest",
    ),
    "no logprobs": (
        "logprobs",
        "gives no logprobs, so the confidence is the drawn number, not the likeliest",
    ),
    "no top_p": ("top_p", "refuses top_p, so its own applies"),
    "no temperature": ("temperature", "refuses the temperature, so its own applies"),
    "no seed": ("seed", "refuses a seed, so its replies can't be repeated"),
    "no system role": ("system", "has no system role, so the system prompt opens the user's message"),
}


class ServerPolicy:
    """Plays through the chat endpoint at `url`, with at most `concurrency` requests in flight."""

    def __init__(
        self,
        url: str,
        model: str,
        prompt: Prompt,
        sampling: SamplingSettings,
        concurrency: int,
        find_fields: FindFields = lambda _: {},
    ) -> None:
        self._client = open_client(url)
        self._model, self._prompt, self._concurrency = model, prompt, concurrency
        self._find_fields = find_fields
        self._sampling = sampling.model_copy(update={"constrained": False})
        self._adaptations: set[str] = set()
        self._counts: Counter[str] = Counter()
        self._adapt_to_server()

    def provenance(self, env: str = "", split: str = "") -> Provenance:
        """Adaptations change what a confidence means, so a gate is bound to them."""
        adapted = {"server": sorted(self._adaptations)} if self._adaptations else {}
        return Provenance(self._model, self._prompt.digest, self._sampling.model_dump() | adapted, env, split)

    def answer(self, requests: Sequence[Request]) -> Iterator[tuple[int, Answer | NoAnswer]]:
        for index, (answer, faults) in in_threads(self._answer, requests, self._concurrency):
            if isinstance(answer, Answer) and requests[index].action is None:
                self._report(answer.step, faults)
            yield index, answer

    def _adapt_to_server(self) -> None:
        """Find the least change to our requests that the server takes, and see which logprobs it then gives."""
        while isinstance(choice := self._probe(), Exception):
            self._adaptations.add(self._adaptation_for(choice))
        if len(self._adaptations) > 1:  # A vague refusal may have led to changes that weren't needed.
            for name in [name for name in reversed(_ADAPTATIONS) if name in self._adaptations]:
                self._adaptations.remove(name)
                if isinstance(without := self._probe(), Exception):
                    self._adaptations.add(name)
                else:
                    choice = without
        if not any(token.top_logprobs for token in _tokens_of(choice)):
            self._adaptations -= {"top_logprobs=5", "no top_logprobs"}
            self._adaptations.add("no top_logprobs" if _tokens_of(choice) else "no logprobs")
        for name in sorted(self._adaptations):
            log.warning(f"The server {_ADAPTATIONS[name][1]}. The episodes' provenance records this.")

    def _probe(self, tokens: int = 1) -> Any:
        """The server's reply to a greeting, or its error, which also shows a wrong address, key or name."""
        system = [Message("system", self._prompt.system)] if self._prompt.system else []
        try:
            outcome = self._complete((join_messages([*system, Message("user", "Hello.")]),), 0, tokens)
            too_short = not outcome.message.content and not _tokens_of(outcome)
        except openai.OpenAIError as error:
            outcome, too_short = error, "limit was reached" in _words_of(error)
        # A model that reasons first has nothing to show after one token.
        return self._probe(self._reply_room) if too_short and tokens < self._reply_room else outcome

    def _adaptation_for(self, error: Exception) -> str:
        """The next change to try: one that the refusal names, or else any that only leaves something out."""
        untried = [name for name in _ADAPTATIONS if name not in self._adaptations]
        named = [name for name in untried if _ADAPTATIONS[name][0] in _words_of(error).lower()]
        candidates = named or [name for name in untried if name != "max_completion_tokens"]
        if not candidates or not isinstance(error, _REFUSALS):
            raise InputError(
                f"{self._client.base_url} gave no answer as {self._model!r}: {describe_error(error)} "
                f"Check --server, model.name and {KEY_VARIABLE}."
            )
        return candidates[0]

    @property
    def _reply_room(self) -> int:
        return self._sampling.reasoning_tokens + self._sampling.reply_tokens

    def _answer(self, request: Request) -> tuple[Answer | NoAnswer, list[str]]:
        """The answer, and whatever is wrong with it."""
        earlier, cut = request.context.messages, request.context.cut
        message = self._prompt.message(
            request.observation, request.admissible, request.steps_left, not earlier
        )
        if request.action is not None:
            return self._with_given_action(request, request.action, (*earlier, message)), []
        history, seed = (*earlier, message), int(request.rng.integers(2**31))
        while True:
            try:
                choice = self._complete(history, seed, self._reply_room, request.greedy)
                break
            except openai.OpenAIError as error:
                too_long = isinstance(error, openai.BadRequestError) and "context" in str(error.body).lower()
                if not too_long or len(history) <= 3:
                    return NoAnswer(describe_error(error)), []
                # Keep the task, its reply and the later half of the turns.
                history, cut = history[:2] + history[2 + 2 * (len(history) // 4) :], True

        reply, frame, tokens = choice.message.content or "", self._prompt.frame, _tokens_of(choice)
        step = replace(
            request.step(reply, frame=frame), prompt_cut=cut, reply_cut=choice.finish_reason == "length"
        )
        faults = _faults_of(step)
        if step.confidence is not None and not self._adaptations & {"no logprobs", "no top_logprobs"}:
            if (likeliest := read_likeliest_number(tokens, step, frame)) is None:
                faults.append("have logprobs that don't show the likeliest number, so the drawn one stands")
            else:
                step = replace(step, confidence=likeliest)
        signals = read_signals(tokens, step, frame, self._find_fields)
        asked = Context(history, cut=cut)
        return Answer(
            step, Turn((), (), ()), replace(asked, messages=(*history, reply)), signals, asked
        ), faults

    def _with_given_action(self, request: Request, action: str, history: tuple[str, ...]) -> Answer:
        """The action is written into the conversation with no call. Its number only shows a reply's format."""
        frame = self._prompt.frame
        reply = f"{frame.opening}{escape_tags(action)}{frame.closing}{CONF}50{END_CONF}"
        step = replace(request.step(reply, frame=frame), confidence=None)
        return Answer(step, Turn((), (), ()), replace(request.context, messages=(*history, reply)))

    def _report(self, step: Step, faults: list[str]) -> None:
        """Warn of each fault at its first reply, and again at its 10th, its 100th and so on."""
        self._counts.update(["replies", *faults])
        for fault in faults:
            if str(self._counts[fault]).rstrip("0") == "1":
                share = f"{self._counts[fault]} of the server's {self._counts['replies']} replies so far"
                log.warning(f"{share} {fault}. The latest: {step.reply!r:.200}")

    def _complete(self, history: tuple[str, ...], seed: int, tokens: int, greedy: bool = False) -> Any:
        adapted = self._adaptations
        options: dict[str, Any] = {
            "temperature": 0 if greedy else self._sampling.temperature,
            "top_p": 1,  # vLLM would otherwise apply the one in the model's generation config.
            "seed": seed,
        }
        options = {name: value for name, value in options.items() if f"no {name}" not in adapted}
        options["max_completion_tokens" if "max_completion_tokens" in adapted else "max_tokens"] = tokens
        if "no logprobs" not in adapted:
            options["logprobs"] = True
            if "no top_logprobs" not in adapted:
                options["top_logprobs"] = 5 if "top_logprobs=5" in adapted else _ALTERNATIVES
        # The API takes a tool's result only after a structured call, and our calls are text.
        messages: Any = to_api_messages(
            to_messages(history, [] if "no system role" in adapted else ["system"])
        )
        completion = self._client.chat.completions.create(model=self._model, messages=messages, **options)
        if not getattr(completion, "choices", None) or completion.choices[0].message is None:
            raise openai.OpenAIError("its response holds no reply.")
        if hasattr(completion, "foresay"):  # It would put its own prompt around ours.
            raise InputError(
                f"{self._client.base_url} is foresay serve, but it didn't list its agent. Try again."
            )
        return completion.choices[0]


def open_client(url: str) -> openai.OpenAI:
    """A client for the endpoint at `url`, with the key in FORESAY_API_KEY."""
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or "@" in parts.netloc or parts.query:
        raise InputError(
            f"A server is named by a plain address, such as http://localhost:8000/v1. A key goes in {KEY_VARIABLE}."
        )
    return openai.OpenAI(base_url=url, api_key=_key() or "none", max_retries=_RETRIES, timeout=_TIMEOUT)


def in_threads(
    call: Callable[[Request], Returned], requests: Sequence[Request], count: int
) -> Iterator[tuple[int, Returned]]:
    """Yield each request's index and result as it comes, with at most `count` calls in flight."""
    threads = ThreadPoolExecutor(count)
    try:
        pending = {threads.submit(call, request): index for index, request in enumerate(requests)}
        for future in as_completed(pending):
            yield pending[future], future.result()
    finally:
        threads.shutdown(wait=False, cancel_futures=True)


def describe_error(error: Exception) -> str:
    """A client's error, in a line that doesn't hold the key."""
    text = f"{type(error).__name__}: {_words_of(error)}"
    if isinstance(error, openai.AuthenticationError | openai.PermissionDeniedError):
        return "the key was refused."  # Such a message often quotes part of the key.
    return (text.replace(_key(), "[key]") if _key() else text)[:300]


def _key() -> str:
    return os.environ.get(KEY_VARIABLE, "").strip()


def _words_of(error: Exception) -> str:
    return f"{error} {getattr(error, 'body', None) or ''}".strip()


def _tokens_of(choice: Any) -> list[Any]:
    return (choice.logprobs and choice.logprobs.content) or []


def _faults_of(step: Step) -> list[str]:
    """A server writes freely, so its replies can go wrong in ways that constrained decoding rules out."""
    faults = []
    if not step.action:
        faults.append("have no action that can be read")
    elif step.admissible and step.action not in step.admissible:
        faults.append("name an action that is not admissible")
    if step.confidence is None:
        faults.append("have no confidence that can be read")
    if step.reply_cut:
        faults.append("were cut off. Raise sampling.reply_tokens or sampling.reasoning_tokens")
    return faults
