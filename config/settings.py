"""A run's settings, with each one's meaning beside its default."""

from typing import Any, Literal

from pydantic import Field

from ..policy.settings import ModelSettings, SamplingSettings, SettingsSection
from ..rewards.designs import find_design
from .compute import ComputeSettings
from .env import EnvSettings


class WarmupSettings(SettingsSection):
    steps: int = Field(default=0, ge=0)
    """Supervised updates on the oracle's episodes, before reinforcement learning."""
    episodes: int = Field(default=8, ge=1)
    """In each of those updates, over all processes."""
    learning_rate: float = Field(default=2e-4, gt=0)
    """At its peak. It falls to 0 by the last step."""


class TrainSettings(SettingsSection):
    iterations: int = Field(default=100, ge=0)
    """Rounds of playing and updating."""
    tasks: int = Field(default=8, ge=1)
    """In each iteration, over all processes."""
    attempts: int = Field(default=8, ge=1)
    """At each task. Actions are judged against the others in this group."""
    advantage: Literal["grpo", "rloo", "ppo"] = "grpo"
    """What an outcome is compared with: the group's mean, the mean of its other attempts, or a value head."""
    epochs: int = Field(default=1, ge=1)
    """Updates on each iteration's episodes."""
    learning_rate: float = Field(default=5e-5, gt=0)
    """AdamW's, with no weight decay."""
    decay_iterations: int | None = Field(default=None, ge=1)
    """The learning rate falls to a tenth over this many iterations, and stays there. Unset: constant."""
    averaging: int = Field(default=20, ge=1)
    """The trained agent is a running mean of the weights over about this many iterations. 1 takes the last."""
    clip: float = Field(default=0.2, gt=0)
    """A token stops earning once its probability has moved by this share since it was sampled."""
    kl: float = Field(default=0.0, ge=0)
    """The penalty for leaving the policy that reinforcement learning began with. It spares the number."""
    max_grad_norm: float = Field(default=1.0, gt=0)
    """A longer gradient is scaled down to this."""


class RewardSettings(SettingsSection):
    design: str = "brier"
    """A [reward design](designs.md), or your own as `module:function`."""
    weight: float = Field(default=1.0, gt=0)
    """Of the confidence's reward, entropy included, against the outcome's."""
    entropy: float = Field(default=0.15, ge=0)
    """The bonus that keeps the distribution over numbers from settling early. For exact designs."""
    format: float = Field(default=0.2, ge=0)
    """The reward for a readable confidence, which goes to freely written tags."""


class OfflineSettings(SettingsSection):
    data: str | None = None
    """A file of episodes or chat logs to train on, in place of an environment."""
    instructions: str = ""
    """What the prompt says of the task."""
    balance: bool = False
    """Draw as many wins as losses. An exact design weighs them back to the true rate."""
    base_rate: float | None = Field(default=None, gt=0, lt=1)
    """The true rate of success, if the file itself was balanced or filtered by outcome."""
    replies: int = Field(default=8, ge=2)
    """Sampled at each recorded step, under a sampled design."""


class TestSettings(SettingsSection):
    split: str = "test"
    """Played before and after training. Use `validation` while choosing settings."""
    before: bool = True
    """Whether to play it before training too."""
    tasks: int = Field(default=100, ge=1)
    """The split's first so many, or all that it has."""
    attempts: int = Field(default=4, ge=1)
    """At each task."""


class BaselineSettings(SettingsSection):
    """For `foresay baselines`. A resumed run may change these."""

    tasks: int = Field(default=200, ge=4)
    """Of the validation split: 70% to fit estimators on, and the rest to choose layers, signs and variants."""
    attempts: int = Field(default=2, ge=1)
    """At each of those tasks."""
    layers: int = Field(default=10, ge=1)
    """How many evenly spaced layers the probe chooses from."""
    encoder: str = "sentence-transformers/all-MiniLM-L6-v2"
    """The text encoder for MICE's BERTScore."""
    trees: int = Field(default=1000, ge=1)
    """In MICE's forest."""


class LogSettings(SettingsSection):
    """A resumed run may change these."""

    trackers: tuple[Literal["tensorboard", "wandb"], ...] = ("tensorboard",)
    """Where metrics go, besides `metrics.jsonl`."""
    checkpoint_every: int = Field(default=10, ge=1)
    """Iterations."""
    keep_checkpoints: int = Field(default=2, ge=1)
    """The latest so many."""


class Settings(SettingsSection):
    seed: int = Field(default=0, ge=0, lt=2**32)
    """Decides the adapter's first weights, the order of tasks and every draw."""
    control: Literal["format-only"] | None = None
    """`format-only` is the same run with no loss on the number."""
    model: ModelSettings
    env: EnvSettings = EnvSettings()
    sampling: SamplingSettings = SamplingSettings()
    warmup: WarmupSettings = WarmupSettings()
    train: TrainSettings = TrainSettings()
    reward: RewardSettings = RewardSettings()
    offline: OfflineSettings = OfflineSettings()
    test: TestSettings = TestSettings()
    baselines: BaselineSettings = BaselineSettings()
    compute: ComputeSettings = ComputeSettings()
    log: LogSettings = LogSettings()

    @property
    def draws_numbers(self) -> bool:
        """Whether training samples the number. The control never does, whatever the design."""
        return not self.control and not find_design(self.reward.design).exact

    @property
    def regresses_numbers(self) -> bool:
        """Whether the number's loss is least squares. With no entropy, that would have no optimum."""
        design = find_design(self.reward.design)
        return design.exact and not (self.control or design.by_expectation) and self.reward.entropy > 0

    def flat(self) -> dict[str, Any]:
        """Every value, by its dotted name."""
        values: dict[str, Any] = {}
        for name, value in self.model_dump(mode="json").items():
            values |= (
                {f"{name}.{k}": v for k, v in value.items()} if isinstance(value, dict) else {name: value}
            )
        return values
