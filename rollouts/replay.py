"""Recorded episodes, read by the model again token for token, so that their signals can be taken afterwards."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from ..common.errors import InputError
from ..envs.base import StepResult
from ..episodes.jsonl import read_episodes
from ..episodes.provenance import identity
from ..episodes.records import Episode, LostEpisode, Provenance
from ..policy.exchange import Answerer, Request
from .env_pool import EnvPool, Split
from .play import EpisodeRunner, Result, play
from .seeds import Purpose, Seed


class ReplayRunner(EpisodeRunner):
    """Its observations and replies come from the record, so no environment is stepped."""

    def __init__(self, split: Split, recorded: Episode, seed: Seed) -> None:
        super().__init__(split, recorded.task_id, recorded.attempt, seed)
        self.recorded = recorded

    def open(self) -> None:
        pass

    def act(self, action: str) -> None:
        pass

    def look(self) -> StepResult:
        ahead = self.recorded.steps[len(self.answers) :]
        return StepResult(ahead[0].observation, ahead[0].admissible) if ahead else StepResult("", done=True)

    def request(self, result: StepResult) -> Request:
        return replace(super().request(result), script=self.recorded.steps[len(self.answers)].tokens)

    def episode(self, last: StepResult, provenance: Provenance) -> Episode:
        steps = tuple(
            replace(
                step, scores={**step.scores, **answer.step.scores}, fields=answer.step.fields or step.fields
            )
            for step, answer in zip(self.recorded.steps, self.answers, strict=True)
        )
        return replace(self.recorded, steps=steps)


def count_replayable(path: Path, provenance: Provenance) -> int:
    """Count the file's records. The file is refused unless the policy with this provenance played them."""
    count, ours = 0, identity(provenance)
    for count, episode in enumerate(read_episodes(path), start=1):
        if not isinstance(episode, Episode):
            continue
        theirs = identity(episode.provenance)
        if differing := [part for part in ours if theirs[part] != ours[part]]:
            raise InputError(
                f"{path}: episode {count} was played with the {differing[0]} {theirs[differing[0]]!r}, and this is "
                f"{ours[differing[0]]!r}. Name the run or checkpoint that recorded it."
            )
        if not all(step.tokens for step in episode.steps):
            raise InputError(
                f"{path}: episode {count} has no `tokens` to replay. Record it with foresay rollout."
            )
    return count


def replay_file(policy: Answerer, envs: EnvPool, split: Split, path: Path, seed: int) -> Iterator[Result]:
    """Have the policy read each episode of the file again. Lost episodes come first, as they are."""
    yield from (episode for episode in read_episodes(path) if isinstance(episode, LostEpisode))
    runners = (
        ReplayRunner(split, episode, (seed, Purpose.TEST, 1, place))
        for place, episode in enumerate(read_episodes(path))
        if isinstance(episode, Episode)
    )
    yield from play(policy, envs, split, runners, together=len(envs.runners))
