"""Running an app on a free loopback port, in a thread of the test."""

import threading
from contextlib import contextmanager

import openai

from foresay.rollouts.player import Uses, load_player
from foresay.serving.responder import Responder
from foresay.serving.server import create_app, http_server, listen


@contextmanager
def running(app):
    """Yields the app's address. The socket listens at once, so a request waits until the server has started."""
    server = http_server(app)
    with listen("127.0.0.1", 0) as listener:
        address = f"http://127.0.0.1:{listener.getsockname()[1]}"
        thread = threading.Thread(target=server.run, args=[[listener]], daemon=True)
        thread.start()
        try:
            yield address
        finally:
            server.should_exit = True
            thread.join()


@contextmanager
def served(run, *, key="", cache_tokens=2**17, temperature=None, **uses):
    """Yields the official client, with the server's `responder` and `url` on it."""
    responder = Responder(load_player(run, Uses(**uses), temperature=temperature), cache_tokens)
    with (
        running(create_app(responder, key=key)) as address,
        openai.OpenAI(base_url=f"{address}/v1", api_key=key or "none", max_retries=0) as client,
    ):
        client.responder, client.url = responder, f"{address}/v1"
        yield client
