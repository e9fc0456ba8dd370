"""A run opened to be played: its settings, its environments and one split's tasks."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from ..common.errors import InputError
from ..common.progress import progress
from ..common.ranks import Ranks
from ..config.runs import LoadedRun
from ..config.settings import Settings
from ..policy.exchange import Answerer
from ..policy.policy import Policy
from .env_pool import EnvPool, Split
from .play import EpisodeRunner, Result, play
from .replay import count_replayable, replay_file
from .seeds import Seed, evaluation_tasks
from .setup import load_policy, load_server, prepare_tasks

Tasks = Sequence[tuple[str, Seed]]


@dataclass(frozen=True)
class Session:
    run: LoadedRun
    envs: EnvPool
    split: Split

    @property
    def settings(self) -> Settings:
        return self.run.settings

    def load_policy(self) -> Policy:
        """The run's own model, with the prompt that it was trained with."""
        return load_policy(self.settings, self.split, Ranks(), prompt=self.run.prompt)

    def connect(self, url: str, logprobs: bool = False) -> Answerer:
        """The model behind a chat endpoint. Any but `foresay serve` is given the run's prompt."""
        from .remote import connect_served  # Its client is an optional extra.

        settings = self.settings
        served = connect_served(
            url, self.split.max_steps, settings.sampling, settings.compute.server_requests
        )
        if served and logprobs:
            raise InputError(
                f"{url} is foresay serve, which gives no logprobs. Play its run without --server."
            )
        return served or load_server(settings, self.split, url, self.run.prompt)

    def choose_tasks(self, count: int, among: Sequence[str] | None = None) -> Tasks:
        """The split's first `count` tasks, or the first `count` of `among`, each with its seed."""
        return evaluation_tasks(self.split.task_ids if among is None else among, self.settings.seed, count)

    def prepare(self, tasks: Tasks) -> None:
        """Do the tasks' slow one-off work on every core, so that no episode waits for it."""
        prepare_tasks(self.envs, self.split, [task_id for task_id, _ in tasks], Ranks())

    def play(
        self,
        policy: Answerer,
        tasks: Tasks,
        attempts: int,
        label: str,
        runner: type[EpisodeRunner] = EpisodeRunner,
    ) -> Iterable[Result]:
        """Every attempt at every task, in order, under a progress bar called `label`."""
        self.prepare(tasks)
        runners = (
            runner(self.split, task, attempt, seed) for task, seed in tasks for attempt in range(attempts)
        )
        return progress(play(policy, self.envs, self.split, runners, attempts), label, len(tasks) * attempts)

    def replay(self, policy: Answerer, path: Path, label: str) -> Iterable[Result]:
        """The episodes in `path`, read again by the policy that recorded them. Any other policy is refused."""
        total = count_replayable(path, policy.provenance())
        return progress(replay_file(policy, self.envs, self.split, path, self.settings.seed), label, total)


@contextmanager
def open_session(run: LoadedRun, split: str) -> Iterator[Session]:
    """Start the environments of `run` on the named split, and stop them when the block ends."""
    if Ranks().count > 1:
        raise InputError("This command runs as one process. Launch it without accelerate or torchrun.")
    with EnvPool(run.settings.env, run.settings.compute) as envs:
        yield Session(run, envs, envs.split(split))
