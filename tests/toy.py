"""Small Gymnasium environments, written as a user would write them."""

import os
import subprocess
import time
from pathlib import Path

import gymnasium


class Doors(gymnasium.Env):
    """Pick the named door, one to `rooms` times in a row. A wrong door loses."""

    instructions = "Take the door that is named."
    observation_space = action_space = gymnasium.spaces.Text(200)
    task_ids = tuple(f"hall-{number}" for number in range(60))

    def __init__(self, rooms=3, padding=0):
        self.rooms, self.padding = rooms, padding

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.number = int(options["task_id"].removeprefix("hall-"))
        self.left = 1 + self.number % self.rooms
        return self._look()

    def oracle(self):
        return ("left", "right")[(self.number + self.left) % 2]

    def step(self, action):
        right = action == self.oracle()
        self.left -= 1
        text, info = self._look()
        return text, 0.0, not right or self.left == 0, False, info | {"success": right and self.left == 0}

    def _look(self):
        text = f"You are in room {self.left}. Go {self.oracle()}." + " The wall is bare." * self.padding
        return text, {"admissible": ["left", "right"]}


class Treadmill(Doors):
    """Even halls end after one step and odd halls after six, by a coin."""

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed, options=options)
        self.left = 6 if self.number % 2 else 1
        return self._look()

    def step(self, action):
        self.left -= 1
        text, info = self._look()
        return (
            text,
            0.0,
            self.left == 0,
            False,
            info | {"success": self.left == 0 and self.np_random.random() < 0.5},
        )


class Faulty(Doors):
    """Breaks in the named way on any step of `hall`, or in its reset or oracle."""

    def __init__(self, fault, hall=None, log=None):
        super().__init__()
        self.fault, self.hall, self.log = fault, hall, log

    def reset(self, *, seed=None, options=None):
        if self.fault == "reset" and self.hall in (None, options["task_id"]):
            raise RuntimeError("the hall is locked")
        return super().reset(seed=seed, options=options)

    def oracle(self):
        if self.fault == "oracle":
            raise KeyError("no map")
        return super().oracle()

    def _look(self):
        return f"You are in room {self.left}. Go {super().oracle()}.", {"admissible": ["left", "right"]}

    def step(self, action):
        if self.log:
            child = subprocess.Popen(["sleep", "600"])
            with Path(self.log).open("a") as file:
                file.write(f"{os.getpid()} {child.pid}\n")
        if self.hall in (None, f"hall-{self.number}"):
            if self.fault == "hang":
                time.sleep(600)
            if self.fault == "die":
                os._exit(3)
            if self.fault == "exit":
                raise SystemExit("the model said exit()")
            if self.fault == "raise":
                raise RuntimeError("the floor gave way")
            if self.fault == "silent":
                return "Over.", 1.0, True, False, {}
        return super().step(action)


class Stalling(Treadmill):
    """Takes an uneven few milliseconds a step. `hall` doesn't answer until the file `signal` exists."""

    def __init__(self, hall=None, signal=None):
        super().__init__()
        self.hall, self.signal = hall, signal

    def step(self, action):
        time.sleep(os.urandom(1)[0] / 10_000)
        while self.hall == f"hall-{self.number}" and not Path(self.signal).exists():
            time.sleep(0.01)
        return super().step(action)


class Seeded(gymnasium.Env):
    """Lists no tasks and no actions, and never ends."""

    observation_space = action_space = gymnasium.spaces.Text(200)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return f"Your number is {self.np_random.integers(10**9)}.", {}

    def step(self, action):
        return "Go on.", 0.0, False, False, {}


gymnasium.register("Seeded-v0", "tests.toy:Seeded", max_episode_steps=2)
