"""The example's OpenEnv server and others, under one address. It runs in a Python that has `openenv`."""

import socket
from typing import Literal

import uvicorn
from fastapi import FastAPI
from fastmcp import FastMCP
from guess_server import Guess, GuessingGame, Hint, app
from openenv.core.env_server import Action, Observation, State, create_app
from openenv.core.env_server.mcp_environment import MCPEnvironment
from openenv.core.env_server.mcp_types import CallToolAction, CallToolObservation


class Move(Action):
    way: Literal["up", "down"]
    steps: int


class Ladder(GuessingGame):
    def step(self, action, **options):
        if action.steps < 0:
            raise RuntimeError("the rung broke")
        return Hint(text="There.", done=True, metadata={"success": action.way == "up"})


class Adder(MCPEnvironment):
    SUPPORTS_CONCURRENT_SESSIONS = True

    def __init__(self):
        server = FastMCP("adder")

        @server.tool
        def add(a: int, b: int) -> int:
            """Add two numbers."""
            return a + b

        super().__init__(server)

    def reset(self, seed=None, **options):
        return Observation(metadata={"task": "Add 2 and 3."})

    def _step_impl(self, action, **options):
        raise NotImplementedError

    @property
    def state(self):
        return State()


servers = FastAPI()
servers.mount("/guess", app)
servers.mount("/single", create_app(GuessingGame, Guess, Hint))
servers.mount("/ladder", create_app(Ladder, Move, Hint, max_concurrent_envs=8))
servers.mount("/adder", create_app(Adder, CallToolAction, CallToolObservation, max_concurrent_envs=8))
listener = socket.create_server(("127.0.0.1", 0))
print(listener.getsockname()[1], flush=True)
uvicorn.Server(uvicorn.Config(servers, log_level="critical")).run([listener])
