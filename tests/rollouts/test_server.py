"""Playing against an OpenAI-compatible endpoint: a real one, and a scripted one for faults and logprobs."""

import json
import math
import os
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

import foresay
from foresay.common.errors import InputError
from foresay.episodes.jsonl import read_episodes

pytest.importorskip("openai")
KEY = "sk-not-a-real-key"
OPENING = [{"<action>": 1}, {"left": 0.5, "right": 0.5}, {"</action><conf>": 1}]


def completion(*tokens):
    """Each token is its alternatives with their chances. The first of them is the one that was drawn."""
    listed = [
        [{"token": text, "logprob": math.log(chance)} for text, chance in each.items()] for each in tokens
    ]
    content = [each[0] | {"top_logprobs": each} for each in listed]
    message = {"role": "assistant", "content": "".join(each["token"] for each in content)}
    return 200, {"choices": [{"message": message, "logprobs": {"content": content}}]}


SOUND = completion(*OPENING, {"85": 1}, {"</conf>": 1})
DRAWN = completion(*OPENING, {"30": 0.2, "80": 0.8}, {"</conf>": 1})
NO_LOGPROBS = 200, {"choices": [{"message": DRAWN[1]["choices"][0]["message"]}]}


@contextmanager
def serving(respond):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            status, body = respond(
                json.loads(self.rfile.read(int(self.headers["Content-Length"]))), self.headers
            )
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("retry-after-ms", "1")
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/v1"
        server.shutdown()


def play(preset, folder, respond, overrides=None, **options):
    with serving(respond) as url:
        foresay.rollout(preset, folder / "out.jsonl", overrides, server=url, **options)
    return list(read_episodes(folder / "out.jsonl"))


@pytest.mark.parametrize(
    ("number", "confidence"),
    [
        ([{"40": 0.2, "70": 0.5, "high": 0.9}], 0.70),
        ([{"4": 0.6, "7": 0.4}, {"0": 0.3, "5": 0.7}], 0.45),
        ([{"4": 0.3, "7": 0.7}, {"0": 1}], 0.745),
        ([{"1": 1}, {"0": 1}, {"0": 1}], 1.0),
        ([{"5": 1}], 0.05),
    ],
)
def test_the_likeliest_number_is_read_from_the_logprobs(tiny_preset, tmp_path, number, confidence):
    reply = completion(*OPENING, *number, {"</conf>": 1})
    [step, *_] = play(tiny_preset, tmp_path, lambda *_: reply, tasks=1, signals=["logprobs"])[0].steps
    assert (step.confidence, step.scores["logprob-action"]) == pytest.approx((confidence, math.log(0.5)))


def test_requests_are_bounded_and_retried(tiny_preset, tmp_path):
    flying, most, seen = [], [0], set()

    def respond(request, _):
        flying.append(1)
        most[0] = max(most[0], len(flying))
        time.sleep(0.03)
        flying.pop()
        again = request["seed"] in seen
        seen.add(request["seed"])
        return SOUND if again else (429, {})

    episodes = play(tiny_preset, tmp_path, respond, {"compute.server_requests": 3})
    assert [episode.steps[0].confidence for episode in episodes] == [0.85] * 8
    assert 1 < most[0] <= 3


def test_a_failing_server_loses_episodes_and_the_key_reaches_no_file_or_message(
    tiny_preset, tmp_path, monkeypatch
):
    monkeypatch.setenv("FORESAY_API_KEY", KEY)

    def respond(request, headers):
        return (
            SOUND
            if request["max_tokens"] == 1
            else (500, {"error": f"failed for {headers['Authorization']}"})
        )

    assert all("Bearer [key]" in lost.error for lost in play(tiny_preset, tmp_path, respond, tasks=1))
    with pytest.raises(InputError, match="the key was refused") as refusal:
        play(tiny_preset, tmp_path / "other", lambda *_: (401, {"error": f"wrong key {KEY[:9]}"}))
    assert KEY[:9] not in str(refusal.value) + (tmp_path / "out.jsonl").read_text()


def test_openais_own_key_is_not_sent_elsewhere(tiny_preset, tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    sent = []
    play(tiny_preset, tmp_path, lambda _, headers: sent.append(str(headers)) or SOUND, tasks=1)
    assert sent and KEY not in "".join(sent)


def test_a_server_without_logprobs_or_with_a_short_context_still_serves(tiny_preset, tmp_path):
    def respond(request, _):
        if "logprobs" in request or len(request["messages"]) > 5:
            return 400, {
                "error": "no logprobs" if "logprobs" in request else "over the maximum context length"
            }
        return 200, {"choices": [{"message": SOUND[1]["choices"][0]["message"]}]}

    episodes = play(tiny_preset, tmp_path, respond, {"env.name": "tests.toy:Treadmill"}, signals=["logprobs"])
    longest = max(episodes, key=lambda episode: len(episode.steps))
    assert [step.prompt_cut for step in longest.steps] == [False] * 3 + [True] * 3
    assert {(step.confidence, step.scores["logprob-mean"]) for e in episodes for step in e.steps} == {
        (0.85, None)
    }


@pytest.mark.parametrize(
    ("refused", "words", "recorded", "confidence"),
    [
        (lambda request: False, "", None, 0.8),
        (lambda request: request["top_logprobs"] > 5, "At most 5 logprobs.", ["top_logprobs=5"], 0.8),
        (lambda request: "logprobs" in request, "Bad request.", ["no logprobs"], 0.3),
        (lambda request: "seed" in request, "Bad request.", ["no seed"], 0.8),
        (lambda request: "max_tokens" in request, "No max_tokens.", ["max_completion_tokens"], 0.8),
        (lambda request: "top_p" in request, "Give temperature or top_p, not both.", ["no top_p"], 0.8),
        (lambda request: request["max_tokens"] == 1, "max_tokens or the limit was reached", None, 0.8),
        (lambda request: request["messages"][0]["role"] == "system", "No system.", ["no system role"], 0.8),
    ],
)
def test_what_a_server_refuses_is_adapted_to_said_and_recorded(
    tiny_preset, tmp_path, caplog, refused, words, recorded, confidence
):
    sent = []

    def respond(request, _):
        sent.append(request)
        if refused(request):
            return 400, {"error": words}
        return DRAWN if "logprobs" in request else NO_LOGPROBS

    episode = play(tiny_preset, tmp_path, respond, {"env.system": "Be brief."}, tasks=1)[0]
    assert (episode.provenance.sampling.get("server"), episode.steps[0].confidence) == (recorded, confidence)
    assert sent[-1].get("top_p") == (None if recorded == ["no top_p"] else 1)
    assert sent[-1]["messages"][0]["content"].startswith("Be brief.")
    assert ("provenance records this" in caplog.text) == bool(recorded)


def test_logprobs_that_a_server_leaves_out_in_silence_are_recorded(tiny_preset, tmp_path):
    episode = play(tiny_preset, tmp_path, lambda *_: NO_LOGPROBS, tasks=1)[0]
    assert episode.provenance.sampling["server"] == ["no logprobs"]


def test_a_token_with_no_logprob_leaves_the_score_missing(tiny_preset, tmp_path):
    status, body = completion(*OPENING, {"85": 1}, {"</conf>": 1})
    body["choices"][0]["logprobs"]["content"][1]["logprob"] = None
    step = play(tiny_preset, tmp_path, lambda *_: (status, body), tasks=1, signals=["logprobs"])[0].steps[0]
    assert (step.confidence, step.scores["logprob-mean"]) == (0.85, None)


@pytest.mark.parametrize(
    ("text", "finish", "said"),
    [
        ("<action>jump</action><conf>50</conf>", "stop", "not admissible"),
        ("I would go left.", "stop", "no action that can be read"),
        ("<action>left</action><conf>high</conf>", "stop", "no confidence that can be read"),
        ("<think>Hm", "length", "were cut off"),
    ],
)
def test_bad_replies_are_reported(tiny_preset, tmp_path, caplog, text, finish, said):
    reply = 200, {"choices": [{"message": {"content": text}, "finish_reason": finish}]}
    episode = play(tiny_preset, tmp_path, lambda *_: reply, tasks=1)[0]
    assert any(said in line and text in line for line in caplog.messages)
    assert episode.steps[0].reply_cut == (finish == "length")


def test_transformers_serve_gives_the_replies_of_the_same_model_here(tiny_preset, tiny_model, tmp_path):
    pytest.importorskip("uvicorn")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [
        Path(sys.executable).with_name("transformers"),
        "serve",
        tiny_model,
        "--host=127.0.0.1",
        f"--port={port}",
    ]
    greedy = {"sampling.temperature": 0, "sampling.constrained": False, "sampling.reply_tokens": 5}
    with subprocess.Popen(
        [*command, "--dtype=float32", "--device=cpu"], env=os.environ | {"HF_HUB_OFFLINE": "1"}
    ) as server:
        try:
            deadline = time.monotonic() + 180
            while True:
                with socket.socket() as probe:
                    if probe.connect_ex(("127.0.0.1", port)) == 0:
                        break
                assert server.poll() is None and time.monotonic() < deadline
                time.sleep(0.2)
            foresay.rollout(
                tiny_preset, tmp_path / "theirs.jsonl", greedy, server=f"http://127.0.0.1:{port}/v1"
            )
        finally:
            server.kill()
    foresay.rollout(tiny_preset, tmp_path / "ours.jsonl", greedy)
    theirs, ours = (
        [e.steps[0].reply for e in read_episodes(tmp_path / f"{n}.jsonl")] for n in ("theirs", "ours")
    )
    assert all(ours)
    assert theirs == ours
