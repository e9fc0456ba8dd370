"""Trajectories in the Agent Trajectory Interchange Format as chats, from a file or from a Harbor job."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, Field

from ...common.errors import InputError
from ...common.json_files import Record, parse_json
from ...common.sources import Source, read_text
from .chat import Conversations, Model, validated


class _ToolCall(BaseModel):
    function_name: str
    arguments: Any


class _Observation(BaseModel):
    results: list[Record]


class _TrajectoryStep(BaseModel):
    source: Literal["system", "user", "agent"]
    message: str | list[Record]
    tool_calls: list[_ToolCall] | None = None
    observation: _Observation | None = None
    is_copied_context: bool | None = None
    llm_call_count: int | None = None
    extra: Record | None = None


class _Agent(BaseModel):
    model_name: str | None = None


class _Trajectory(BaseModel):
    schema_version: str = Field(pattern=r"^ATIF-v1\.")
    session_id: str | None = None
    trajectory_id: str | None = None
    agent: _Agent
    steps: list[_TrajectoryStep]
    continued_trajectory_ref: str | None = None
    subagent_trajectories: list[Any] | None = None
    extra: Record | None = None


class _Verdict(BaseModel):
    rewards: dict[str, float] | None = None


class _Exception(BaseModel):
    exception_type: str
    exception_message: str


class _TrialResult(BaseModel):
    task_name: str
    verifier_result: _Verdict | None = None
    exception_info: _Exception | None = None
    step_results: list[Any] | None = None


def is_trajectory(record: Record) -> bool:
    return str(record.get("schema_version")).startswith("ATIF")


def read_trajectories(source: Source, records: Iterator[tuple[int, Record]]) -> Conversations:
    notes = []

    def chats() -> Iterator[tuple[int, Record]]:
        unread = Counter()
        for number, record in records:
            trajectory = validated(_Trajectory, record, source, number)
            unread["go on in another file"] += bool(trajectory.continued_trajectory_ref)
            unread["have subagents"] += bool(trajectory.subagent_trajectories)
            # The format has no place for a task or an outcome, so people add keys to it, or to its `extra`.
            added = {
                key: value for key, value in record.items() if key not in (*_Trajectory.model_fields, "notes")
            }
            yield number, (trajectory.extra or {}) | added | _as_chat([trajectory])
        for what, count in (+unread).items():
            notes.append(f"Trajectories that {what}, whose steps are not read: {count:,}.")

    return Conversations(source, chats(), notes)


def harbor_trials(job: Path) -> list[Path]:
    """The folder of each trial in a Harbor job. It is empty for any other folder."""
    return sorted(path.parent for path in job.glob("*/config.json") if (path.parent / "trial.log").exists())


def read_harbor_job(job: Path) -> Conversations:
    source = Source(job, "trial")

    def chats() -> Iterator[tuple[int, Record]]:
        for number, trial in enumerate(harbor_trials(job), start=1):
            source.names[number] = trial.name
            yield number, _trial_as_chat(trial) | {"id": trial.name}

    return Conversations(source, chats())


def _trial_as_chat(trial: Path) -> Record:
    if not (trial / "result.json").is_file():
        return {"messages": [], "error": "The trial did not finish."}
    result = _read_file(_TrialResult, trial / "result.json")
    if result.step_results:
        raise InputError(f"{trial} is a trial of several tasks in a row, which has no single outcome.")
    segments: dict[str, _Trajectory] = {}
    name = "trajectory.json"
    while name not in segments and (trial / "agent" / name).is_file():
        segments[name] = _read_file(_Trajectory, trial / "agent" / name)
        name = Path(segments[name].continued_trajectory_ref or name).name
    if segments and name not in segments:
        raise InputError(
            f"{trial / 'agent' / name} is missing, and the trajectory goes on there. Copy it too."
        )
    chat: Record = _as_chat(list(segments.values())) if segments else {"messages": []}
    if failure := result.exception_info:
        chat["error"] = f"{failure.exception_type}: {failure.exception_message}"
    rewards = result.verifier_result.rewards if result.verifier_result else None
    return (rewards or {}) | chat | {"task_id": result.task_name}


def _read_file(model: type[Model], path: Path) -> Model:
    return validated(model, parse_json(read_text(path), path), Source(path), 1)


def _as_chat(segments: list[_Trajectory]) -> Record:
    messages = []
    for step in (step for segment in segments for step in segment.steps):
        if step.is_copied_context and segments[1:] and any(each["role"] == "assistant" for each in messages):
            continue  # It was read in the segment that it was copied from.
        role = step.source
        if role == "agent":
            # A step that the model did not write here is only something that it saw.
            role = "user" if step.is_copied_context or step.llm_call_count == 0 else "assistant"
        calls = [{"name": call.function_name, "arguments": call.arguments} for call in step.tool_calls or []]
        confidence = (step.extra or {}).get("confidence")
        messages.append(
            {"role": role, "content": step.message, "tool_calls": calls, "confidence": confidence}
        )
        for result in step.observation.results if step.observation else []:
            messages.append({"role": "tool", "content": result.get("content")})
    first = segments[0]
    ids = {"session_id": first.session_id, "trajectory_id": first.trajectory_id}
    ids["id"] = first.trajectory_id or first.session_id
    return {key: value for key, value in ids.items() if value} | {
        "model": first.agent.model_name,
        "messages": messages,
    }
