"""Playing validation tasks during training: to watch it, to keep the best agent, and to stop early."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import islice

from ..common.atomic import atomically
from ..common.errors import InputError
from ..config.agent_config import save_agent
from ..config.run_folder import RunFolder
from ..episodes.jsonl import write_episodes
from ..episodes.records import Episode, LostEpisode
from ..evaluation.evaluate import evaluate
from ..rollouts.seeds import Purpose, evaluation_tasks
from .checkpoints import discard
from .metrics import Metrics
from .trainer import Trainer

log = logging.getLogger(__name__)

_TRANSCRIPTS = 3  # Successes that transcripts.txt shows, and as many failures.


class Validation:
    def __init__(self, trainer: Trainer, run: RunFolder) -> None:
        self._trainer, self._run = trainer, run
        settings, source = trainer.settings, trainer.source
        wanted, self._every = settings.validation, settings.validation_interval
        self._best_by = wanted.best_by or ("success" if settings.trains_policy else "brier")
        if not 0 < self._every <= settings.train.iterations:
            return
        try:
            self._split = source.split("validation")
            source.check_unseen(self._split, wanted.tasks)
        except InputError as error:
            if wanted.every or wanted.patience:
                raise
            log.warning(f"Training goes on without validation. {error}")
            self._every = 0

    def is_due(self, iteration: int) -> bool:
        """`iteration` counts from 1."""
        return bool(self._every) and iteration % self._every == 0

    def run(self, iteration: int, earlier: Sequence[Metrics]) -> Metrics:
        """Play the averaged weights, and keep them if they are the best so far. Only the main rank gets figures."""
        trainer, settings, run = self._trainer, self._trainer.settings, self._run
        tasks = evaluation_tasks(
            self._split.task_ids, settings.seed, settings.validation.tasks, Purpose.VALIDATION
        )
        # The iteration is done but not yet saved, so a stop has to wait.
        with self._averaged(), trainer.ranks.stop.deferred():
            episodes = trainer.source.evaluate(trainer.policy, self._split, tasks, attempts=1)
            if not trainer.ranks.is_main:
                return {}
            write_episodes(run.validation_episodes(iteration), episodes)
            with atomically(run.transcripts) as draft:
                draft.write_text(_as_text(episodes, iteration), encoding="utf-8", errors="replace")
            figures = self._figures(iteration, episodes)
            if self.since_best([*earlier, figures]) == 0:
                if run.best.exists():
                    discard(run.best)
                with atomically(run.best) as draft:
                    save_agent(draft, trainer.policy, settings.model.dtype)
        return figures

    def since_best(self, rows: Sequence[Metrics]) -> int | None:
        """How many validations have come after the best one. Of equals, the latest is the best."""
        sign = 1 if self._best_by == "success" else -1
        values = [
            sign * value for row in rows if (value := row.get(f"validation/{self._best_by}")) is not None
        ]
        return values[::-1].index(max(values)) if values else None

    def is_out_of_patience(self, rows: Sequence[Metrics]) -> bool:
        patience = self._trainer.settings.validation.patience
        return patience is not None and (self.since_best(rows) or 0) >= patience

    def _figures(self, iteration: int, episodes: Sequence[Episode | LostEpisode]) -> Metrics:
        played = [episode for episode in episodes if isinstance(episode, Episode)]
        figures: Metrics = dict.fromkeys(("success", "brier", "brier_skill", "ece"))
        figures["lost_episodes"] = len(episodes) - len(played)
        if played:
            figures["success"] = sum(episode.success for episode in played) / len(played)
        if any(step.confidence is not None for episode in played for step in episode.steps):
            result = evaluate(self._run.validation_episodes(iteration), resamples=100)
            [measured], stated = result.runs.values(), result.estimators["stated"]["all"]
            brier, depth = stated["brier"].value, measured.baselines["depth"]["all"]["brier"].value
            figures |= {"brier": brier, "ece": stated["ece"].value}
            figures["brier_skill"] = 1 - brier / depth if depth and brier is not None else None
        return {f"validation/{name}": value for name, value in figures.items()}

    @contextmanager
    def _averaged(self) -> Iterator[None]:
        """Load the EMA weights of the policy and of the confidence adapter for the length of the block."""
        cache = self._trainer.policy.network.cache
        with ExitStack() as loaded:
            loaded.callback(cache.invalidate)
            for optimizer in self._trainer.optimizers.values():
                loaded.enter_context(optimizer.ema_loaded())
            cache.invalidate()
            yield


def _as_text(episodes: Sequence[Episode | LostEpisode], iteration: int) -> str:
    """Transcripts of a few successes and failures, with control characters escaped."""
    lines = [f"Validation episodes after iteration {iteration}"]
    for success in (True, False):
        for episode in islice(
            (e for e in episodes if isinstance(e, Episode) and e.success == success), _TRANSCRIPTS
        ):
            lines += [
                "",
                f"=== {episode.task_id}: {'succeeded' if success else 'failed'} {episode.error}".strip(),
            ]
            lines += [line for step in episode.steps for line in (step.observation, f">>> {step.reply}")]
    return "".join(c if c.isprintable() or c in "\n\t" else ascii(c)[1:-1] for c in "\n".join(lines)) + "\n"
