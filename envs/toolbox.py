"""An environment's own tools, offered in the form that a policy hands on to its model's chat template."""

import json
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import asdict
from typing import Any

from ..calls.parsing import parse_call
from ..calls.tools import Tool
from ..episodes.messages import Message, decode_messages, encode_messages

HOW_TO_CALL = 'Call a tool: {"name": NAME, "arguments": {...}}.'


def tools_line(tools: Iterable[Tool]) -> str:
    """What opens the first observation of an environment that offers tools."""
    return f"<tools>{json.dumps([tool.as_openai() for tool in tools], ensure_ascii=False)}</tools>\n"


def finishing_tool(taken: Container[str]) -> dict[str, Any]:
    """A tool that ends the episode. Where every reply is held to be a call, the agent has no other way to stop."""
    answer = {"type": "string", "description": "Your final answer, if the task asks for one."}
    return {
        "name": "finish_episode" if "finish" in taken else "finish",
        "description": "End the episode, once the task is done.",
        "parameters": {"type": "object", "properties": {"answer": answer}},
    }


class Toolbox:
    """Tools from their schemas, in OpenAI's, Anthropic's or MCP's form."""

    def __init__(self, schemas: Sequence[Any]) -> None:
        self._line = tools_line(map(Tool.of, schemas))

    @staticmethod
    def accepts(value: Any) -> bool:
        """Whether an environment's `tools` attribute is a list of schemas, and not something of its own."""
        if not isinstance(value, list | tuple) or not value:
            return False
        return all(isinstance(each, Mapping) and ("name" in each or "function" in each) for each in value)

    def offer(self, observation: str) -> str:
        """The first observation, with the tools at the head of its text or of its first user message."""
        messages = decode_messages(observation)
        if messages == (Message("user", observation),):
            return self._line + observation
        fields = [asdict(message) for message in messages]
        first = next((each for each in fields if each["role"] == "user"), fields[0])
        first["content"] = self._line + first["content"]
        return encode_messages(fields)

    def as_result(self, action: str, observation: str) -> str | list[dict[str, str]]:
        """The observation as the result of the action, if that was a call."""
        if (call := parse_call(action)) is None:
            return observation
        return [{"role": "tool", "name": call.name, "content": observation}]
