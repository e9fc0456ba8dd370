"""A reward function. It gets the agent's answer, and the row's columns by name."""


def reward(action: str, answer: str, **row: object) -> float:
    if action.strip() == answer:
        return 1.0
    return 0.1 if action.strip().isdigit() else 0.0  # A number is better than prose.
