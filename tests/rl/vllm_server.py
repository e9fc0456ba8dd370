"""A real vLLM server on loopback, and proxies in front of it that stand for further or faulty servers."""

import json
import os
import signal
import subprocess
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import torch
import urllib3
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig

from tests import tiny
from tests.rl.runs import free_port

MAX_LENGTH = 1024


def save_model(folder, seed=0):
    """A tiny model with what real ones have: a padded vocabulary, and sampling defaults of its own."""
    torch.manual_seed(seed)
    config = AutoConfig.for_model(
        "llama",
        vocab_size=len(tiny.tokenizer()) + 24,
        hidden_size=64,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_key_value_heads=1,
        initializer_range=0.1,
        bos_token_id=1,
        eos_token_id=0,
    )
    model = AutoModelForCausalLM.from_config(config)
    model.generation_config = GenerationConfig(
        do_sample=True, temperature=0.6, top_k=5, top_p=0.8, repetition_penalty=1.3, eos_token_id=0
    )
    model.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder


class Server:
    """`vllm serve` by the script `serve`, with vLLM's own defaults wherever the docs' command has no flag."""

    def __init__(self, serve, model, log):
        port, self.model, self._log = free_port(), model, log
        self.url = f"http://127.0.0.1:{port}"
        self._command = [serve, str(model), "--port", port, "--max-model-len", str(MAX_LENGTH)]
        self._command += ["--generation-config", "auto", "--max-loras", "1", "--max-logprobs", "20"]
        self._command += ["--kv-cache-memory-bytes", "40000000"]

    def start(self):
        with self._log.open("a") as log:
            self._process = subprocess.Popen(self._command, stdout=log, stderr=log, start_new_session=True)

    def wait_until_ready(self):
        while True:
            assert self._process.poll() is None, self._log.read_text()[-4000:]
            try:
                return adapters(self.url)
            except urllib3.exceptions.HTTPError:
                time.sleep(0.3)

    def kill(self):
        os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()


def adapters(url):
    """The names of the adapters that the server has loaded."""
    cards = urllib3.request("GET", f"{url}/v1/models", retries=False).json()["data"]
    return [card["id"] for card in cards if card["parent"]]


@contextmanager
def proxy(url, intercept=lambda path, body: None):
    """Yield a URL that leads to the server, and the requests that pass, as (path, body).

    `intercept` may change a request's body, or give a status and a body to answer with.
    """
    seen, pool = [], urllib3.PoolManager(maxsize=64, retries=False)

    class Handler(BaseHTTPRequestHandler):
        def relay(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"] or 0)) or "null")
            seen.append((self.path, body))
            if not (answer := intercept(self.path, body)):
                response = pool.request(self.command, url + self.path, json=body)
                answer = response.status, response.data
            self.send_response(answer[0])
            self.end_headers()
            self.wfile.write(answer[1])

        do_GET = do_POST = relay

        def log_message(self, *_):
            pass

    class Listener(ThreadingHTTPServer):
        request_queue_size = 128

    with Listener(("127.0.0.1", 0), Handler) as listener:
        threading.Thread(target=listener.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{listener.server_port}", seen
        finally:
            listener.shutdown()
