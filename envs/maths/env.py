"""Mathematics with a Python tool, as a Gymnasium environment."""

import re
import textwrap
from importlib.metadata import version
from pathlib import Path

from ..options import check_counts
from ..quiz import QuizEnv
from .answers import is_equal
from .oracle import program_for
from .sandbox import Limits, Sandbox

_FENCED = re.compile(r"\s*```\w*\n(.*?)```\s*", re.DOTALL)


class MathsEnv(QuizEnv):
    """Each piece of code runs afresh, with `seconds` of CPU time, `memory_mb`, and `output_bytes` to print."""

    instructions = "Solve the problem, and give only the result, with the action `answer: result`."
    verb, offer = "python", "You may first run `python: code`."

    def __init__(
        self,
        *,
        data: str | Path | None = None,
        split: str = "train",
        max_steps: int = 4,
        tool: bool | float = True,
        seconds: int = 5,
        memory_mb: int = 512,
        output_bytes: int = 1000,
    ) -> None:
        super().__init__(data, split, max_steps, tool)
        check_counts(seconds=seconds, memory_mb=memory_mb, output_bytes=output_bytes)
        self.version = f"maths {self.version} math-verify={version('math-verify')}"
        self.can_stall = bool(tool)
        if tool:
            self._sandbox = Sandbox(Limits(seconds, memory_mb, output_bytes))
            self.version += f" limits={seconds}s,{memory_mb}MB,{output_bytes}B"

    def use_tool(self, text: str) -> str:
        fenced = _FENCED.fullmatch(text)
        code = textwrap.dedent(fenced[1] if fenced else text.lstrip(" \t"))
        return self._sandbox.run(code, seed=int(self.np_random.integers(2**31))) or "Nothing was printed."

    def is_right(self, answer: str) -> bool:
        return is_equal(answer, self.question.answers)

    def oracle_call(self) -> str | None:
        return program_for(self.question.working, self.question.answers[0])
