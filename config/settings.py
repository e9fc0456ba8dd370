"""A run's settings, with each one's meaning beside its default."""

from math import ceil
from typing import Any, Literal

from pydantic import Field, ValidationInfo, field_validator, model_validator

from ..policy.settings import ModelSettings, SamplingSettings, SettingsSection
from ..rewards.designs import Design, design_name, find_design
from .compute import ComputeSettings
from .env import EnvSettings


class WarmupSettings(SettingsSection):
    steps: int = Field(default=0, ge=0)
    """Supervised updates on the oracle's episodes, before reinforcement learning. A frozen agent gets none."""
    episodes: int = Field(default=8, ge=1)
    """Episodes in each of those updates, summed over all processes."""
    learning_rate: float = Field(default=2e-4, gt=0)
    """The peak learning rate. It falls to 0 by the last step."""


class TrainSettings(SettingsSection):
    iterations: int = Field(default=100, ge=0)
    """Rounds of collecting episodes and updating the weights."""
    tasks: int = Field(default=8, ge=1)
    """Tasks played in each iteration, summed over all processes."""
    attempts: int = Field(default=8, ge=1)
    """Episodes sampled for each task: the GRPO group size."""
    advantage: Literal["grpo", "rloo", "ppo"] = "grpo"
    """The baseline for an episode's reward: its group's mean, the mean of the group's others, or a value head."""
    epochs: int = Field(default=1, ge=1)
    """Updates on each iteration's episodes."""
    learning_rate: float = Field(default=5e-5, gt=0)
    """The policy's learning rate. The optimiser is AdamW with no weight decay."""
    decay_iterations: int | None = Field(default=None, ge=1)
    """The learning rate falls to a tenth over this many iterations, and stays there. Unset: constant."""
    averaging: int = Field(default=20, ge=1)
    """The final policy is an EMA of the weights over about this many iterations. 1 takes the last weights."""
    loss: str = "ppo"
    """The [policy loss](training.md#the-loss): `ppo` or `cispo`."""
    staleness: int = Field(default=0, ge=0, le=1)
    """With `compute.vllm`, 1 plays the next iteration during each update, on weights that are one update old."""
    clip: float = Field(default=0.2, gt=0)
    """The clip range of the ratio between a token's new and sampled probabilities."""
    kl: float = Field(default=0.0, ge=0)
    """The weight of the KL penalty from the policy that RL began with. It does not apply to the number."""
    max_grad_norm: float = Field(default=1.0, gt=0)
    """The policy's gradient is clipped to this norm."""


class RewardSettings(SettingsSection):
    design: str = "log"
    """A [reward design](designs.md), or your own as `module:function`. In Python it may be the function itself."""
    weight: float = Field(default=1.0, gt=0)
    """Where the policy writes the number: the weight of the number's reward against the outcome's."""
    entropy: float = Field(default=0.15, ge=0)
    """Where the policy writes the number under an exact design: the entropy bonus on that number."""
    format: float = Field(default=0.2, ge=0)
    """The reward for a well-formed reply, which goes to freely written tags."""

    @field_validator("design", mode="before")
    @classmethod
    def _by_name(cls, design: Any) -> Any:
        return design_name(design)


class ConfidenceSettings(SettingsSection):
    """The [confidence adapter](confidence.md), which the exact designs train."""

    adapter: bool = True
    """`false` has the policy's own weights write the number and learn it, which can cost success."""
    rank: int = Field(default=16, ge=1)
    """The adapter's LoRA rank."""
    layers: int | None = Field(default=None, ge=1)
    """Adapt this many of the top layers. Unset: three fifths of them."""
    learning_rate: float = Field(default=1e-3, gt=0)
    """The adapter's learning rate."""
    passes: int | None = Field(default=None, ge=1)
    """The most passes that the final fit makes over the episodes. Unset: 6, or up to 25 in a short run."""
    episodes: int = Field(default=8192, ge=1)
    """The final fit uses about this many of the latest training episodes."""
    held_out_tasks: int = Field(default=400, ge=0)
    """Training tasks kept aside to stop and calibrate the final fit. At most a fifth of the split is."""


class ValidationSettings(SettingsSection):
    """[Playing validation tasks](training.md#watch-it-train) during training. A resumed run may change these."""

    every: int | None = Field(default=None, ge=0)
    """Iterations between validations. 0 turns them off. Unset: often enough to cost under a tenth of the run."""
    tasks: int = Field(default=32, ge=1)
    """The validation split's first so many tasks are played, once each."""
    best_by: Literal["success", "brier"] | None = None
    """The figure that chooses the agent kept in `best/`. Unset: `success`, or `brier` if the policy is frozen."""
    patience: int | None = Field(default=None, ge=1)
    """Stop training after this many validations in a row that are worse than the best. Unset: never."""


class OfflineSettings(SettingsSection):
    data: str | None = None
    """A file of episodes or chat logs to train on, in place of an environment."""
    outcomes: str | None = None
    """A second file with the episodes' outcomes, joined on by id."""
    columns: dict[str, str] = Field(default={})
    """The file's names for ours, as `--column` gives them: `{ success = "won" }`."""
    instructions: str = ""
    """What the prompt says of the task."""
    balance: bool = False
    """Draw as many wins as losses. An exact design weighs them back to the true rate."""
    base_rate: float | None = Field(default=None, gt=0, lt=1)
    """The true rate of success, if the file itself was balanced or filtered by outcome."""
    replies: int = Field(default=8, ge=2)
    """Replies sampled at each recorded step, under a sampled design."""


class TestSettings(SettingsSection):
    split: str = "test"
    """The split that is played before and after training. Use `validation` while choosing settings."""
    before: bool = True
    """Whether to play it before training too."""
    tasks: int = Field(default=100, ge=1)
    """How many of the split's tasks to play, from its first."""
    attempts: int = Field(default=4, ge=1)
    """Episodes for each task."""


class BaselineSettings(SettingsSection):
    """For `foresay baselines`. A resumed run may change these."""

    tasks: int = Field(default=200, ge=4)
    """Validation tasks to play. 70% fit the estimators, and the rest choose layers, signs and variants."""
    attempts: int = Field(default=2, ge=1)
    """Episodes for each of those tasks."""
    layers: int = Field(default=10, ge=1)
    """How many evenly spaced layers the probe chooses from."""
    encoder: str = "sentence-transformers/all-MiniLM-L6-v2"
    """The text encoder for MICE's BERTScore."""
    trees: int = Field(default=1000, ge=1)
    """The number of trees in MICE's forest."""


class LogSettings(SettingsSection):
    """A resumed run may change these."""

    trackers: tuple[Literal["tensorboard", "wandb"], ...] = ("tensorboard",)
    """Where metrics go, besides `metrics.jsonl`."""
    checkpoint_every: int = Field(default=10, ge=1)
    """Iterations between checkpoints."""
    keep_checkpoints: int = Field(default=2, ge=1)
    """How many of the latest checkpoints to keep."""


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
    confidence: ConfidenceSettings = ConfidenceSettings()
    validation: ValidationSettings = ValidationSettings()
    offline: OfflineSettings = OfflineSettings()
    test: TestSettings = TestSettings()
    baselines: BaselineSettings = BaselineSettings()
    compute: ComputeSettings = ComputeSettings()
    log: LogSettings = LogSettings()

    @model_validator(mode="before")
    @classmethod
    def _room_for_answers(cls, given: Any) -> Any:
        """An answer to a prompt is longer than a game's command, so it gets a longer default limit."""
        env, sampling = (
            (given.get("env"), given.get("sampling", {})) if isinstance(given, dict) else (None, None)
        )
        if isinstance(env, dict) and env.get("name") == "dataset" and isinstance(sampling, dict):
            return given | {"sampling": {"reply_tokens": 256} | sampling}
        return given

    @field_validator("warmup")
    @classmethod
    def _none_if_frozen(cls, warmup: WarmupSettings, earlier: ValidationInfo) -> WarmupSettings:
        """A preset's warm start would change the actions of an agent that is meant to stay as it is."""
        model = earlier.data.get("model")
        return warmup.model_copy(update={"steps": 0}) if model and model.tuning == "frozen" else warmup

    @property
    def design(self) -> Design:
        return find_design(self.reward.design)

    @property
    def draws_numbers(self) -> bool:
        """Whether training samples the number. The control never does, whatever the design."""
        return not self.control and not self.design.exact

    @property
    def uses_confidence_adapter(self) -> bool:
        """Whether the number comes from an adapter of its own, and not from the policy's weights."""
        return self.confidence.adapter and self.design.exact and not self.design.shares_weights

    @property
    def trains_policy(self) -> bool:
        """Whether RL changes the policy's weights. Offline, only a number that they write can."""
        return self.model.tuning != "frozen" and not (self.offline.data and self.uses_confidence_adapter)

    @property
    def validation_interval(self) -> int:
        """Iterations between validations, or 0 for none."""
        if self.validation.every is not None:
            return self.validation.every
        # Sixteen training episodes for each validation episode keep validation under a tenth of the time.
        return ceil(16 * self.validation.tasks / (self.train.tasks * self.train.attempts))

    def flat(self) -> dict[str, Any]:
        """Every value, by its dotted name."""
        values: dict[str, Any] = {}
        for name, value in self.model_dump(mode="json").items():
            values |= (
                {f"{name}.{k}": v for k, v in value.items()} if isinstance(value, dict) else {name: value}
            )
        return values
