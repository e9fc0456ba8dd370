"""Environments in which it is plain what there is to learn."""

from tests.toy import Doors


class Habit(Doors):
    """Going left twice wins."""

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed, options=options)
        self.left = 2
        return self._look()

    def oracle(self):
        return "left"


class Omens(Doors):
    """Two steps, whose actions don't matter. With a key in sight nine in ten win, and without it two."""

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed, options=options)
        self.left = 2
        return self._look()

    def step(self, action):
        self.left -= 1
        won = self.left == 0 and self.np_random.random() < (0.9 if self.number % 2 else 0.2)
        text, info = self._look()
        return text, 0.0, self.left == 0, False, info | {"success": bool(won)}

    def _look(self):
        return "take key from box" if self.number % 2 else "go north", {"admissible": ["left", "right"]}


class FirstCounts(Doors):
    """One step. In `task` a coin decides, and every other task is lost."""

    def __init__(self, task):
        super().__init__()
        self.task = task

    def step(self, action):
        return (
            "Over.",
            0.0,
            True,
            False,
            {"success": f"hall-{self.number}" == self.task and self.np_random.random() < 0.5},
        )


def has_answer(action, answer, **_):
    return float(answer in action)
