"""Talking to one stock `vllm serve`: its adapters, its completions, and waiting for it while it restarts."""

import logging
import os
import re
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from time import monotonic
from typing import Any, TypeVar
from urllib.parse import urlsplit

import urllib3

from ...common.errors import InputError

log = logging.getLogger(__name__)

Result = TypeVar("Result")

FOLDER_VARIABLE = "FORESAY_VLLM_DIR"
PATIENCE_SECONDS = 1800  # For a server to come back, and for one reply.
_BRIEF_SECONDS = 10  # For a request that needs no work of the model.
_MOST_LOGPROBS = 128  # vLLM's limit on `logprob_token_ids`.
_LORA_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)  # What --max-lora-rank takes.
# vLLM would take these from the model's generation config, and the update knows nothing of them.
_PLAIN_SAMPLING = {
    "top_p": 1,
    "top_k": 0,
    "min_p": 0,
    "repetition_penalty": 1,
    "presence_penalty": 0,
    "frequency_penalty": 0,
}


class ServerDownError(ConnectionError):
    """The server doesn't answer, or its engine has died."""


class RefusedRequestError(InputError):
    def __init__(self, url: str, status: int, reason: str) -> None:
        super().__init__(f"compute.vllm: {url} answered {status}: {reason}")
        self.status, self.reason = status, reason


@dataclass(frozen=True)
class LogprobCheck:
    """Some tokens' logprobs after a prompt, as the trainer's own model has them."""

    prompt: Sequence[int]
    tokens: Sequence[int]
    logprobs: Sequence[float]


@dataclass(frozen=True)
class ServedAdapter:
    """One version of the policy's weights. No other has its folder, or vLLM would serve the old one's KV cache."""

    folder: Path
    probes: Sequence[LogprobCheck]
    tolerance: float  # The largest mean gap between the probes' logprobs and a server's.

    @property
    def name(self) -> str:
        return self.folder.name


class VllmServer:
    def __init__(self, url: str) -> None:
        """`VLLM_API_KEY`, if it is set, is sent with each request."""
        self.url = url.rstrip("/").removesuffix("/v1")
        if urlsplit(url).scheme not in ("http", "https") or not urlsplit(url).hostname:
            raise InputError(f"compute.vllm: {url!r} is not a URL. Write it as http://127.0.0.1:8000.")
        self._headers = {"Authorization": f"Bearer {key}"} if (key := os.environ.get("VLLM_API_KEY")) else {}
        self._pool = urllib3.PoolManager(maxsize=1024, retries=False)
        self._lock = threading.Lock()
        self._checked: str | None = None  # The adapter that has passed its probes since the last outage.
        self._is_down = False

    def model_card(self) -> dict[str, Any]:
        """What the server says of its base model."""
        return self._request("/v1/models", seconds=_BRIEF_SECONDS).json()["data"][0]

    def load(self, folder: Path) -> None:
        """Have the server read the adapter in `folder`, and serve it under the folder's name."""
        try:
            self._request("/v1/load_lora_adapter", {"lora_name": folder.name, "lora_path": str(folder)})
        except RefusedRequestError as error:
            if "already been loaded" in error.reason:  # By another rank.
                return
            if fix := _fix_for(error, folder):
                raise InputError(f"compute.vllm: {self.url} {fix}") from error
            raise

    def unload(self, folder: Path) -> None:
        """A server that has restarted, or is down, has already forgotten the adapter."""
        with suppress(ServerDownError, RefusedRequestError):
            self._request("/v1/unload_lora_adapter", {"lora_name": folder.name}, _BRIEF_SECONDS)

    def check_logprobs_mode(self, model: str) -> None:
        """A token that is the only one allowed has a logprob of 0, if logprobs are of what was really sampled."""
        [(_, logprob)] = self.sample(model, [0], max_tokens=1, temperature=1, allowed_token_ids=[1])
        if abs(logprob) > 1e-6:
            raise InputError(
                f"compute.vllm: {self.url} doesn't report the logprobs that it samples from. "
                "Start it with --logprobs-mode processed_logprobs."
            )

    def sample(self, model: str, prompt: Sequence[int], **options: Any) -> list[tuple[int, float]]:
        """The tokens that follow the prompt, with their logprobs. `options` are fields of vLLM's request."""
        logprobs = self._complete(model, prompt, options)
        tokens = [int(token.removeprefix("token_id:")) for token in logprobs["tokens"]]
        return list(zip(tokens, logprobs["token_logprobs"], strict=True))

    def logprobs(self, model: str, prompt: Sequence[int], tokens: Sequence[int]) -> list[float]:
        """Each token's logprob after the prompt, at temperature 1 and over the whole vocabulary."""
        found: dict[str, float] = {}
        for start in range(0, len(tokens), _MOST_LOGPROBS):
            wanted = list(tokens[start : start + _MOST_LOGPROBS])
            options = {"max_tokens": 1, "temperature": 1, "logprob_token_ids": wanted}
            found |= self._complete(model, prompt, options)["top_logprobs"][0]
        if missing := [token for token in tokens if f"token_id:{token}" not in found]:
            raise InputError(
                f"compute.vllm: {self.url} left out the logprob of token {missing[0]}. Use vLLM 0.33 or later."
            )
        return [found[f"token_id:{token}"] for token in tokens]

    def with_adapter(
        self, adapter: ServedAdapter, work: Callable[[], Result], cancelled: threading.Event
    ) -> Result:
        """Do work that needs the adapter. If the server restarts, wait for it, load the adapter and do it again."""
        deadline = None
        while True:
            try:
                self._ensure_loaded(adapter)
                result, self._is_down = work(), False
                return result
            except (ServerDownError, RefusedRequestError) as error:
                if isinstance(error, RefusedRequestError) and error.status != 404:
                    raise
                deadline = deadline or monotonic() + PATIENCE_SECONDS
                self._note_outage(error)
                if cancelled.wait(0.5) or monotonic() > deadline:
                    raise ConnectionError(
                        f"The vLLM server {self.url} has not come back ({error}). Start it, and add --resume."
                    ) from error

    def _note_outage(self, error: Exception) -> None:
        with self._lock:
            if not self._is_down:
                log.warning(f"Waiting up to {PATIENCE_SECONDS // 60} minutes for {self.url}: {error}")
            self._checked, self._is_down = None, True

    def _ensure_loaded(self, adapter: ServedAdapter) -> None:
        """A server may come back with other flags or another model, so every load is checked."""
        with self._lock:
            if self._checked == adapter.name:
                return
            self.load(adapter.folder)
            self.check_logprobs_mode(adapter.name)
            gap = fmean(
                abs(theirs - ours)
                for probe in adapter.probes
                for theirs, ours in zip(
                    self.logprobs(adapter.name, probe.prompt, probe.tokens), probe.logprobs, strict=True
                )
            )
            if not gap <= adapter.tolerance:
                raise InputError(
                    f"compute.vllm: the logprobs of {self.url} are {gap:.2g} from the trainer's, and rounding "
                    f"explains at most {adapter.tolerance}. Serve the weights of model.name, with the --dtype "
                    "of model.dtype. If it does, vLLM computes this model or its adapter in another way: unset "
                    "compute.vllm. Then add --resume."
                )
            self._checked = adapter.name

    def _complete(self, model: str, prompt: Sequence[int], options: dict[str, Any]) -> dict[str, Any]:
        body = {"model": model, "prompt": prompt, "logprobs": 0, "return_tokens_as_token_ids": True}
        [choice] = self._request("/v1/completions", body | _PLAIN_SAMPLING | options).json()["choices"]
        if choice["finish_reason"] == "abort":  # A server that shuts down cuts its replies short.
            raise ServerDownError("it aborted a request")
        return choice["logprobs"]

    def _request(self, path: str, body: Any = None, seconds: float | None = None) -> urllib3.BaseHTTPResponse:
        timeout = urllib3.Timeout(connect=_BRIEF_SECONDS, read=seconds or PATIENCE_SECONDS)
        try:
            response = self._pool.request(
                "POST" if body else "GET", self.url + path, json=body, headers=self._headers, timeout=timeout
            )
        except urllib3.exceptions.HTTPError as error:
            raise ServerDownError(str(error.__cause__ or error)) from error
        if response.status == 200:
            return response
        reason = " ".join(response.data.decode(errors="replace").split())[:500]
        if response.status in (401, 403):
            raise InputError(f"compute.vllm: {self.url} wants its key. Put its --api-key in VLLM_API_KEY.")
        # An adapter that can't be loaded gets a 500 too, from an engine that is still alive.
        is_bad_adapter = response.status == 500 and path.endswith("adapter") and "EngineCore" not in reason
        if response.status >= 500 and not is_bad_adapter:
            raise ServerDownError(f"it answered {response.status}: {reason}")
        raise RefusedRequestError(self.url, response.status, reason)


def _fix_for(error: RefusedRequestError, folder: Path) -> str | None:
    """What to change, where the reason that an adapter wasn't loaded is a known one."""
    if "No adapter found" in error.reason:
        return (
            f"can't read {folder}, where the weights are handed over. Set {FOLDER_VARIABLE} to a folder "
            "that the trainer and every server see under the same path."
        )
    if error.status == 404:
        return "loads no adapters while it runs. Start it with VLLM_ALLOW_RUNTIME_LORA_UPDATING=1 and --enable-lora."
    if ranks := re.search(r"LoRA rank (\d+) is greater than max_lora_rank (\d+)", error.reason):
        enough = next((rank for rank in _LORA_RANKS if rank >= int(ranks[1])), None)
        fix = f"Start it with --max-lora-rank {enough}." if enough else "Lower model.lora_rank."
        return f"takes adapters up to rank {ranks[2]}, and this one has rank {ranks[1]}. {fix}"
    if re.search(r"LoRA is not enabled|lora_manager", error.reason):
        return "serves no adapters. Start it with --enable-lora."
    if "support" in error.reason:
        return f"can't serve this kind of adapter. Use a plain LoRA, or unset compute.vllm. {error.reason}"
    return None
