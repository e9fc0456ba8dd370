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
    assert max(len(episode.steps) for episode in episodes) == 6
    assert {(step.confidence, step.scores["logprob-mean"]) for e in episodes for step in e.steps} == {
        (0.85, None)
    }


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
