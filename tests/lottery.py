"""An environment whose true chances are known, whatever the policy."""

import gymnasium

ODDS = {"poor": 0.2, "good": 0.8}


class Lottery(gymnasium.Env):
    """Three steps, then a win by the odds last shown. They are drawn anew after the first step.

    With `cliff`, "jump" is admissible too, and loses for certain.
    """

    observation_space = action_space = gymnasium.spaces.Text(200)

    def __init__(self, cliff=False):
        self.actions = ["wait", "rest", "go north", *["jump"] * cliff]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps, self.fallen = 0, False
        return f"Ticket {options['task_id']}.", {"admissible": self.actions}

    task_ids = tuple(range(2000))

    def oracle(self):
        return "wait"

    def step(self, action):
        self.steps += 1
        self.fallen |= action == "jump"
        if self.steps == 1:
            self.odds = str(self.np_random.choice(list(ODDS)))
        won = self.steps == 3 and not self.fallen and self.np_random.random() < ODDS[self.odds]
        text = "take key " * 3 if self.odds == "good" else "Dark. " * 3
        return (
            f"{text}The odds are {self.odds}.",
            0.0,
            self.steps == 3,
            False,
            {"admissible": self.actions, "success": won},
        )
