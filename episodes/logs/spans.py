"""OpenTelemetry GenAI spans as chats: a conversation or a trace is an episode, and a call to the model a step."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cache
from typing import Any

from ...common.errors import InputError
from ...common.json_files import Record, parse_json
from ...common.sources import Source
from .chat import Conversations
from .chat_text import since_last_reply
from .columns import ColumnNames, is_id

_INPUT, _OUTPUT = "gen_ai.input.messages", "gen_ai.output.messages"
_CONVERSATION = "gen_ai.conversation.id"
_MODEL_CALLS = ("chat", "generate_content", "text_completion")
_AGENT, _TOOL = "invoke_agent", "execute_tool"
# The ids in these namespaces of OpenTelemetry's own name no task or episode.
_CONVENTIONS = ("gen_ai.", "service.", "host.", "process.", "thread.", "container.", "cloud.", "k8s.", "os.")
_ERROR_CODES = (2, "STATUS_CODE_ERROR", "ERROR")


@dataclass(frozen=True, slots=True)
class _Span:
    trace_id: str
    parent_id: str | None
    start: float
    operation: str | None
    conversation_id: str | None
    error: str | None
    labels: Record  # The attributes that may name its task, its episode or its outcome.
    seen: list[Record]  # The messages that came in since the model's last reply.
    reply: Record | None


def holds_spans(record: Record) -> bool:
    """Whether it is a batch in OTLP's JSON, or one span as the Python SDK prints it."""
    context = record.get("context")
    return "resourceSpans" in record or (
        isinstance(context, dict) and {"trace_id", "span_id"} <= context.keys()
    )


def read_spans(source: Source, records: Iterator[tuple[int, Record]], names: ColumnNames) -> Conversations:
    @cache
    def is_label(attribute: str) -> bool:
        # An attribute called `success` often says only that a call returned, so the user has to name it.
        asked = attribute in (*names.given.values(), names.by)
        is_own_id = is_id(attribute) and not attribute.startswith(_CONVENTIONS)
        return asked or is_own_id or bool(names.matches("task_id", [attribute]))

    traces: dict[str, dict[str, _Span]] = defaultdict(dict)  # A span that was exported twice is kept once.
    for line, record in records:
        try:
            for span_id, fields, attributes in _spans_in(record):
                labels = {key: value for key, value in attributes.items() if is_label(key)}
                span = _span(fields, attributes, labels, source, line)
                traces[span.trace_id][span_id] = span
        except InputError:
            raise
        except (LookupError, TypeError, AttributeError, ValueError) as error:
            fix = "Export spans as OTLP JSON, or with the SDK's `to_json`."
            raise source.error(line, f"this is not a span that can be read ({error!r:.80}). {fix}") from None
    if not any(span.reply for trace in traces.values() for span in trace.values()):
        raise InputError(
            f"No span in {source.path} has {_OUTPUT}. Turn on the capture of message content in your instrumentation."
        )
    episodes, left_out = _episodes(traces)
    notes = [f"Calls to a model by a tool or outside the agent, which are not steps: {left_out:,}."]
    source = Source(source.path, "episode")
    source.names.update(enumerate(episodes, start=1))
    chats = (
        (number, _as_chat(name, episodes[name], names, source, number))
        for number, name in source.names.items()
    )
    return Conversations(source, chats, notes if left_out else [])


def _spans_in(record: Record) -> Iterator[tuple[str, Record, Record]]:
    """Each span's id, the fields that place it, and its attributes with those of its resource and events."""
    if "resourceSpans" not in record:
        attributes = {}
        for part in (record.get("resource") or {}, *(record.get("events") or []), record):
            attributes |= part.get("attributes") or {}
        status = record.get("status") or {}
        fields = {
            "trace_id": _hex(record["context"]["trace_id"]),
            "parent_id": _hex(record.get("parent_id") or ""),
            "start": datetime.fromisoformat(record["start_time"]).timestamp(),
            "error": _error(status.get("status_code"), status.get("description")),
        }
        yield _hex(record["context"]["span_id"]), fields, attributes
        return
    for batch in record["resourceSpans"]:
        for span in (span for scope in batch.get("scopeSpans", []) for span in scope.get("spans", [])):
            attributes = {}
            for part in (batch.get("resource", {}), *span.get("events", []), span):
                attributes |= _key_values(part.get("attributes", []))
            status = span.get("status", {})
            fields = {
                "trace_id": _hex(span["traceId"]),
                "parent_id": _hex(span.get("parentSpanId") or ""),
                "start": int(span["startTimeUnixNano"]),
                "error": _error(status.get("code"), status.get("message")),
            }
            yield _hex(span["spanId"]), fields, attributes


def _hex(identifier: str) -> str:
    return identifier.lower().removeprefix("0x")


def _error(code: Any, message: Any) -> str | None:
    return str(message or "The span ended with an error.") if code in _ERROR_CODES else None


def _key_values(pairs: list[Record]) -> Record:
    return {pair["key"]: _any_value(pair.get("value", {})) for pair in pairs}


def _any_value(value: Record) -> Any:
    """OTLP wraps each value in an object that names its type, and writes whole numbers as text."""
    match value:
        case {"kvlistValue": inner}:
            return _key_values(inner.get("values", []))
        case {"arrayValue": inner}:
            return [_any_value(each) for each in inner.get("values", [])]
        case {"intValue": digits}:
            return int(digits)
    return next(iter(value.values()), None)


def _span(fields: Record, attributes: Record, labels: Record, source: Source, line: int) -> _Span:
    given, replies = (_messages(attributes, key, source, line) for key in (_INPUT, _OUTPUT))
    operation = attributes.get("gen_ai.operation.name")
    if len(replies) > 1 and operation in _MODEL_CALLS:
        raise source.error(
            line, "a call has several choices, and which was used can't be told. Keep that one."
        )
    conversation_id = attributes.get(_CONVERSATION)
    model = attributes.get("gen_ai.response.model") or attributes.get("gen_ai.request.model")
    return _Span(
        operation=operation,
        conversation_id=None if conversation_id is None else str(conversation_id),
        labels=labels | ({"model": model} if replies else {}),
        seen=since_last_reply(given),
        reply=replies[-1] | {"role": "assistant"} if replies else None,
        **fields,
    )


def _messages(attributes: Record, key: str, source: Source, line: int) -> list[Record]:
    messages = attributes.get(key) or []
    if isinstance(messages, str):
        try:
            messages = parse_json(messages, source.path)
        except InputError:
            cause = f"{key} is not whole JSON. If it was cut short, raise the limit on an attribute's length."
            raise source.error(line, cause) from None
    return [
        {
            "role": each["role"],
            "content": list(map(_block, each["parts"])),
            "finish_reason": each.get("finish_reason"),
        }
        for each in messages
    ]


def _block(part: Record) -> Any:
    match part["type"]:
        case "text":
            return part["content"]
        case "tool_call":
            return {"name": part["name"], "arguments": part.get("arguments") or {}}
        case "tool_call_response":
            response = part.get("response", part.get("result"))  # Early versions called it `result`.
            return {"type": "tool_result", "content": response if isinstance(response, list) else [response]}
    return part


def _episodes(traces: dict[str, dict[str, _Span]]) -> tuple[dict[str, list[_Span]], int]:
    """The calls of each episode, by its id, and how many calls were not the agent's."""
    episodes: dict[str, list[_Span]] = defaultdict(list)
    left_out = 0
    for trace_id, trace in traces.items():
        calls, others = _agents_calls(trace)
        left_out += others
        named = {span.conversation_id for span in trace.values()} - {None}
        for call, above in calls:
            nearest = (span.conversation_id for span in (call, *above) if span.conversation_id)
            conversation_id = next(nearest, next(iter(named)) if len(named) == 1 else None)
            labels = {key: value for span in (*reversed(above), call) for key, value in span.labels.items()}
            episodes[conversation_id or trace_id].append(replace(call, labels=labels))
    return episodes, left_out


def _agents_calls(trace: dict[str, _Span]) -> tuple[list[tuple[_Span, list[_Span]]], int]:
    """The calls that are steps, each with the spans above it, and how many other calls there are."""
    # Two layers of instrumentation may record one call, one span inside the other.
    calls = [
        (span, above)
        for span, above in _spans_where(trace, lambda span: span.operation in _MODEL_CALLS)
        if all(each.operation not in _MODEL_CALLS for each in above)
    ]
    # Any other span with a reply is a call, unless it only wraps calls. A remote agent's is one such.
    others = _spans_where(trace, _may_be_a_call)
    wrappers = {id(each) for _, above in (*calls, *others) for each in above}
    calls += [
        (span, above)
        for span, above in others
        if id(span) not in wrappers and all(each.operation not in _MODEL_CALLS for each in above)
    ]
    own = [(span, above) for span, above in calls if all(each.operation != _TOOL for each in above)]
    in_agent = [
        (span, above) for span, above in own if any(each.operation == _AGENT for each in (span, *above))
    ]
    return in_agent or own, len(calls) - len(in_agent or own)


def _may_be_a_call(span: _Span) -> bool:
    """Instrumentations may name operations of their own. An agent that failed at once is a call that failed."""
    has_ended = span.reply or (span.error and span.operation == _AGENT)
    return bool(has_ended) and span.operation not in (*_MODEL_CALLS, _TOOL)


def _spans_where(trace: dict[str, _Span], wanted: Callable[[_Span], bool]) -> list[tuple[_Span, list[_Span]]]:
    return [(span, _above(span, trace)) for span in trace.values() if wanted(span)]


def _above(span: _Span, trace: dict[str, _Span]) -> list[_Span]:
    """Its parent, that span's parent, and so on."""
    above: dict[str, _Span] = {}
    while span.parent_id in trace and span.parent_id not in above:
        parent_id = span.parent_id
        span = above[parent_id] = trace[parent_id]
    return list(above.values())


def _as_chat(episode_id: str, calls: list[_Span], names: ColumnNames, source: Source, number: int) -> Record:
    calls = sorted(calls, key=lambda call: call.start)
    labels, messages = {}, []
    for call in calls:
        for key, value in call.labels.items():
            if labels.get(key, value) != value and (
                key in names.given.values() or names.matches("task_id", [key])
            ):
                raise source.error(
                    number,
                    f"its calls differ in {key!r}. Give each episode a trace or a {_CONVERSATION} of its own.",
                )
        labels |= call.labels
        if call.reply or not call.error:  # A call that failed is no step, and its retry has the same input.
            messages += [*call.seen, call.reply or {"role": "assistant"}]
    trace_ids = {call.trace_id for call in calls}
    if episode_id not in trace_ids:
        labels |= dict.fromkeys(("conversation_id", _CONVERSATION), episode_id)
    if len(trace_ids) == 1:
        labels["trace_id"] = calls[0].trace_id
    return labels | {"id": episode_id, "messages": messages, "error": calls[-1].error}
