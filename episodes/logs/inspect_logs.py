"""Inspect's logs as chats: a sample is a task, and each of its epochs an attempt."""

from collections.abc import Iterable, Iterator
from itertools import product
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from ...common.errors import InputError, did_you_mean
from ...common.json_files import Record, parse_json
from ...common.sources import Source, opened_archive, refuse_if_too_large
from .chat import Conversations, validated
from .columns import ColumnNames

_HEADERS = ("header.json", "_journal/start.json")  # A run that never finished has only the second.
_ATTACHMENT = "attachment://"
_GRADES = {"C": True, "I": False, "N": False}  # Correct, incorrect, and no answer, which Inspect counts as 0.
_WORDS = {"yes": True, "true": True, "no": False, "false": False}


class _Dataset(BaseModel):
    sample_ids: list[int | str] | None = None


class _Config(BaseModel):
    epochs: int | None = None


class _Eval(BaseModel):
    task: str
    model: str
    dataset: _Dataset
    config: _Config


class _Header(BaseModel):
    eval: _Eval


class _JsonLog(_Header):
    samples: list[Any] | None = None


class _Score(BaseModel):
    value: Any


class _Failure(BaseModel):
    message: str


class _Sample(BaseModel):
    id: int | str
    epoch: int
    messages: list[Record] = []
    events: list[Record] = []
    scores: dict[str, _Score] | None = None
    metadata: Record = {}
    attachments: dict[str, str] = {}
    error: _Failure | None = None
    limit: Record | None = None
    invalidation: Record | None = None


def is_log(record: Record) -> bool:
    return isinstance(record.get("eval"), dict) and "version" in record and "task" in record["eval"]


def read_archive(path: Path, names: ColumnNames) -> Conversations:
    """A `.eval` file, which is a zip archive with a member for each sample and epoch."""
    source, notes = Source(path, "sample"), []
    members = _members(path)
    header = validated(_Header, next(members), Source(path, "item"), 1)
    return Conversations(source, _chats(header.eval, members, source, names, notes), notes)


def read_json_logs(
    source: Source, records: Iterator[tuple[int, Record]], names: ColumnNames
) -> Conversations:
    line, record = next(records)
    log = validated(_JsonLog, record, source, line)
    if another := next(records, None):
        raise source.error(another[0], "a second Inspect log begins here. Keep each in a file of its own.")
    source, notes = Source(source.path, "sample"), []
    return Conversations(source, _chats(log.eval, log.samples or [], source, names, notes), notes)


def _members(path: Path) -> Iterator[Any]:
    """The header, and then the samples. Of a sample that was written twice, the later one counts."""
    with opened_archive(path, "an Inspect log") as archive:
        present = set(archive.namelist())
        header = next((name for name in _HEADERS if name in present), None)
        if header is None:
            raise InputError(f"{path} has no {_HEADERS[0]}, so it is not an Inspect log.")
        samples = sorted(name for name in present if name.startswith("samples/") and name.endswith(".json"))
        if any(name.endswith("/skeleton.json") for name in samples):
            raise InputError(f"{path} was converted to chunked samples. Give the log that it was made from.")
        for name in (header, *samples):
            refuse_if_too_large(path / name, archive.getinfo(name).file_size)
            yield parse_json(archive.read(name).decode(), path / name)


def _chats(
    run: _Eval, samples: Iterable[Any], source: Source, names: ColumnNames, notes: list[str]
) -> Iterator[tuple[int, Record]]:
    planned = product(map(str, run.dataset.sample_ids or []), range(1, (run.config.epochs or 1) + 1))
    chosen, scorers, seen, number = names.given.get("success"), set(), set(), 0
    for number, value in enumerate(samples, start=1):
        sample = validated(_Sample, value, source, number)
        source.names[number] = f"{sample.id!r}, epoch {sample.epoch}"
        seen.add((str(sample.id), sample.epoch))
        scores = {} if sample.invalidation else _scores(sample)
        chat = sample.metadata | scores | _as_chat(sample, run)
        candidates = scores.keys() - {names.given.get("confidence")}
        scorers |= candidates
        if not names.joined:
            if not chosen and len(scorers) > 1:
                raise InputError(
                    f"{source.path} has the scores {', '.join(sorted(scorers))}. Say which is the outcome with "
                    "--column success=NAME."
                )
            scorer = chosen or next(iter(candidates), "")
            chat[chosen or "success"] = _outcome(scorer, scores.get(scorer), source, number)
        yield number, chat
    if not number:
        raise InputError(f"{source.path} holds no sample. Run Inspect without --no-log-samples.")
    if chosen and scorers and chosen not in scorers and not names.joined:
        raise InputError(f"{source.path} has no score {chosen!r}. {did_you_mean(chosen, scorers)}")
    missing = [each for each in planned if each not in seen]
    if missing:
        notes.append(f"Samples that Inspect planned and did not log, which count as lost: {len(missing):,}.")
    for place, (sample_id, epoch) in enumerate(missing, start=number + 1):
        yield place, _identity(sample_id, epoch, run) | {"messages": [], "error": "It was not logged."}


def _identity(sample_id: int | str, epoch: int, run: _Eval) -> Record:
    ids = dict.fromkeys(("id", "sample_id", "task_id"), sample_id)
    return ids | {"epoch": epoch, "attempt": epoch, "model": run.model}


def _as_chat(sample: _Sample, run: _Eval) -> Record:
    """It sets every key that a chat's outcome is read from, so that none is taken from the data set's metadata."""
    stop_reasons = {}
    for event in sample.events:
        match event:
            case {"output": {"choices": [{"message": {"id": str(message_id)}, "stop_reason": reason}, *_]}}:
                stop_reasons[message_id] = reason
    messages = []
    for message in sample.messages:
        content = _resolved(message.get("content"), sample.attachments)
        message = message | {"content": content, "stop_reason": stop_reasons.get(str(message.get("id")))}
        match message:
            case {"role": "assistant", "source": "input"}:  # The data set wrote it, as a worked example.
                message["role"] = "user"
            case {"role": "tool", "error": {"message": str(cause)}}:
                message["content"] = f"Error: {cause}"
            case {"metadata": {"confidence": confidence}}:
                message["confidence"] = confidence
        messages.append(message)
    error = "It was invalidated." if sample.invalidation else sample.error and sample.error.message
    ending = {
        "error": error,
        "truncated": bool(sample.limit),
        "withheld": False,
        "success": None,
        "reward": None,
    }
    return _identity(sample.id, sample.epoch, run) | ending | {"messages": messages, "steps": None}


def _resolved(content: Any, attachments: dict[str, str]) -> Any:
    match content:
        case str() if content.startswith(_ATTACHMENT):
            return attachments.get(content.removeprefix(_ATTACHMENT), content)
        case list():
            return [_resolved(block, attachments) for block in content]
        case {"text": text}:
            return content | {"text": _resolved(text, attachments)}
    return content


def _scores(sample: _Sample) -> Record:
    """Each scorer's value. One that gives several has each under `scorer.key`."""
    scores = {}
    for scorer, score in (sample.scores or {}).items():
        if isinstance(score.value, dict):
            scores |= {f"{scorer}.{key}": value for key, value in score.value.items()}
        else:
            scores[scorer] = score.value
    return scores


def _outcome(scorer: str, value: Any, source: Source, number: int) -> bool | None:
    if value is None or value != value:  # Inspect writes NaN for a sample that it could not score.
        return None
    if isinstance(value, str) and (outcome := _GRADES.get(value, _WORDS.get(value.lower()))) is not None:
        return outcome
    if value in (0, 1, "0", "1", "0.0", "1.0"):
        return float(value) == 1
    raise source.error(
        number,
        f"the score {scorer!r} is {value!r:.60}, which is neither a success nor a failure. Choose another with "
        "--column success=NAME, or give your own with --outcomes FILE.",
    )
