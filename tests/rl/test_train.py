"""Whole runs: their folder, resuming, several processes, and what comes out."""

import json

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import foresay
from foresay.common.errors import InputError
from foresay.episodes.jsonl import read_episodes
from foresay.rollouts.loading import load_agent
from tests import tiny, toy
from tests.conftest import WARM
from tests.rl.runs import actions, assert_same_weights, metrics, played, policy_weights, weights


def test_a_run_leaves_its_settings_versions_metrics_episodes_and_adapter(tiny_run):
    assert json.loads((tiny_run / "settings.json").read_text())["settings"]["warmup"]["steps"] == 3
    assert json.loads((tiny_run / "versions.json").read_text())["torch"] == torch.__version__
    rows = metrics(tiny_run)
    assert [row["iteration"] for row in rows] == [1, 2, 3, 4]
    assert all(row["logprob_gap"] < 1e-5 and 0 <= row["tied_groups"] <= 1 for row in rows)
    assert rows[0]["kl"] == pytest.approx(0, abs=1e-9)
    assert sorted(path.name for path in (tiny_run / "checkpoints").iterdir()) == ["000003", "000004"]
    trained, tested = (
        {task for task, _ in played(tiny_run, pattern)} for pattern in ("train-*", "test.jsonl")
    )
    assert (len(trained), len(tested), trained & tested) == (16, 4, set())
    assert not [path for path in tiny_run.rglob("*") if path.suffix in (".bin", ".pt", ".pkl", ".partial")]


def test_plain_transformers_and_agent_load_give_the_trained_policy(tiny_run):
    model = AutoPeftModelForCausalLM.from_pretrained(tiny_run / "adapter" / "policy")
    [answers] = tiny.converse(load_agent(tiny_run / "adapter"), [["Room.", "Hall."]])
    for turn in (answer.turn for answer in answers):
        sampled = torch.tensor([choice.logprob for choice in turn.choices])
        torch.testing.assert_close(tiny.plain_logprobs(model, turn), sampled, atol=1e-4, rtol=0)
        assert not torch.allclose(tiny.plain_logprobs(tiny.base_model(), turn), sampled, atol=1e-3)


def test_an_agent_in_the_users_loop_says_what_it_said_in_the_runs_test(tiny_run):
    agent = foresay.Agent.load(tiny_run, seed=0)
    recorded = next(read_episodes(tiny_run / "episodes" / "test.jsonl"))
    observation, info = toy.Doors().reset(options={"task_id": recorded.task_id})
    replies = set()
    for _ in range(20):
        agent.reset()
        replies.add(agent.act(observation, info["admissible"]).reply)
    assert recorded.steps[0].reply in replies
    assert (agent.provenance.model, agent.provenance.prompt) == (
        recorded.provenance.model,
        recorded.provenance.prompt,
    )
    with pytest.raises(InputError, match="reset"):
        for _ in range(agent.max_steps):
            agent.act(observation, info["admissible"])


@pytest.mark.parametrize("decoding", [{}, {"sampling.constrained": False, "sampling.reply_tokens": 6}])
def test_a_run_and_its_control_play_the_same_episodes(tiny_preset, tmp_path, decoding):
    chosen = WARM | decoding | {"validation.every": 2, "validation.tasks": 4}
    run = foresay.train(tiny_preset, tmp_path / "run", chosen).path
    control = foresay.train(tiny_preset, tmp_path / "control", chosen | {"control": "format-only"}).path
    assert actions(control) == actions(run)
    torch.testing.assert_close(policy_weights(control), policy_weights(run), atol=0, rtol=0)
    assert played(control, "test.jsonl") != played(run, "test.jsonl")


def test_a_run_that_grows_equals_an_unbroken_one_and_keeps_its_earlier_result(
    tiny_preset, tiny_run, tmp_path
):
    foresay.train(tiny_preset, tmp_path, WARM | {"train.iterations": 2})
    earlier = weights(tmp_path)
    foresay.train(tiny_preset, tmp_path, WARM | {"compute.batch_episodes": 3}, resume=True)
    assert_same_weights(tmp_path, tiny_run)
    assert played(tmp_path) == played(tiny_run)
    assert played(tmp_path, "test.jsonl") == played(tiny_run, "test.jsonl")
    torch.testing.assert_close(weights(tmp_path, "adapter-000002"), earlier)


def test_a_run_is_never_overwritten_or_resumed_as_another(tiny_preset, tiny_run, tmp_path):
    with pytest.raises(InputError, match="already holds a run"):
        foresay.train(tiny_preset, tiny_run, WARM)
    with pytest.raises(InputError, match=r"seed was 0 and is now 1; train\.iterations was 4 and is now 3"):
        foresay.train(tiny_preset, tiny_run, WARM | {"seed": 1, "train.iterations": 3}, resume=True)
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(InputError, match="not empty"):
        foresay.train(tiny_preset, tmp_path, resume=True)


def test_the_warm_start_teaches_free_generation_the_format_with_no_network(
    tiny_preset, tmp_path, monkeypatch
):
    sent = []
    monkeypatch.delenv("CI", raising=False)
    monkeypatch.setattr("huggingface_hub.utils._telemetry._start_telemetry_thread", lambda: sent.append(1))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", False)
    overrides = {
        "warmup.steps": 200,
        "warmup.episodes": 2,
        "warmup.learning_rate": 2e-2,
        "train.iterations": 1,
    }
    sampling = {"sampling.constrained": False, "sampling.temperature": 0.05, "model.lora_rank": 16}
    steps = [
        step
        for e in read_episodes(foresay.train(tiny_preset, tmp_path, overrides | sampling).before)
        for step in e.steps
    ]
    assert all(step.action in ("left", "right") and step.confidence is not None for step in steps)
    assert not sent


def test_metrics_reach_tensorboard_and_weights_and_biases(tiny_preset, tmp_path, monkeypatch):
    wandb = pytest.importorskip("wandb")
    for name, value in {"MODE": "offline", "ERROR_REPORTING": "false", "CACHE_DIR": str(tmp_path)}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    run = foresay.train(tiny_preset, tmp_path / "run", {"log.trackers": ["tensorboard", "wandb"]}).path
    wandb.teardown()
    events = EventAccumulator(str(run / "tensorboard")).Reload().Scalars("brier")
    assert [event.value for event in events] == pytest.approx([row["brier"] for row in metrics(run)])
    assert any(b"tied_groups" in path.read_bytes() for path in (run / "wandb").rglob("*.wandb"))
