"""`foresay serve`: a trained agent as an OpenAI-style chat endpoint."""

import asyncio
import logging
import os
import socket
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from ipaddress import ip_address
from pathlib import Path
from secrets import compare_digest
from typing import Any

from ..common.errors import InputError
from ..gate.gate import Gate
from ..policy.exchange import NoAnswer
from ..rollouts.escalation import ActionFunction
from ..rollouts.player import Uses, as_gate, load_player
from .batcher import Batcher
from .protocol import completion, events, parse_request
from .responder import Responder

try:
    import uvicorn
    from fastapi import APIRouter, Depends, FastAPI, Request
    from fastapi.responses import JSONResponse, Response
    from starlette.exceptions import HTTPException
except ImportError as error:
    raise InputError('foresay serve needs FastAPI and uvicorn. Run: pip install ".[serve]"') from error

log = logging.getLogger(__name__)

MAX_REQUEST_BYTES = 2**20
_KEY_VARIABLE = "FORESAY_API_KEY"
_MAX_CONNECTIONS = 1024  # Past these, a request gets 503, so that the queue can't outgrow the memory.


def serve(
    source: str | Path,
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    gate: str | Path | Gate | None = None,
    escalate: str | Path | ActionFunction | None = None,
    escalate_model: str | None = None,
    best_of: int = 1,
    choose: str = "stated",
    estimators: Sequence[str | Path] = (),
    temperature: float | None = None,
    batch_requests: int = 64,
    cache_tokens: int = 2**17,
    device: str | None = None,
    model: str | None = None,
) -> None:
    """Serve an agent until the process is told to stop. The arguments not listed here are those of `Agent.load`.

    Args:
        source: A run, a checkpoint, an export, or an export's name on the Hugging Face Hub.
        host: The address to listen on. Any but loopback needs a key in FORESAY_API_KEY.
        port: The port to listen on. 0 takes any free one.
        batch_requests: The most requests that are answered in one batch.
        cache_tokens: Conversations are kept, with their KV caches, up to this many tokens in all.
    """
    if batch_requests < 1 or cache_tokens < 0:
        raise InputError("Give 1 or more --batch-requests, and 0 or more --cache-tokens.")
    key = os.environ.get(_KEY_VARIABLE, "").strip()
    if not key and not _is_loopback(host):
        raise InputError(f"Other machines can reach {host}. Put a key for them in {_KEY_VARIABLE}.")
    uses = Uses(as_gate(gate), best_of, choose, escalate, escalate_model)
    with listen(host, port) as listener:  # A port that is taken shows before the model is loaded.
        responder = Responder(load_player(source, uses, estimators, temperature, device, model), cache_tokens)
        address = f"[{host}]" if ":" in host else host
        log.info(f"Serving {source} at http://{address}:{listener.getsockname()[1]}/v1")
        if uses.gate:
            log.info(uses.gate.promise())
        http_server(create_app(responder, batch_requests, key)).run([listener])


def listen(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET
        )
    except OSError as error:
        raise InputError(
            f"Can't listen on {host}:{port}: {error}. Choose another --host or --port."
        ) from error
    # Connections inherit this. Without it, each response's body would wait 40 ms for its headers' receipt.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def http_server(app: FastAPI) -> uvicorn.Server:
    return uvicorn.Server(uvicorn.Config(app, log_level="warning", limit_concurrency=_MAX_CONNECTIONS))


def create_app(responder: Responder, batch_requests: int = 64, key: str = "") -> FastAPI:
    """The endpoint as an ASGI app. With no `key`, it answers only requests that are addressed to loopback."""
    batcher, name, created = Batcher(responder, batch_requests), responder.provenance.model, int(time.time())

    @asynccontextmanager
    async def running(_: FastAPI) -> AsyncIterator[None]:
        with batcher:
            yield

    async def admit(request: Request) -> None:
        if key and not compare_digest(
            request.headers.get("authorization", "").encode(), f"Bearer {key}".encode()
        ):
            raise HTTPException(401, "The API key is missing or wrong.")
        # A web page can point its own name at this machine, and would then be let in without a key.
        if not key and not _is_loopback(request.url.hostname or ""):
            raise HTTPException(403, f"With no {_KEY_VARIABLE}, this server answers only to localhost.")

    api = APIRouter(prefix="/v1", dependencies=[Depends(admit)])

    @api.get("/models")
    async def models() -> dict[str, Any]:
        listed = {"id": name, "object": "model", "created": created, "owned_by": "foresay"}
        return {"object": "list", "data": [listed | {"foresay": responder.describe()}]}

    @api.post("/chat/completions")
    async def chat_completions(request: Request) -> Response:
        try:
            chat = parse_request(await _read_body(request))
            responder.check(chat)
            reply = await asyncio.wrap_future(batcher.submit(chat))
        except InputError as error:
            raise HTTPException(400, str(error)) from None
        if isinstance(reply, NoAnswer):
            raise HTTPException(502, f"The stronger agent's server gave no answer: {reply.error}")
        if chat.stream:
            return Response("".join(events(reply, name, chat.stream_usage)), media_type="text/event-stream")
        return JSONResponse(completion(reply, name))

    app = FastAPI(lifespan=running, openapi_url=None, exception_handlers={HTTPException: _error_response})
    app.include_router(api)
    app.add_api_route("/health", lambda: {"status": "ok"})
    return app


async def _read_body(request: Request) -> bytes:
    # A browser sends JSON to another site only with that site's leave, which this server never gives.
    if not request.headers.get("content-type", "").startswith("application/json"):
        raise HTTPException(415, "Send the request as JSON, with Content-Type: application/json.")
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > MAX_REQUEST_BYTES:
            raise HTTPException(
                413, f"A request may have {MAX_REQUEST_BYTES:,} bytes. Shorten its observations."
            )
    return bytes(body)


async def _error_response(_: Request, error: Any) -> JSONResponse:
    """An error in the form that OpenAI's clients read."""
    kind = "invalid_request_error" if error.status_code < 500 else "server_error"
    return JSONResponse({"error": {"message": error.detail, "type": kind}}, error.status_code)


def _is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
