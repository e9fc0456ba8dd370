"""An arm that would play just what its control played, made from the control's episodes.

The confidence adapter changes no action. So such an arm needs only its own final fit, and its own numbers in
the control's test episodes.
"""

import shutil
from itertools import islice

from ...common.atomic import atomically
from ...config.agent_config import read_agent_config
from ...config.run_folder import RunFolder
from ...config.settings import Settings
from ...episodes.jsonl import read_episodes, write_episodes
from ...episodes.records import Episode
from ...policy.confidence.policy import ConfidencePolicy
from ...rl.final_fit import fit_confidence
from ...rl.train import open_training, save
from ...rollouts.setup import load_policy

_ONLY_THE_NUMBER = {"control", "reward.design"} | {
    f"confidence.{name}" for name in ("rank", "layers", "learning_rate", "passes")
}


def plays_alike(arm: Settings, control: Settings) -> bool:
    """Whether the arm would play the control's very episodes, and stop at the same iteration."""
    ours, theirs = arm.flat(), control.flat()
    differing = {key for key in ours if ours[key] != theirs[key]}
    by_number = arm.validation.patience and (arm.validation.best_by == "brier" or not arm.trains_policy)
    alike = arm.uses_confidence_adapter and control.uses_confidence_adapter and differing <= _ONLY_THE_NUMBER
    return alike and arm.train.iterations > 0 and not by_number


def train_from_control(control: RunFolder, settings: Settings, run: RunFolder) -> None:
    """Leave in `run` the agent and the test episodes that training it would have. It gets no checkpoints."""
    with open_training(settings, run, resume=True) as rollouts:
        trained_on = sorted(control.after.parent.glob("train-*.jsonl"))
        for played in filter(lambda path: path.exists(), [*trained_on, control.held_out]):
            with atomically(run.after.with_name(played.name)) as draft:
                shutil.copyfile(played, draft)
        prompt = read_agent_config(control.adapter).prompt
        policy = load_policy(settings, rollouts.train, rollouts.ranks, control.adapter, prompt, to_train=True)
        assert isinstance(policy, ConfidencePolicy)
        fit_confidence(rollouts, policy, run, len(trained_on))
        if not run.adapter.exists():
            save(rollouts, policy, run.adapter)
        tested, restated = read_episodes(control.after), []
        while batch := list(islice(tested, settings.compute.batch_episodes)):
            scored = iter(policy.restate([episode for episode in batch if isinstance(episode, Episode)]))
            restated += [next(scored) if isinstance(episode, Episode) else episode for episode in batch]
        write_episodes(run.after, restated)
