"""An OpenEnv server: `pip install openenv`, then `uvicorn guess_server:app --port 8000`."""

import random

from openenv.core.env_server import Action, Environment, Observation, State, create_app


class Guess(Action):
    number: int


class Hint(Observation):
    text: str


class GuessingGame(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True

    def reset(self, seed: int | None = None, **options: object) -> Hint:
        self.secret = random.Random(seed).randint(1, 9)
        return Hint(text="Guess my number, from 1 to 9.")

    def step(self, action: Guess, **options: object) -> Hint:
        if action.number == self.secret:
            return Hint(text="Right.", reward=1.0, done=True)
        return Hint(text="Higher." if action.number < self.secret else "Lower.")

    @property
    def state(self) -> State:
        return State()


app = create_app(GuessingGame, Guess, Hint, max_concurrent_envs=8)
