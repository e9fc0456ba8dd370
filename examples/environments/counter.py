"""An environment class as TRL's GRPOTrainer takes it."""

import random


class Counter:
    def reset(self, **row: object) -> str:
        self.count, self.target = 0, random.randint(1, 9)
        return f"Bring the counter from 0 to {self.target}."

    def add(self, amount: int) -> int:
        """Add to the counter.

        Args:
            amount: How much to add. It may be negative.

        Returns:
            The counter's new value.
        """
        self.count += amount
        return self.count

    def get_reward(self) -> float:
        return float(self.count == self.target)
