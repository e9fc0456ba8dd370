"""OpenAI's chat completions as an episode: messages are its observations, and the assistant's its replies."""

import json
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Any, Literal
from uuid import uuid4

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from ..common.errors import InputError
from ..episodes.messages import decode_messages, encode_messages, join_messages
from ..episodes.records import Step

MAX_ACTIONS, MAX_ACTION_LENGTH = 4096, 4096  # Of one list of admissible actions, and in characters.
# Options that change nothing here. A reply's length is training's, since a shorter one would lose its number.
_IGNORED = {"model", "max_tokens", "max_completion_tokens", "user", "metadata", "store"}
# Options that are taken only at the value at which they do nothing.
_NEUTRAL = {"n": 1, "top_p": 1, "frequency_penalty": 0, "presence_penalty": 0, "logprobs": False, "stop": []}

_Action = Annotated[str, Field(max_length=MAX_ACTION_LENGTH)]


class _ChatMessage(BaseModel):
    """Other keys are ignored, since a client may send back all that a response's message held."""

    role: Literal["system", "developer", "user", "tool", "assistant"]
    content: str | list[dict[str, Any]] | None = None
    name: str | None = None
    admissible: Annotated[list[_Action], Field(max_length=MAX_ACTIONS)] | None = None
    action: str | None = None
    token_ids: list[int] | None = None
    played_by: str | None = None


class _StreamOptions(BaseModel):
    include_usage: bool = False


class _Body(BaseModel):
    model_config = ConfigDict(extra="allow", allow_inf_nan=False)

    messages: list[_ChatMessage]
    temperature: float | None = None
    seed: int | None = None
    stream: bool | None = None
    stream_options: _StreamOptions | None = None


@dataclass(frozen=True)
class PastTurn:
    """An observation, and the assistant's message after it."""

    observation: str
    admissible: tuple[str, ...] | None
    reply: str
    action: str | None = None  # The action that ran, where the client says that it was not the reply's.
    token_ids: tuple[int, ...] = ()  # What later turns read of the reply, if the client sent that back.
    played_by: str = ""  # The stronger agent that wrote it, if one did.


@dataclass(frozen=True)
class ChatRequest:
    past: tuple[PastTurn, ...]
    observation: str
    admissible: tuple[str, ...] | None
    temperature: float | None = None
    seed: int | None = None
    stream: bool = False
    stream_usage: bool = False


@dataclass(frozen=True)
class ChatReply:
    turn: PastTurn  # As the client's next request will hold it.
    step: Step
    handoff: bool
    prompt_tokens: int
    cached_tokens: int  # Those of the prompt that a kept conversation had read.


def parse_request(body: bytes) -> ChatRequest:
    """Raises an `InputError` for whatever can't be served as it is asked."""
    try:
        asked = _Body.model_validate_json(body)
    except ValidationError as error:
        fault = error.errors()[0]
        raise InputError(f"{'.'.join(map(str, fault['loc'])) or 'The body'}: {fault['msg']}.") from None
    for name, value in (asked.model_extra or {}).items():
        _check_option(name, value)

    past, unanswered = [], []
    for message in asked.messages:
        if message.role == "assistant":
            past.append(_past_turn(unanswered, message))
            unanswered = []
        else:
            unanswered.append(message)
    return ChatRequest(
        tuple(past),
        *_observed(unanswered),
        temperature=asked.temperature,
        seed=asked.seed,
        stream=bool(asked.stream),
        stream_usage=bool(asked.stream_options and asked.stream_options.include_usage),
    )


def _check_option(name: str, value: Any) -> None:
    if value is None or name in _IGNORED or (name in _NEUTRAL and value == _NEUTRAL[name]):
        return
    if name == "admissible":
        raise InputError(
            "`admissible` goes in the message that it belongs to, beside `content`, and stays there in later "
            "requests. Earlier lists are a part of the prompt."
        )
    raise InputError(
        f"{name!r:.60} is not supported: the confidence holds only under training's decoding. Leave it out."
    )


def _observed(messages: list[_ChatMessage]) -> tuple[str, tuple[str, ...] | None]:
    """The observation that these messages make up, and its admissible actions."""
    if not messages:
        raise InputError("messages: an observation must come before each assistant message, and come last.")
    plain = [
        {
            "role": "system" if each.role == "developer" else each.role,
            "content": each.content,
            "name": each.name,
        }
        for each in messages
    ]
    lists = [tuple(each.admissible) for each in messages if each.admissible is not None]
    return join_messages(decode_messages(encode_messages(plain))), lists[-1] if lists else None


def _past_turn(observed: list[_ChatMessage], message: _ChatMessage) -> PastTurn:
    reply = message.content
    if isinstance(reply, list) and all(isinstance(part.get("text"), str) for part in reply):
        reply = "".join(part["text"] for part in reply)
    if not isinstance(reply, str) and message.action is None:
        raise InputError(
            "messages: an assistant message needs its `content` as text, or the `action` that ran."
        )
    return PastTurn(
        *_observed(observed),
        reply if isinstance(reply, str) else "",
        message.action,
        tuple(message.token_ids or ()),
        message.played_by or "",
    )


def completion(reply: ChatReply, model: str) -> dict[str, Any]:
    """The response to a request that doesn't stream."""
    choice = {
        "index": 0,
        "message": _message(reply),
        "logprobs": None,
        "finish_reason": _finish_reason(reply),
    }
    return _header("chat.completion", model) | {"choices": [choice], "usage": _usage(reply), **_extras(reply)}


def events(reply: ChatReply, model: str, with_usage: bool) -> Iterator[str]:
    """The response as server-sent events. The reply comes whole, so that no action is seen before its verdict."""
    header = _header("chat.completion.chunk", model) | _extras(reply)
    chunks: list[dict[str, Any]] = [
        {"choices": [{"index": 0, "delta": _message(reply), "finish_reason": None}]},
        {"choices": [{"index": 0, "delta": {}, "finish_reason": _finish_reason(reply)}]},
    ]
    if with_usage:
        chunks.append({"choices": [], "usage": _usage(reply)})
    for chunk in chunks:
        yield f"data: {json.dumps(header | chunk)}\n\n"
    yield "data: [DONE]\n\n"


def _header(kind: str, model: str) -> dict[str, Any]:
    return {"id": f"chatcmpl-{uuid4().hex}", "object": kind, "created": int(time.time()), "model": model}


def _message(reply: ChatReply) -> dict[str, Any]:
    turn = reply.turn
    own = {"played_by": turn.played_by} if turn.played_by else {"token_ids": turn.token_ids}
    return {"role": "assistant", "content": turn.reply, **own}


def _finish_reason(reply: ChatReply) -> str:
    return "length" if reply.step.reply_cut else "stop"


def _usage(reply: ChatReply) -> dict[str, Any]:
    return {
        "prompt_tokens": reply.prompt_tokens,
        "completion_tokens": len(reply.step.tokens),
        "total_tokens": reply.prompt_tokens + len(reply.step.tokens),
        "prompt_tokens_details": {"cached_tokens": reply.cached_tokens},
    }


def _extras(reply: ChatReply) -> dict[str, Any]:
    step = reply.step
    return {
        "foresay": {
            "action": step.action,
            "confidence": step.confidence,
            "handoff": reply.handoff,
            "scores": dict(step.scores),
            "played_by": reply.turn.played_by or None,
            "refused_action": getattr(step, "refused_action", None),
            "tokens": step.tokens,
            "prompt_cut": step.prompt_cut,
            "reply_cut": step.reply_cut,
        }
    }
