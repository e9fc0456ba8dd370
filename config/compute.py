"""The settings that decide where and how fast a run computes."""

from pydantic import Field

from ..policy.settings import SettingsSection


class ComputeSettings(SettingsSection):
    """These change speed and memory, and results only by rounding. A resumed run may change them."""

    batch_episodes: int = Field(default=64, ge=1)
    """Episodes that each rank plays at once."""
    batch_tokens: int = Field(default=4096, ge=1)
    """Tokens in one forward or backward pass. One episode is never split."""
    gradient_checkpointing: bool = False
    """Saves most of an update's memory, for a second forward pass."""
    cuda_graphs: bool = True
    """Replay decode steps as graphs on CUDA."""
    shard: bool = False
    """[Split the model](scale.md#sharding) over the ranks with FSDP2, as accelerate's FSDP configuration does."""
    vllm: str | tuple[str, ...] | None = None
    """The URL of a vLLM server, without `/v1`, or a list of them. They then sample the actions."""
    workers: bool = True
    """Give each running episode's environment a process of its own."""
    env_timeout: float = Field(default=120.0, gt=0)
    """Seconds after which a worker counts as hung."""
    server_requests: int = Field(default=8, ge=1)
    """Requests in flight at once, when playing against a server."""
    replay_memory_gb: float = Field(default=4.0, ge=0)
    """KV cache that each rank keeps for the confidence's final fit. Episodes beyond it are read on every pass."""
