"""Training with rollouts from a real vLLM server, which these tests start once, and once more to restart it."""

import gc
import json
import os
import signal
import subprocess
import threading
from itertools import count

import numpy as np
import pytest
import torch

import foresay
from foresay.common.errors import InputError
from foresay.common.ranks import Ranks
from foresay.common.stopping import Stopped
from foresay.episodes.jsonl import read_episodes
from foresay.policy.decoding.chat import Context
from foresay.policy.decoding.prompt import Prompt
from foresay.policy.engine import vllm_server
from foresay.policy.engine.vllm_engine import VllmEngine
from foresay.policy.exchange import Request
from foresay.policy.loading import load_model, trainable
from foresay.policy.policy import Policy
from foresay.policy.scoring import score
from foresay.policy.settings import ModelSettings, SamplingSettings
from foresay.rl.learner import Learner
from foresay.rl.losses import POLICY_LOSSES, with_truncated_ratio
from tests import tiny
from tests.rl.runs import actions, assert_same_weights, checkpoints, command, free_port, metrics, played
from tests.rl.vllm_server import MAX_LENGTH, Server, adapters, proxy, save_model

COMPLETIONS, LOAD = "/v1/completions", "/v1/load_lora_adapter"
STALE = {"train.staleness": 1}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    if not (serve := os.environ.get("FORESAY_TEST_VLLM")):
        pytest.skip("needs vLLM: set FORESAY_TEST_VLLM to a script that runs `vllm serve`")
    folder = tmp_path_factory.mktemp("vllm")
    server = Server(serve, save_model(folder / "model"), folder / "log")
    server.start()
    try:
        server.wait_until_ready()
        yield server
    finally:
        server.kill()


@pytest.fixture(scope="module")
def small(server):
    """A short run whose every update moves the logprobs far more than rounding does."""
    return {
        "model.name": str(server.model),
        "env.name": "tests.toy:Treadmill",
        "sampling.context_tokens": MAX_LENGTH,
        "sampling.temperature": 1.3,
        "train.iterations": 3,
        "train.tasks": 2,
        "train.learning_rate": 0.01,
        "confidence.held_out_tasks": 0,
        "test.tasks": 2,
        "test.before": False,
    }


@pytest.fixture
def train(tiny_preset, server, small, tmp_path):
    def run(name, overrides, url=server.url, resume=False):
        return foresay.train(
            tiny_preset, tmp_path / name, small | {"compute.vllm": url} | overrides, resume=resume
        ).path

    return run


@pytest.fixture(scope="module")
def stale_run(tiny_preset, server, small, tmp_path_factory):
    overrides = small | STALE | {"compute.vllm": server.url}
    return foresay.train(tiny_preset, tmp_path_factory.mktemp("runs") / "stale", overrides).path


def tuned_policy(server, **sampling):
    model = load_model(ModelSettings(name=str(server.model), dtype="float32"), torch.device("cpu"))
    generator = torch.Generator().manual_seed(1)
    for weight in trainable(model).values():
        weight.data += 0.03 * torch.randn(weight.shape, generator=generator)
    prompt = Prompt("Play.", show_admissible=False, max_steps=9)
    return Policy(model, tiny.tokenizer(), prompt, SamplingSettings(**sampling))


def largest_gap(policy, answers):
    turns = [answer.turn for answer in answers]
    sampled = torch.tensor([choice.logprob for turn in turns for choice in turn.choices])
    return (score(policy.network, turns, policy.sampling.temperature).logprobs - sampled).abs().max()


def free_text(seen):
    return [body for path, body in seen if path == COMPLETIONS and "seed" in body]


@pytest.mark.parametrize(
    "overrides",
    [
        {"validation.every": 2, "validation.tasks": 3, "confidence.held_out_tasks": 2},
        {"reward.design": "rlcr", "train.advantage": "ppo", "train.iterations": 2},
    ],
    ids=["the confidence adapter", "a policy that draws the number"],
)
def test_two_servers_train_the_agent_that_local_sampling_does(train, server, overrides):
    with proxy(server.url) as (second, seen):
        served = train("served", overrides, [server.url, second])
    local = train("local", overrides, None)
    assert sum(path == COMPLETIONS for path, _ in seen) > 20
    assert all(row["logprob_gap"] < 1e-4 for row in metrics(served))
    assert played(served, "*") == played(local, "*")
    assert_same_weights(served, local, atol=2e-3)


@pytest.mark.parametrize("constrained", [True, False])
def test_free_text_comes_many_tokens_a_request_with_our_own_logprobs(server, constrained):
    policy = tuned_policy(
        server, reasoning_tokens=12, reply_tokens=8, temperature=0.7, constrained=constrained
    )
    with proxy(server.url) as (url, seen):
        engine = VllmEngine(url, Ranks())
        policy.sampler = engine.sampler(policy)
        answers = [
            each for script in tiny.converse(policy, [["Room.", "Hall."]] * 3, None) for each in script
        ]
    assert largest_gap(policy, answers) < 1e-4
    assert len({answer.turn.reply for answer in answers}) == 6
    assert sum(len(answer.turn.choices) for answer in answers) > 80
    assert sorted(body["max_tokens"] for body in free_text(seen)) == (
        [8] * 6 + [12] * 6 if constrained else [20] * 6
    )


def test_reasoning_keeps_its_logprobs_after_every_update(train):
    run = train("run", {"sampling.reasoning_tokens": 3, "train.attempts": 3, "test.attempts": 1})
    assert [row["logprob_gap"] < 1e-4 for row in metrics(run)] == [True] * 3
    assert all(
        reply.startswith("<think>") and reply.endswith("</conf>") for _, r in played(run) for reply in r
    )


def test_tokens_sampled_past_a_stop_are_dropped(server):
    """The server is made to favour the token that ends a turn, and to go on after it."""
    policy = tuned_policy(server, reasoning_tokens=12, reply_tokens=8)

    def overrun(path, body):
        if body and "seed" in body:
            body |= {"stop_token_ids": [], "logit_bias": {str(policy.chat.end_token): 100}}

    with proxy(server.url, overrun) as (url, seen):
        engine = VllmEngine(url, Ranks())
        policy.sampler = engine.sampler(policy)
        [[answer]] = tiny.converse(policy, [["Room."]], None)
    assert [choice.role for choice in answer.turn.choices if choice.replaced == 0] == ["reasoning", "action"]
    assert len(free_text(seen)) == 2


def test_more_options_than_a_request_holds_are_drawn_as_locally(server):
    policy, words = tuned_policy(server), tiny.tokenizer()
    many = sorted({text for token in range(2, len(words)) if (text := words.decode(token)).isalnum()})
    [[local]] = tiny.converse(policy, [["Room."]], many)
    engine = VllmEngine(server.url, Ranks())
    policy.sampler = engine.sampler(policy)
    [[served]] = tiny.converse(policy, [["Room."]], many)
    assert max(len(choice.options) for choice in served.turn.choices) > 128
    assert served.step == local.step and largest_gap(policy, [served]) < 1e-4


def test_a_reply_does_not_wait_for_another(server):
    policy, released = tuned_policy(server), threading.Event()
    marker = tiny.tokenizer().encode("~")[0]

    def stall(path, body):
        if path == COMPLETIONS and marker in body["prompt"]:
            released.wait(30)

    requests = [
        Request(Context(), text, tiny.ACTIONS, 9, np.random.default_rng(0)) for text in ("~", "Room.")
    ]
    with proxy(server.url, stall) as (url, seen):
        engine = VllmEngine(url, Ranks())
        policy.sampler = engine.sampler(policy)
        answers = policy.answer(requests)
        assert next(answers)[0] == 1
        assert sum(path == COMPLETIONS and marker in body["prompt"] for path, body in seen) == 1
        released.set()
        assert next(answers)[0] == 0


def test_a_stop_that_waits_for_a_check_ends_the_wait_for_a_server(server):
    policy, ranks = tuned_policy(server), Ranks()
    ranks.stop.waits_for_check = True

    def down(path, body):
        ranks.stop.signal_number = signal.SIGINT
        return 503, b""

    with proxy(server.url, down) as (url, _), pytest.raises(Stopped), ranks.stop.obeyed(at_once=True):
        engine = VllmEngine(url, ranks)
        policy.sampler = engine.sampler(policy)
        tiny.converse(policy, [["Room."]])


def test_weights_are_sent_when_they_change_and_leave_nothing_behind(server, tmp_path, monkeypatch):
    monkeypatch.setenv("FORESAY_VLLM_DIR", str(tmp_path))
    policy, names = tuned_policy(server), []
    gc.collect()
    engine, before = VllmEngine(server.url, Ranks()), adapters(server.url)
    for change in (0, 0, 0.02, -0.02, 0.01):
        next(iter(trainable(policy.model).values())).data += change
        policy.sampler = engine.sampler(policy)
        assert largest_gap(policy, tiny.converse(policy, [["Room."]])[0]) < 1e-4
        names.append(adapters(server.url)[-1])
    assert names[0] == names[1] and len(set(names)) == 4
    assert {path.name for path in tmp_path.iterdir()} == set(names[-2:])
    del engine
    assert (list(tmp_path.iterdir()), adapters(server.url)) == ([], before)


@pytest.mark.parametrize("name", POLICY_LOSSES)
def test_a_stale_tokens_gradient_is_weighted_by_its_ratio_up_to_two(name):
    ratios, advantages = torch.tensor([0.5, 1.0, 1.5, 9.0, 0.5]), torch.tensor([1.0, 1.0, 1.0, -1.0, -1.0])
    logprobs = torch.full((5,), -1.0, requires_grad=True)
    loss, capped = with_truncated_ratio(POLICY_LOSSES[name])(logprobs, -1 - ratios.log(), advantages, 0.2)
    loss.sum().backward()
    assert logprobs.grad.tolist() == pytest.approx([-0.5, -1.0, -1.5, 2.0, 0.5])
    assert capped.tolist() == [False, False, False, True, False]


def test_stale_episodes_are_played_by_the_weights_of_one_update_before(train, stale_run):
    def players(run):
        files = sorted((run / "episodes").glob("train-*"))
        return [next(read_episodes(file)).provenance.model.split("+")[1:2] for file in files]

    fresh = train("fresh", {"train.iterations": 1}, None)
    assert played(stale_run, "train-000001*") == played(fresh)
    assert list(map(bool, players(stale_run))) == [False, False, True]  # Untrained weights have no digest.
    first, *later = (row["logprob_gap"] for row in metrics(stale_run))
    assert first < 1e-4 and min(later) > 1e-3
    unchanged = train("unchanged", {"train.iterations": 2, "train.learning_rate": 1e-12}, None)
    assert actions(stale_run, "train-000002*") == actions(unchanged, "train-000002*")


def test_the_last_updates_change_clips_no_stale_token(train, stale_run):
    assert_same_weights(train("run", STALE | {"train.clip": 1e-6}), stale_run, atol=2e-3)


def test_the_next_rollout_runs_during_the_update_and_a_stop_there_changes_nothing(
    train, server, stale_run, monkeypatch
):
    updating, overlapped, update, stopped = (
        threading.Event(),
        threading.Event(),
        Learner.update,
        threading.Event(),
    )
    is_last_rollout = threading.Event()

    def hold(path, body):
        """The third iteration's rollout is the first with trained weights. It gets no answer before the stop."""
        if path == LOAD and next(loads) == 2:  # After the start's trial adapter and the first weights.
            is_last_rollout.set()
        if path == COMPLETIONS and is_last_rollout.is_set() and updating.wait(30):
            overlapped.set()
            stopped.wait(30)

    def interrupted(self, samples, episodes, iteration):
        if iteration == 1:
            updating.set()
            assert overlapped.wait(30)
        result = update(self, samples, episodes, iteration)
        if iteration == 1:
            signal.raise_signal(signal.SIGINT)
        return result

    loads = count()
    with proxy(server.url, hold) as (url, _), monkeypatch.context() as patch:
        patch.setattr(Learner, "update", interrupted)
        with pytest.raises(Stopped):
            train("run", STALE | {"log.checkpoint_every": 100}, url)
        stopped.set()
    run = train("run", STALE | {"log.checkpoint_every": 100}, resume=True)
    assert checkpoints(run) == [2, 3]
    assert played(run, "*") == played(stale_run, "*")
    assert_same_weights(run, stale_run, atol=2e-3)


def test_two_sharded_ranks_share_each_adapter_and_train_as_one_does(
    tiny_preset, server, small, stale_run, tmp_path
):
    launcher = ("-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1")
    with proxy(server.url) as (url, seen):
        overrides = small | STALE | {"compute.vllm": url, "test.before": "false", "compute.workers": "true"}
        overrides |= {"compute.batch_episodes": 4, "compute.shard": "true"}
        launch = command(tiny_preset, tmp_path / "run", overrides, *launcher, f"--master-port={free_port()}")
        subprocess.run(launch, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}, check=True, timeout=600)
    used = {body["model"] for _, body in seen if body and "logprob_token_ids" in body}
    assert len(used) == 3  # The first weights, those after one update, and the final EMA.
    assert not used & set(adapters(server.url))
    assert played(tmp_path / "run", "*") == played(stale_run, "*")
    assert_same_weights(tmp_path / "run", stale_run, atol=2e-3)


def unshared(path, body):
    if path == LOAD:
        body["lora_path"] += "-elsewhere"


def unrestricted(path, body):
    """Raw logprobs are those of a request that allows every token."""
    if path == COMPLETIONS:
        body.pop("allowed_token_ids", None)


def answering(wanted, status, text):
    return lambda path, _: (status, text.encode()) if path == wanted else None


@pytest.mark.parametrize(
    ("overrides", "fault", "fix"),
    [
        ({"model.lora_rank": 24}, None, "--max-lora-rank 32"),
        ({"sampling.context_tokens": 1500}, None, "--max-model-len 1500"),
        ({}, unshared, "FORESAY_VLLM_DIR"),
        ({}, unrestricted, "--logprobs-mode processed_logprobs"),
        ({}, answering(LOAD, 404, '{"detail":"Not Found"}'), "VLLM_ALLOW_RUNTIME_LORA_UPDATING=1"),
        (
            {},
            answering(LOAD, 500, "LoRA is not enabled. Use --enable-lora to enable LoRA."),
            "with --enable-lora",
        ),
        ({}, answering("/v1/models", 401, "Unauthorized"), "VLLM_API_KEY"),
        ({}, answering("/v1/models", 200, "<html>"), "no vLLM server answers"),
    ],
)
def test_a_server_set_up_wrongly_is_refused_before_the_run_begins(
    train, server, tmp_path, overrides, fault, fix
):
    with proxy(server.url, fault or (lambda *_: None)) as (url, _), pytest.raises(InputError, match=fix):
        train("run", overrides, [server.url, url])
    assert not (tmp_path / "run").exists()


def test_a_server_of_another_model_is_refused_by_its_files_or_else_by_its_logprobs(train, server, tmp_path):
    other = {"model.name": str(save_model(tmp_path / "other", seed=1))}
    with pytest.raises(InputError, match=f"vllm serve {tmp_path / 'other'}"):
        train("run", other)
    assert not (tmp_path / "run").exists()
    card = {"id": str(server.model), "root": "/on/another/machine", "max_model_len": MAX_LENGTH}
    elsewhere = answering("/v1/models", 200, json.dumps({"data": [card]}))
    with proxy(server.url, elsewhere) as (url, _), pytest.raises(InputError, match="from the trainer's"):
        train("run", other, url)
    assert not list((tmp_path / "run").rglob("train-*"))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (STALE, "train.staleness=1 needs vLLM"),
        ({"compute.vllm": "unused", "model.tuning": "full"}, "model.tuning=full"),
        ({"compute.vllm": "unused", "offline.data": "logs.jsonl"} | STALE, "offline.data"),
        ({"compute.vllm": "unused", "model.quantize": "nf4"}, "model.quantize"),
        ({"compute.vllm": "8000"}, "is not a URL"),
    ],
)
def test_settings_that_cannot_be_served_are_refused_by_name(tiny_preset, tmp_path, overrides, message):
    with pytest.raises(InputError, match=message):
        foresay.train(tiny_preset, tmp_path / "run", overrides)
    assert not (tmp_path / "run").exists()


def test_a_server_that_stays_down_ends_the_run_with_the_way_to_go_on(train, server, monkeypatch):
    monkeypatch.setattr(vllm_server, "PATIENCE_SECONDS", 2)

    def failing(path, body):
        return (503, b"") if path == COMPLETIONS and body["model"].startswith("foresay") else None

    with proxy(server.url, failing) as (url, _), pytest.raises(ConnectionError, match="--resume"):
        train("run", {}, url)


def test_a_server_that_is_killed_and_started_again_changes_nothing(
    train, server, stale_run, monkeypatch, caplog
):
    update = Learner.update

    def with_restart(self, samples, episodes, iteration):
        if iteration == 0:  # The second iteration's rollout is under way.
            server.kill()
            server.start()
        return update(self, samples, episodes, iteration)

    monkeypatch.setattr(Learner, "update", with_restart)
    run = train("run", STALE)
    assert "Waiting up to 30 minutes" in caplog.text
    assert played(run, "*") == played(stale_run, "*")
    assert_same_weights(run, stale_run, atol=2e-3)
