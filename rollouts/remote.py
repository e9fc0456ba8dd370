"""Playing through `foresay serve`, which builds the prompt and decodes as training did."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from ..common.errors import InputError
from ..episodes.messages import decode_messages
from ..episodes.records import Provenance, Step
from ..policy.decoding.chat import Context
from ..policy.exchange import Answer, Answerer, NoAnswer, Request
from ..policy.policy import Policy
from ..policy.server import KEY_VARIABLE, ServerPolicy, describe_error, in_threads, open_client, openai
from ..policy.settings import SamplingSettings
from .escalation import NO_TURN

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
        return in_threads(self._answer, requests, self._concurrency)

    def _answer(self, request: Request) -> Answer | NoAnswer:
        blank = request.step("")
        messages = [*getattr(request.context, "sent", ()), *map(asdict, decode_messages(request.observation))]
        messages[-1]["admissible"] = blank.admissible
        if request.action is not None:
            given = {"role": "assistant", "action": request.action}
            return Answer(
                replace(blank, action=request.action), NO_TURN, _Transcript(sent=(*messages, given))
            )

        body = {"model": self._model, "messages": messages, "seed": int(request.rng.integers(2**31))}
        if self._greedy or request.greedy:
            body["temperature"] = 0
        try:
            # `chat.completions.create` would check every message against its types, which costs more than the call.
            completion = self._client.post("/chat/completions", body=body, cast_to=object)
        except openai.OpenAIError as error:
            # A refusal would recur, and counting it as an outage would leave out just the episodes that cause it.
            if isinstance(error, openai.APIStatusError) and error.status_code < 500:
                raise InputError(
                    f"{self._client.base_url} refused a request: {describe_error(error)}"
                ) from None
            return NoAnswer(describe_error(error))
        message = completion["choices"][0]["message"]
        step = _step(blank, message["content"], completion["foresay"])
        return Answer(step, NO_TURN, _Transcript(sent=(*messages, message)))


def _step(blank: Step, reply: str, served: dict[str, Any]) -> Step:
    copied = {name: served[name] for name in ("action", "confidence", "prompt_cut", "reply_cut")}
    step = replace(blank, reply=reply, tokens=tuple(served["tokens"]), **copied)
    if served["played_by"]:
        marks = {name: served[name] for name in ("played_by", "refused_action")}
        return replace(step, **marks)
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
    return ServerPolicy(url, model or models[0]["id"], first.prompt, first.sampling, concurrency)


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
