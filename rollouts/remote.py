"""Playing through `foresay serve`, which builds the prompt and decodes as training did."""

import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import asdict, dataclass, replace
from typing import Any
from urllib.parse import urlsplit

from ..common.errors import InputError
from ..episodes.messages import decode_messages
from ..episodes.records import Provenance, Step
from ..episodes.reply import CONF, END_CONF
from ..episodes.turns import Turn
from ..policy.decoding.chat import Context
from ..policy.decoding.markers import escape_tags
from ..policy.decoding.prompt import Prompt
from ..policy.exchange import Answer, Answerer, NoAnswer, Request
from ..policy.policy import Policy
from ..policy.server import KEY_VARIABLE, ServerPolicy, openai
from ..policy.settings import SamplingSettings
from .escalation import EscalatedStep, answer_by_key

_NO_TURN = Turn((), (), ())
_LISTING_TIMEOUT = 60.0


@dataclass(frozen=True)
class _Transcript(Context):
    """The conversation as the server takes it."""

    sent: tuple[dict[str, Any], ...] = ()


class ServedAgent:
    """The agent behind a `foresay serve` endpoint.

    Args:
        client: The endpoint's client.
        listed: The agent's entry in the endpoint's list of models.
        concurrency: The most requests that are in flight at once.
        greedy: Ask for the likeliest actions, whatever temperature the server plays at.
    """

    def __init__(self, client: Any, listed: dict[str, Any], concurrency: int, greedy: bool = False) -> None:
        self._client, self._model, self._concurrency, self._greedy = client, listed["id"], concurrency, greedy
        self._provenance = Provenance(**listed["foresay"]["provenance"])
        if greedy:
            self._provenance = replace(
                self._provenance, sampling={**self._provenance.sampling, "temperature": 0.0}
            )

    def provenance(self, env: str = "", split: str = "") -> Provenance:
        """The served agent's own, so that a gate fitted on local episodes holds here too."""
        return replace(self._provenance, env=env, split=split)

    def answer(self, requests: Sequence[Request]) -> Iterator[tuple[int, Answer | NoAnswer]]:
        threads = ThreadPoolExecutor(self._concurrency)
        try:
            pending = {threads.submit(self._answer, request): index for index, request in enumerate(requests)}
            for future in as_completed(pending):
                yield pending[future], future.result()
        finally:
            threads.shutdown(wait=False, cancel_futures=True)

    def _answer(self, request: Request) -> Answer | NoAnswer:
        blank = request.step("")
        messages = [*getattr(request.context, "sent", ()), *map(asdict, decode_messages(request.observation))]
        messages[-1]["admissible"] = blank.admissible
        if request.action is not None:
            given = {"role": "assistant", "action": request.action}
            return Answer(
                replace(blank, action=request.action), _NO_TURN, _Transcript(sent=(*messages, given))
            )

        body = {"model": self._model, "messages": messages, "seed": int(request.rng.integers(2**31))}
        if self._greedy or request.greedy:
            body["temperature"] = 0
        try:
            # `chat.completions.create` would check every message against its types, which costs more than the call.
            completion = self._client.post("/chat/completions", body=body, cast_to=object)
        except openai.APIStatusError as error:
            if error.status_code < 500:  # The request is at fault, so it would be wrong to count an outage.
                raise InputError(f"{self._client.base_url} refused a request: {error.message}") from None
            return NoAnswer(f"{type(error).__name__}: {error}")
        except openai.OpenAIError as error:
            return NoAnswer(f"{type(error).__name__}: {error}")
        message = completion["choices"][0]["message"]
        step = _step(blank, message["content"], completion["foresay"])
        return Answer(step, _NO_TURN, _Transcript(sent=(*messages, message)))


def _step(blank: Step, reply: str, served: dict[str, Any]) -> Step:
    copied = {name: served[name] for name in ("action", "confidence", "prompt_cut", "reply_cut")}
    step = replace(blank, reply=reply, tokens=tuple(served["tokens"]), **copied)
    if served["played_by"]:
        marks = {name: served[name] for name in ("played_by", "refused_action")}
        return EscalatedStep(**vars(step) | marks)
    return step


def connect_served(
    url: str, max_steps: int, sampling: SamplingSettings, concurrency: int
) -> ServedAgent | None:
    """The agent at `url`, or None if that is another kind of server. It must play by these settings, or greedily."""
    client = open_client(url)
    if (listed := _served_agent(_list_models(client), url, max_steps)) is None:
        return None
    theirs, greedy = listed["foresay"]["provenance"]["sampling"], sampling.temperature == 0
    for name, ours in sampling.model_dump(exclude={"temperature"} if greedy else None).items():
        if theirs.get(name) != ours:
            raise InputError(
                f"{url} plays with sampling.{name}={theirs.get(name)!r}, and the settings say {ours!r}. "
                "Name the run that it serves, and give --set what the server was given."
            )
    return ServedAgent(client, listed, concurrency, greedy)


def connect_stronger(url: str, model: str | None, first: Policy, concurrency: int) -> Answerer:
    """The agent at `url`, to escalate to. Any server but `foresay serve` gets the first agent's prompt."""
    client = open_client(url)
    models = _list_models(client)
    if listed := _served_agent(models, url, first.prompt.max_steps):
        return ServedAgent(client, listed, concurrency)
    if model is None and len(models) != 1:
        raise InputError(
            f"--escalate: {url} lists {len(models)} models. Name one with --escalate-model, and check the "
            f"address and {KEY_VARIABLE}."
        )
    return _TakesActions(
        ServerPolicy(url, model or models[0]["id"], first.prompt, first.sampling, concurrency), first.prompt
    )


@dataclass(frozen=True)
class _TakesActions:
    """Someone else's server, with a request's given `action` written into its conversation."""

    server: ServerPolicy
    prompt: Prompt

    def provenance(self, env: str = "", split: str = "") -> Provenance:
        return self.server.provenance(env, split)

    def answer(self, requests: Sequence[Request]) -> Iterator[tuple[int, Answer | NoAnswer]]:
        frame = self.prompt.frame
        for index, request in enumerate(requests):
            if request.action is not None:
                earlier = request.context.messages
                message = self.prompt.message(
                    request.observation, request.admissible, request.steps_left, not earlier
                )
                reply = f"{frame.opening}{escape_tags(request.action)}{frame.closing}{CONF}50{END_CONF}"
                yield (
                    index,
                    Answer(request.step(reply, frame=frame), _NO_TURN, Context((*earlier, message, reply))),
                )
        yield from answer_by_key(
            self.server, {i: each for i, each in enumerate(requests) if each.action is None}
        )


def open_client(url: str) -> Any:
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or "@" in parts.netloc or parts.query:
        raise InputError(
            f"--server takes a plain address, such as http://localhost:8000/v1. A key goes in {KEY_VARIABLE}."
        )
    key = os.environ.get(KEY_VARIABLE, "").strip()
    return openai.OpenAI(base_url=url, api_key=key or "none", max_retries=4, timeout=300)


def _list_models(client: Any) -> list[dict[str, Any]]:
    """Empty for a server that gives no list. If it is down or refuses the key, the first chat request says so."""
    try:
        listing = client.with_options(max_retries=0, timeout=_LISTING_TIMEOUT).get("/models", cast_to=object)
        return [entry for entry in listing["data"] if "id" in entry]
    except (openai.OpenAIError, LookupError, TypeError, ValueError):
        return []


def _served_agent(models: Sequence[dict[str, Any]], url: str, max_steps: int) -> dict[str, Any] | None:
    listed = next((entry for entry in models if "foresay" in entry), None)
    if listed and (theirs := listed["foresay"]["max_steps"]) != max_steps:
        raise InputError(
            f"{url} serves an agent that counts down from {theirs} steps, and these episodes have {max_steps}. "
            "Serve a run that was trained with the same env.max_steps."
        )
    return listed
