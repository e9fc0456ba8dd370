"""Logged calls to OpenAI's and Anthropic's APIs as chats. Calls that carry on one conversation are joined."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from ...common.digests import short_digest
from ...common.json_files import Record
from ...common.sources import Source
from .chat import MESSAGES, Conversations
from .chat_text import as_messages, joined_reply, message_text, role_of, since_last_reply
from .columns import ColumnNames, plain_name

_PARTS = {"request", "response", "result", "input", "output", "metadata", "error", *MESSAGES}
# These keys of a response vary from call to call, and would be taken for something that might name a task.
_API_KEYS = {
    "created",
    "created_at",
    "completed_at",
    "status",
    "stop_reason",
    "service_tier",
    "system_fingerprint",
}
_EPISODE_IDS = ("conversationid", "sessionid", "episodeid", "trajectoryid")


@dataclass(frozen=True)
class _Call:
    labels: Record  # The user's own keys, and the response's id and model.
    given: list[Record]
    reply: Record | None
    error: str | None
    previous_id: str | None


@dataclass
class _Thread:
    line: int
    labels: Record = field(default_factory=dict)
    messages: list[Record] = field(default_factory=list)
    error: str | None = None
    response_ids: set[str] = field(default_factory=set)
    ends: tuple[tuple, ...] = ()  # What the next call may know it by.


def is_call(record: Record) -> bool:
    match record:
        case {"steps": list()}:
            return False
        case {"response": response} if _is_response(response):
            return True
        case _ if isinstance(next((record[key] for key in MESSAGES if key in record), None), list):
            return False  # It is a plain chat.
        case {"input": [{"role": _} | {"type": _}, *_]} | {"output": [{"type": _}, *_]}:
            return True
        case {"request": {"messages": _} | {"input": _}}:
            return True
        case {"custom_id": _, "result": {"type": _}} | {"custom_id": _, "response": {"body": _} | None}:
            return True
    return _is_response(record)


def read_calls(source: Source, records: Iterator[tuple[int, Record]], names: ColumnNames) -> Conversations:
    """A call carries on the one that it names, the one with its episode's id, or the one that it quotes whole."""
    threads: list[_Thread] = []
    waiting: dict[tuple, dict[int, _Thread]] = defaultdict(dict)  # Under each of their `ends`, by line.
    identity = cache(lambda keys: _identifying_keys(keys, names))
    for line, record in records:
        call = _call(record, source, line)
        if call.reply is None and call.error is None:  # It is a whole conversation, with no response apart.
            threads.append(_Thread(line, call.labels, call.given))
            continue
        task, episode = ([str(call.labels[key]) for key in keys] for keys in identity(tuple(call.labels)))
        news = since_last_reply(call.given)
        history = call.given[: len(call.given) - len(news)]
        follows = ("response", call.previous_id) if call.previous_id else _end(task, episode, history)
        if thread := next(reversed(waiting.get(follows, {}).values()), None):
            for end in thread.ends:
                del waiting[end][thread.line]
            _refuse_a_clash(thread, call, source, line, names)
        elif call.previous_id:
            raise source.error(
                line,
                f"this call follows {call.previous_id!r}, which is not earlier in the file or was followed already. "
                "Keep one unbroken line of calls for each episode, oldest first.",
            )
        else:
            threads.append(thread := _Thread(line, messages=history, ends=(follows,) if episode else ()))
        thread.labels |= call.labels
        thread.error = call.error
        if call.reply:  # A call that failed is no step, and its retry follows the same call as it did.
            response_id = call.labels.get("response_id")
            thread.messages += [*news, call.reply]
            thread.response_ids.add(str(response_id))
            thread.ends = (_end(task, episode, [*call.given, call.reply]), ("response", str(response_id)))
        for end in thread.ends:
            waiting[end][thread.line] = thread
    chats = ((each.line, each.labels | {"messages": each.messages, "error": each.error}) for each in threads)
    return Conversations(source, chats)


def _end(task: list[str], episode: list[str], said: list[Record]) -> tuple[str, ...]:
    """A conversation is known by its episode's id, or else by all that was said in it."""
    if episode:
        return ("episode", *task, *episode)
    return ("said", *task, short_digest(*(f"{role_of(each)}\0{message_text(each)}\0" for each in said)))


def _identifying_keys(keys: tuple[str, ...], names: ColumnNames) -> tuple[list[str], list[str]]:
    """Of a call's keys, those that name its group and task, and those that name its episode within that task."""
    task, attempt = ([keys[index] for index in names.matches(ours, keys)] for ours in ("task_id", "attempt"))
    group = [key for key in keys if key == names.by]
    own_ids = [key for key in keys if plain_name(key) in _EPISODE_IDS]
    # Without a task, attempt 0 names no one episode.
    return sorted(group + task), sorted({*own_ids, *(attempt if task else [])})


def _refuse_a_clash(thread: _Thread, call: _Call, source: Source, line: int, names: ColumnNames) -> None:
    episode = f"the episode that begins at {source.unit} {thread.line}"
    if isinstance(response_id := call.labels.get("response_id"), str) and response_id in thread.response_ids:
        raise source.error(line, f"{episode} has the response {response_id!r} already. Remove one.")
    for key in () if names.joined else (names.given.get("success", "success"), "reward"):
        if key in call.labels and thread.labels.get(key, call.labels[key]) != call.labels[key]:
            raise source.error(line, f"{episode} has another {key!r}. Give it once, or use --outcomes FILE.")


def _is_response(value: Any) -> bool:
    match value:
        case {"object": "response" | "chat.completion"} | {"type": "message", "role": "assistant"}:
            return True
    return False


def _call(record: Record, source: Source, line: int) -> _Call:
    request = record["request"] if isinstance(record.get("request"), dict) else record
    match record:
        case {"response": {"body": dict(response)}} | {"result": {"message": dict(response)}}:
            pass  # It is a line of a batch's results.
        case {"response": dict(response)}:
            pass
        case {"result": {"type": kind} as result} if kind != "succeeded":
            response = {"error": result.get("error") or kind}
        case _:
            response = record
    labels = {}
    for part in (request, response):
        labels |= part["metadata"] if isinstance(part.get("metadata"), dict) else {}
        labels |= {"model": part.get("model")} if part.get("model") else {}
        match part.get("conversation"):
            case str(conversation_id) | {"id": str(conversation_id)}:
                labels["conversation_id"] = conversation_id
    if _is_response(response) and response.get("id"):
        labels |= dict.fromkeys(("id", "response_id"), str(response["id"]))
    own_keys = record.keys() - _PARTS - _API_KEYS - {"previous_response_id"}
    labels |= {key: record[key] for key in sorted(own_keys) if record[key] is not None}
    given = next((request[key] for key in ("input", *MESSAGES[:-1]) if request.get(key) is not None), [])
    if isinstance(given, str):
        given = [{"role": "user", "content": given}]
    error = response.get("error") or record.get("error")
    if isinstance(error, dict):
        error = error.get("message", error)
    previous_id = response.get("previous_response_id") or request.get("previous_response_id")
    given, reply = as_messages(given, source, line), _reply(response, source, line)
    if (
        reply
        and given
        and role_of(given[-1]) == "assistant"
        and message_text(given[-1]) == message_text(reply)
    ):
        given = given[:-1]  # The messages were logged after the reply had been added to them.
    if reply is None and not error and (response is not record or _is_response(record)):
        error = "The call gave no reply."
    return _Call(
        labels, given, reply, str(error) if error else None, str(previous_id) if previous_id else None
    )


def _reply(response: Record, source: Source, line: int) -> Record | None:
    match response:
        case {"choices": [{"message": dict(message)} as choice]}:
            return message | {"role": "assistant", "finish_reason": choice.get("finish_reason")}
        case {"choices": [_, _, *_]}:
            raise source.error(
                line, "the call has several choices, and which was used can't be told. Keep that one."
            )
        case {"type": "message", "role": "assistant"}:
            return {key: response.get(key) for key in ("role", "content", "stop_reason")}
        case {"output": [_, *_] as items}:
            # Between the items of one response there may be the results of the server's own tools.
            own = [each for each in as_messages(items, source, line) if role_of(each) == "assistant"]
            details = response.get("incomplete_details")
            return joined_reply(own) | {
                "stop_reason": details.get("reason") if isinstance(details, dict) else None
            }
    return None
