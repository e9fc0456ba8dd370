"""The quickstart's own model, tokenizer and games, in a few steps of each stage."""

import json

import foresay
from foresay.episodes.jsonl import read_episodes


def test_the_quickstart_runs_and_trains_on_what_it_sampled(public_data, tmp_path):
    """Like the other tests that need more than the repository, it runs only with FORESAY_TEST_DATA set."""
    small = {
        "warmup.steps": 1,
        "warmup.episodes": 1,
        "train.iterations": 1,
        "train.tasks": 2,
        "confidence.passes": 1,
        "test.tasks": 2,
        "test.before": False,
    }
    run = foresay.train("quickstart", tmp_path, small | {"env.games": 2, "model.dtype": "float32"})
    assert json.loads(run.metrics.read_text())["logprob_gap"] < 1e-4
    steps = [step for episode in read_episodes(run.after) for step in episode.steps]
    assert len(steps) >= 8
    assert all(step.action in step.admissible and step.confidence is not None for step in steps)
