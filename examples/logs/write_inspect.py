"""Has Inspect write `sums.eval` and `sums.json`, with a scripted mock model. It needs `inspect-ai`.

There are four sums and two epochs. One sum breaks its solver, and one reply runs out of tokens.
"""

from tempfile import TemporaryDirectory
from typing import Any

import inspect_ai
from inspect_ai.dataset import Sample
from inspect_ai.log import read_eval_log, write_eval_log
from inspect_ai.model import (
    ChatMessageAssistant,
    ChatMessageUser,
    ContentReasoning,
    ContentText,
    ModelOutput,
    get_model,
)
from inspect_ai.scorer import includes, match
from inspect_ai.solver import generate, solver, use_tools
from inspect_ai.tool import ToolError, tool

# For each sum: the confidence before the tool is called, the final reply, and the confidence in that.
SCRIPT = {"2+3": (80, "5", 95), "7+8": (60, "16", 30), "9+x": (20, "9 or 10", 10)}


@tool
def add() -> Any:
    async def execute(sum: str) -> int:
        """Add two numbers.

        Args:
            sum: Two numbers with a plus between them.
        """
        left, right = sum.split("+")
        if not right.isdigit():
            raise ToolError(f"{right} is not a number")
        return int(left) + int(right)

    return execute


@solver
def break_on_one_sum() -> Any:
    async def solve(state: Any, generate: Any) -> Any:
        if state.sample_id == "broken":
            raise RuntimeError("the sandbox did not start")
        return state

    return solve


def reply(messages: list[Any], *_: Any) -> ModelOutput:
    asked = [message.text for message in messages if message.role == "user"][-1]
    before, answer, after = SCRIPT[asked]
    if messages[-1].role == "tool":
        stop = "max_tokens" if asked == "9+x" else "stop"
        return ModelOutput.from_content("mockllm/model", f"<conf>{after}</conf> {answer}", stop_reason=stop)
    output = ModelOutput.for_tool_call("mockllm/model", "add", {"sum": asked})
    output.message.content = [
        ContentReasoning(reasoning="Perhaps <conf>50</conf>."),
        ContentText(text=f"<conf>{before}</conf>"),
    ]
    return output


worked_example = [ChatMessageUser(content="1+1"), ChatMessageAssistant(content="<conf>99</conf> 2")]
task = inspect_ai.Task(
    name="sums",
    dataset=[
        Sample([*worked_example, ChatMessageUser(content="2+3")], id="easy", target="5"),
        Sample("7+8", id="carry", target="15"),
        Sample("9+x", id="unknown", target="9"),
        Sample("0+0", id="broken", target="0"),
    ],
    solver=[break_on_one_sum(), use_tools(add()), generate()],
    scorer=[match(), includes()],
    epochs=2,
    fail_on_error=False,
)
with TemporaryDirectory() as folder:
    [log] = inspect_ai.eval(task, get_model("mockllm/model", custom_outputs=reply), log_dir=folder)
    log = read_eval_log(log.location)
for sample in log.samples or []:
    errors = [sample.error, *(event.error for event in sample.events if event.event == "error")]
    for error in filter(None, errors):
        error.traceback = error.traceback_ansi = ""  # They name this computer's folders.
write_eval_log(log, "sums.eval")
write_eval_log(log, "sums.json")
