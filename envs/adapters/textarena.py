"""A game for one player from TextArena."""

from importlib.metadata import version
from typing import Any

from ...common.errors import InputError, nearest
from .base import Adapter, Transition, import_extra, making, require_success_at


class TextArenaEnv(Adapter):
    """`id` is TextArena's, and any further option goes to `textarena.make`."""

    def __init__(self, id: str, success_at: float | None = None, **options: Any) -> None:
        textarena = import_extra("textarena", "textarena")
        registry = textarena.envs.registration.ENV_REGISTRY
        if id not in registry:
            raise InputError(
                f"env.id: TextArena has no game {id!r}. The nearest is {nearest(str(id), registry)!r}."
            )
        require_success_at(success_at, id)
        with self.own_randomness(), making(id):
            self._env = textarena.make(id, **options)
            try:
                self._env.reset(num_players=1, seed=0)
            except (AssertionError, ValueError) as error:
                raise InputError(
                    f"env.id: {id} can't be played alone ({error}). Choose a game for one player."
                ) from error
        # Its wrappers repeat the whole game in each observation, and the agent's conversation has that already.
        self._game = self._env
        while isinstance(self._game, textarena.Wrapper):
            self._game = self._game.env
        self._own_action = textarena.ObservationType.PLAYER_ACTION
        self.version = f"{id}, textarena {version('textarena')}"
        if turns := self._game.state.max_turns:
            # An invalid move may be tried again without using a turn, and the game must get to end itself.
            self.max_steps = (turns + 1) * (1 + getattr(self._game.state, "error_allowance", 1))

    def reset(self, *, seed: int) -> tuple[str, dict[str, Any]]:
        self.reseed(seed)
        with self.own_randomness():
            self._env.reset(num_players=1, seed=seed)
        return self._news(), {}

    def step(self, action: str) -> Transition:
        with self.own_randomness():
            done, _ = self._env.step(action)
        reward = self._env.close()[0][0] if done else 0.0
        return self._news(), reward, done, False, {}

    def _news(self) -> str:
        _, messages = self._game.get_observation()
        return "\n".join(text for _, text, kind in messages if kind != self._own_action)
