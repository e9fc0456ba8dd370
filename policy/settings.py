"""The settings that decide which model answers, and how."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field


class SettingsSection(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)


class ModelSettings(SettingsSection):
    name: str
    """A Hugging Face chat model, by name or folder."""
    adapter: str | None = None
    """The folder of a LoRA adapter to start from. It brings its own rank, alpha and layers."""
    tuning: Literal["lora", "full", "frozen"] = "lora"
    """`full` trains [every weight](scale.md#full-fine-tuning), and `frozen` only the [confidence](confidence.md)."""
    dtype: Literal["auto", "bfloat16", "float32"] = "auto"
    """`auto` is bfloat16 where the hardware has instructions for it."""
    quantize: Literal["nf4"] | None = None
    """`nf4` keeps the base model [in 4 bits](scale.md#4-bit-weights), as QLoRA does."""
    lora_rank: int = Field(default=16, ge=1)
    """The rank of the adapter on each linear layer."""
    lora_alpha: int = Field(default=32, ge=1)
    """The adapter's output is scaled by alpha / rank."""
    lora_layers: int | None = Field(default=None, ge=1)
    """Adapt only this many of the top layers, which shortens the backward pass. Unset: all."""


class SamplingSettings(SettingsSection):
    temperature: float = Field(default=1.0, ge=0)
    """For reasoning and actions. The confidence is always the likeliest number. 0 is greedy, and can't train."""
    constrained: bool = True
    """Write the tags for the model, and hold it to the admissible actions where those are listed."""
    reasoning_tokens: int = Field(default=0, ge=0)
    """Room for reasoning before the action."""
    reply_tokens: int = Field(default=48, ge=1)
    """Room for the rest of a freely written reply."""
    show_admissible: bool = True
    """List the admissible actions under each observation."""
    context_tokens: int = Field(default=8192, ge=128)
    """Past this, or the model's own limit, an episode keeps its task and its latest turns."""
