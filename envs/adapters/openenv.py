"""An environment that an OpenEnv server runs. Each episode is one session on the server's WebSocket."""

import json
import re
import time
from collections.abc import Mapping
from contextlib import ExitStack, closing, suppress
from typing import Any
from urllib.request import urlopen

from ...calls.parsing import parse_call
from ...calls.schemas import target
from ...common.digests import short_digest
from ...common.errors import InputError
from ..toolbox import finishing_tool
from .base import Adapter, Transition, import_extra

_CONNECT_SECONDS = 30
_FREEING_SECONDS = 3  # A server takes a moment to free the session that was just closed.
_MAX_MESSAGE_BYTES = 64 << 20
_SCALARS = ("string", "integer", "number", "boolean")
_ACT = "act"


class _Rejected(Exception):
    """The server found an action invalid, and did not run it."""


class OpenEnvClient(Adapter):
    """`url` is the server's. Any further option goes to its `reset`, beside the seed.

    The server's schema decides how the agent acts: with its MCP tools, with plain text if an action has one
    field to fill, and otherwise with one tool that takes an action's fields.
    """

    def __init__(self, url: str, **reset_options: Any) -> None:
        if not isinstance(url, str) or not (address := re.fullmatch(r"(?:http|ws)(s?://.+?)(?:/ws)?/?", url)):
            raise InputError(
                f"env.url can't be {url!r}. Give the server's address, such as http://localhost:8000."
            )
        self._address, self._reset_options = address[1], reset_options
        self._websockets = import_extra("websockets.sync.client", "openenv")
        self._session = ExitStack()
        self._field: str | None = None
        self._finish: dict[str, Any] | None = None
        self._choices: list[str] | None = None
        try:
            with urlopen(f"http{self._address}/schema", timeout=_CONNECT_SECONDS) as reply:
                action = json.load(reply)["action"]
            self._choose_actions(action)
        except InputError:
            raise
        except Exception as error:  # HTTP, JSON and the WebSocket each have error classes of their own.
            raise InputError(
                f"env.url: no OpenEnv server answers at {url} ({error!r}). Start it first."
            ) from error
        self.version = f"actions {short_digest(json.dumps([action, getattr(self, 'tools', None)]))}"

    def reset(self, *, seed: int) -> tuple[str, dict[str, Any]]:
        data = self._open_session("reset", {**self._reset_options, "seed": seed})
        # A server of tools has nowhere but the metadata to state its task.
        return _text_of(data["observation"]) or _text_of(
            data["observation"].get("metadata") or {}
        ), self._info(data)

    def step(self, action: str) -> Transition:
        if self._field:
            fields = {self._field: action}
        elif (call := parse_call(action)) is None:
            return "That is no call. Call one of the tools.", 0.0, False, False, {}
        elif self._finish is None:
            fields = call.arguments
        elif call.name == self._finish["name"]:
            return "", 0.0, True, False, {}
        else:
            fields = {"type": "call_tool", "tool_name": call.name, "arguments": call.arguments}
        try:
            data = self._exchange("step", fields)
        except _Rejected as error:
            return f"That action is not valid: {error}", 0.0, False, False, {"admissible": self._admissible}
        text = _tool_result(data["observation"]) if self._finish else _text_of(data["observation"])
        return text, data.get("reward") or 0.0, data.get("done", False), False, self._info(data)

    def final_reward(self) -> float:
        self.close()  # The server has only so many sessions.
        return 0.0

    def close(self) -> None:
        self._session.close()

    def _choose_actions(self, schema: dict[str, Any]) -> None:
        fields = {name: field for name, field in schema.get("properties", {}).items() if name != "metadata"}
        if not fields or "tool_name" in fields:
            with closing(self):
                tools = self._open_session("step", {"type": "list_tools"})["observation"]["tools"]
            self._finish = finishing_tool([tool["name"] for tool in tools])
            self.tools = [*tools, self._finish]
            return
        if len(fields) == 1:
            [(name, field)] = fields.items()
            field = target(field["$ref"], schema) if "$ref" in field else field
            if field.get("type") in _SCALARS:
                self._field, self.instructions = name, field.get("description", "")
                self._choices = [str(choice) for choice in field["enum"]] if "enum" in field else None
                return
        parameters = {key: schema[key] for key in ("type", "required", "$defs") if key in schema}
        self.tools = [
            {
                "name": _ACT,
                "description": "Take an action.",
                "parameters": parameters | {"properties": fields},
            }
        ]

    def _open_session(self, kind: str, data: Mapping[str, Any]) -> dict[str, Any]:
        """Connect, and exchange the first message."""
        deadline = time.monotonic() + _FREEING_SECONDS
        while True:
            self.close()
            connection = self._websockets.connect(
                f"ws{self._address}/ws",
                open_timeout=_CONNECT_SECONDS,
                max_size=_MAX_MESSAGE_BYTES,
                ping_timeout=None,
            )
            self._socket = self._session.enter_context(connection)
            try:
                return self._exchange(kind, data)
            except InputError:
                if time.monotonic() > deadline:
                    raise
                time.sleep(0.1)

    def _exchange(self, kind: str, data: Mapping[str, Any]) -> dict[str, Any]:
        from websockets.exceptions import ConnectionClosed

        # A full server says so and hangs up, perhaps before we have sent anything.
        with suppress(ConnectionClosed):
            self._socket.send(json.dumps({"type": kind, "data": data}))
        reply = json.loads(self._socket.recv())
        said = reply["data"]
        if reply["type"] != "error":
            return said
        if said.get("code") == "CAPACITY_REACHED":
            raise InputError(
                f"The OpenEnv server allows {said.get('max_sessions')} sessions at once, and each running episode "
                "needs one. Raise its max_concurrent_envs, or lower compute.batch_episodes to fit."
            )
        if said.get("code") == "VALIDATION_ERROR" and kind == "step":
            faults = (f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in said.get("errors", ()))
            raise _Rejected("; ".join(faults))
        raise RuntimeError(f"the OpenEnv server answered {said.get('code')}: {said.get('message')}")

    def _info(self, data: Mapping[str, Any]) -> dict[str, Any]:
        observation = data["observation"]
        legal = observation.get("legal_actions") if self._field else None
        self._admissible = [str(action) for action in legal] if legal else self._choices
        return {"admissible": self._admissible, "success": (observation.get("metadata") or {}).get("success")}


def _text_of(observation: Mapping[str, Any]) -> str:
    """Its one text, or a line for each field. The metadata is left out, since it may give the answer away."""
    shown = {
        name: value for name, value in observation.items() if name != "metadata" and value not in (None, "")
    }
    texts = {
        name: value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        for name, value in shown.items()
    }
    if len(shown) == 1 and isinstance(text := next(iter(shown.values())), str):
        return text
    return "\n".join(f"{name}: {text}" for name, text in texts.items())


def _tool_result(observation: Mapping[str, Any]) -> str:
    match observation:
        case {"error": {"message": str(message)}}:
            return f"Error: {message}"
        case {"result": {"content": [*parts]}}:
            return "\n".join(part.get("text", "") for part in parts)
        case {"result": result}:
            return result if isinstance(result, str) else json.dumps(result, ensure_ascii=False)
    return _text_of(observation)
