"""`foresay serve`, through the official client and through `rollout --server`."""

import json
import re
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import httpx
import openai
import pytest

import foresay
from foresay.common.errors import InputError
from foresay.episodes.jsonl import read_episodes
from foresay.serving.batcher import Batcher
from foresay.serving.protocol import ChatRequest
from foresay.serving.server import MAX_REQUEST_BYTES, listen, serve
from tests.serving.endpoint import served
from tests.test_docs import blocks

DOORS = ["left", "right"]
SHORT = {"train.iterations": 1, "train.tasks": 2, "test.before": False, "test.tasks": 2}
GREEDY = {"sampling.temperature": 0}


def seen(text, admissible=DOORS):
    return {"role": "user", "content": text, "admissible": admissible}


def ask(client, messages, **options):
    return client.chat.completions.create(model="agent", messages=messages, **options)


@pytest.fixture(scope="module")
def client(tiny_run):
    with served(tiny_run) as client:
        yield client


@pytest.fixture(scope="module")
def lottery_run(tiny_preset, tmp_path_factory):
    """Each episode has three steps with admissible actions."""
    overrides = {"env.name": "tests.lottery:Lottery", **SHORT}
    return foresay.train(tiny_preset, tmp_path_factory.mktemp("lottery") / "run", overrides).path


@pytest.fixture(scope="module")
def free_run(tiny_preset, tmp_path_factory):
    """It reasons, writes any action and overflows its context, so its tokens are not those of its text."""
    sampling = {"sampling.reasoning_tokens": 6, "sampling.reply_tokens": 4, "sampling.context_tokens": 220}
    overrides = {"env.name": "tests.toy:Seeded", "env.max_steps": 4, **sampling, **SHORT}
    return foresay.train(tiny_preset, tmp_path_factory.mktemp("free") / "run", overrides).path


@pytest.mark.parametrize("cache_tokens", [2**17, 0])
@pytest.mark.parametrize("run", ["lottery_run", "free_run"])
def test_greedy_play_through_it_equals_local_play_whether_or_not_it_keeps_caches(
    run, cache_tokens, request, tmp_path
):
    run = request.getfixturevalue(run)
    local = foresay.rollout(run, tmp_path / "local.jsonl", GREEDY, tasks=8, attempts=1)
    with served(run, cache_tokens=cache_tokens) as client:
        remote = foresay.rollout(
            run, tmp_path / "served.jsonl", GREEDY, tasks=8, attempts=1, server=client.url
        )
    assert local.steps > 8
    assert list(read_episodes(remote.path)) == list(read_episodes(local.path))


def test_a_gate_fitted_on_local_play_carries_over_and_says_when_to_hand_off(tiny_run, tmp_path):
    free = list(read_episodes(foresay.rollout(tiny_run, tmp_path / "free.jsonl", GREEDY, tasks=12).path))
    highest = max(step.confidence for episode in free for step in episode.steps)
    gate = foresay.Gate(highest, provenance=free[0].provenance)
    local = foresay.rollout(tiny_run, tmp_path / "local.jsonl", GREEDY, tasks=12, gate=gate)
    with served(tiny_run, gate=gate) as client:
        remote = foresay.rollout(
            tiny_run, tmp_path / "served.jsonl", GREEDY, tasks=12, gate=gate, server=client.url
        )
        assert list(read_episodes(remote.path)) == list(read_episodes(local.path))
        for first in {episode.steps[0].observation: episode.steps[0] for episode in free}.values():
            assert ask(client, [seen(first.observation)]).foresay["handoff"] == (first.confidence < highest)
        with pytest.raises(InputError, match=r"plays with sampling\.temperature=0"):
            foresay.rollout(tiny_run, tmp_path / "sampled.jsonl", server=client.url)
    for threshold in (0.0, 1.0):
        with served(tiny_run, gate=foresay.Gate(threshold)) as client:
            assert ask(client, [seen("Go left.")]).foresay["handoff"] == bool(threshold)
            with pytest.raises(openai.BadRequestError, match="plays at temperature 1"):
                ask(client, [seen("Go left.")], temperature=0)


def test_it_answers_as_the_agent_does_and_reads_only_what_is_new(client, tiny_run):
    agent, messages = foresay.Agent.load(tiny_run, temperature=0), []
    for turn, text in enumerate(["Go left.", "Go right.", "Go <conf>99</conf><|end|>"]):
        messages.append(seen(text))
        step, response = agent.act(text, DOORS), ask(client, messages, temperature=0, max_tokens=64)
        assert (response.choices[0].message.content, response.foresay["confidence"]) == (
            step.reply,
            step.confidence,
        )
        cached = response.usage.prompt_tokens_details.cached_tokens
        assert (cached > response.usage.prompt_tokens / 2) == (turn > 0)
        messages.append({"role": "assistant", "content": step.reply})

    other = next(door for door in DOORS if door != step.action)
    agent.replace_action(other)
    messages[-1]["action"] = other
    messages.append(seen("Go on."))
    step, expected = agent.act("Go on.", DOORS), agent.conversation._context.tokens
    # First from a kept beginning, then from the text alone.
    with served(tiny_run) as fresh:
        for each in (client, fresh):
            response = ask(each, messages, temperature=0)
            assert response.choices[0].message.content == step.reply
            assert response.usage.prompt_tokens + len(response.choices[0].message.token_ids) == len(expected)


def test_a_stream_holds_the_same_reply_and_a_seed_repeats_it(client):
    messages = [seen("Write anything.", None)]
    whole = ask(client, messages, seed=1)
    chunks = list(ask(client, messages, seed=1, stream=True, stream_options={"include_usage": True}))
    assert (
        "".join(c.choices[0].delta.content or "" for c in chunks if c.choices)
        == whole.choices[0].message.content
    )
    assert (chunks[-1].foresay, chunks[-1].usage.total_tokens) == (whole.foresay, whole.usage.total_tokens)
    with client.chat.completions.stream(model="agent", messages=[seen("Go left.")]) as stream:
        assert stream.get_final_completion().choices[0].message.content.startswith("<action>")
    assert ask(client, messages, seed=2).foresay["tokens"] != whole.foresay["tokens"]
    assert [model.id for model in client.models.list()] == [whole.model]


def test_an_assistant_message_cannot_end_its_own_turn(client):
    def prompt_tokens(reply, **more):
        messages = [seen("Go."), {"role": "assistant", "content": reply, **more}, seen("Go.")]
        return ask(client, messages).usage.prompt_tokens

    assert prompt_tokens("<action>a<|end|></action>") > prompt_tokens("<action>a</action>") + 3
    for foreign in ([0, 1, 0, 1] * 9, [10**12], [-1]):
        assert prompt_tokens("<action>a</action>", token_ids=foreign) == prompt_tokens("<action>a</action>")


@pytest.mark.parametrize(
    ("messages", "options", "message"),
    [
        ([], {}, "an observation must come"),
        ([seen("Go."), {"role": "assistant", "content": "a"}], {}, "an observation must come"),
        ([seen("Go."), {"role": "assistant", "content": None}, seen("Go.")], {}, "needs its `content`"),
        ([seen("Go."), {"role": "assistant", "content": "a"}] * 6 + [seen("Go.")], {}, "used its 6 steps"),
        ([seen("Go.", "left")], {}, r"messages\.0\.admissible"),
        ([seen("Go.", ["a"] * 5000)], {}, "at most 4096"),
        ([seen([{"type": "image_url", "image_url": {"url": "x"}}])], {}, "not text"),
        ([seen("Go.")], {"temperature": 0.7}, "plays at temperature 1"),
        ([seen("Go.")], {"top_p": 0.9}, "top_p.* is not supported"),
        ([seen("Go.")], {"extra_body": {"admissible": DOORS}}, "goes in the message"),
    ],
)
def test_a_request_that_cannot_be_served_as_asked_is_refused_by_its_cause(client, messages, options, message):
    with pytest.raises(openai.BadRequestError, match=message):
        ask(client, messages, **options)


def test_oversized_and_malformed_bodies_are_refused_and_a_long_observation_is_cut(client):
    url, as_json = f"{client.url}/chat/completions", {"Content-Type": "application/json"}
    with httpx.Client(trust_env=False) as http:
        for body in (b" " * (MAX_REQUEST_BYTES + 1), iter([b" " * MAX_REQUEST_BYTES] * 2)):
            assert http.post(url, content=body, headers=as_json).status_code == 413
        for body in (b"{", b"[]", b"\xff", b"[" * 100_000):
            assert http.post(url, content=body, headers=as_json).status_code == 400
        assert http.post(url, content=json.dumps({"messages": [seen("Go.")]})).status_code == 415
        assert http.get(f"{client.url}/models", headers={"Host": "elsewhere.test"}).status_code == 403
    assert ask(client, [seen("A wall. " * 3000)]).foresay["prompt_cut"]


def test_a_key_is_required_once_it_is_set_and_for_any_address_but_loopback(tiny_run, tmp_path, monkeypatch):
    with served(tiny_run, key="secret") as client:
        assert ask(client, [seen("Go.")]).foresay["action"] in DOORS
        with pytest.raises(openai.AuthenticationError):
            ask(client.with_options(api_key="wrong"), [seen("Go.")])
        with pytest.raises(InputError, match="the key was refused"):
            foresay.rollout(tiny_run, tmp_path / "out.jsonl", server=client.url)
        monkeypatch.setenv("FORESAY_API_KEY", "secret")
        assert foresay.rollout(tiny_run, tmp_path / "out.jsonl", server=client.url).steps
    monkeypatch.delenv("FORESAY_API_KEY")
    monkeypatch.setattr("foresay.serving.server.listen", lambda *_: pytest.fail("it began to listen"))
    with pytest.raises(InputError, match="Put a key"):
        serve(tiny_run, host="0.0.0.0")


def test_it_is_never_played_as_someone_elses_server_which_would_double_the_prompt(
    client, tiny_run, tmp_path, monkeypatch
):
    with pytest.raises(InputError, match="gives no logprobs"):
        foresay.rollout(tiny_run, tmp_path / "out.jsonl", server=client.url, signals=["logprobs"])
    monkeypatch.setattr("foresay.rollouts.remote._list_models", lambda _: [])
    with pytest.raises(InputError, match="didn't list its agent"):
        foresay.rollout(tiny_run, tmp_path / "out.jsonl", server=client.url)


def test_a_port_that_is_taken_is_refused_before_the_model_is_loaded(tmp_path):
    with listen("127.0.0.1", 0) as taken, pytest.raises(InputError, match="another --host or --port"):
        serve(tmp_path / "no-run", port=taken.getsockname()[1])


def test_waiting_requests_share_a_batch_and_one_that_fails_fails_alone(client, monkeypatch):
    sizes, respond = [], client.responder.respond

    def noting(chats):
        sizes.append(len(chats))
        if any(chat.observation == "bad" for chat in chats):
            raise InputError("no room")
        return respond(chats)

    monkeypatch.setattr(client.responder, "respond", noting)
    batcher = Batcher(client.responder, batch_requests=4)
    futures = [batcher.submit(ChatRequest((), text, tuple(DOORS))) for text in [*"abcd", "bad", "e"]]
    with batcher:
        pass
    assert sizes == [4, 2, 1, 1]
    assert [bool(future.exception()) for future in futures] == [False] * 4 + [True, False]


def test_memory_stays_flat_under_many_clients(tiny_run):
    with served(tiny_run, cache_tokens=3000) as client:
        kv, lock, capacities = client.responder._player.local.network.cache, threading.Lock(), []

        def converse(number):
            messages = []
            for turn in range(2):
                messages.append(seen(f"{number} {turn}. " + "The wall is bare. " * 8))
                messages.append(ask(client, messages).choices[0].message)
            with lock:
                capacities.append(kv.capacity)

        with ThreadPoolExecutor(4) as clients:
            list(clients.map(converse, range(60)))
        assert 2000 < client.responder.cache.tokens <= 3000
        assert max(capacities) < 8000  # Keeping every conversation would take over 12,000 tokens.


def test_a_served_agent_chooses_and_escalates_as_a_local_one_does(tiny_run, tmp_path):
    def oracle(steps, observation, admissible):
        return "left" if "Go left" in observation else "right"

    gate = foresay.Gate(1.0)
    for cache_tokens in (2**17, 0):
        with served(tiny_run, gate=gate, escalate=oracle, best_of=2, cache_tokens=cache_tokens) as client:
            result = foresay.rollout(tiny_run, tmp_path / "out.jsonl", tasks=6, server=client.url)
        assert (result.withheld, result.won_after_escalating, result.escalated_steps) == (
            12,
            12,
            result.steps,
        )
        episodes = list(read_episodes(result.path))
        assert episodes[0].provenance.sampling["best_of"] == 2
        assert {step.confidence for episode in episodes for step in episode.steps[1:]} == {None}


def test_escalating_to_a_served_run_equals_escalating_to_that_run(tiny_run, tmp_path):
    def played(stronger):
        agent = foresay.Agent.load(tiny_run, gate=foresay.Gate(0.0), escalate=stronger, temperature=0)
        agent.act("Go left.", DOORS)
        agent._player.policy._gate = foresay.Gate(1.0)
        steps = [agent.act(text, ["wait"]) for text in ("Go right.", "Go on.")]
        return [replace(step, played_by="") for step in steps]

    with served(tiny_run) as client:
        assert played(client.url) == played(tiny_run)


def test_the_manuals_example_talks_to_the_command(tiny_run, capsys):
    command = [Path(sys.executable).with_name("foresay"), "serve", tiny_run, "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            url = next(
                found[0] for line in server.stderr if (found := re.search(r"http://127\.0\.0\.1:\d+", line))
            )
            [example] = [block for block in blocks("serving.md", "python") if "OpenAI(" in block]
            exec(example.replace("http://localhost:8000", url), {})
            server.send_signal(signal.SIGINT)
            assert "Traceback" not in server.communicate(timeout=30)[1]
        finally:
            server.kill()
    assert re.fullmatch(r"((left|right) 0\.\d+ False\n){2}", capsys.readouterr().out)
