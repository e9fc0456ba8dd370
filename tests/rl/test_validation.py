"""Watching a run: validation, the best agent, stopping early, ties, and resuming by content."""

import shutil

import pytest

import foresay
from foresay.common.errors import InputError
from foresay.config.loading import load_settings
from tests.rl.runs import assert_same_weights, metrics

WATCHED = {"validation.every": 1, "validation.tasks": 9, "test.before": False, "train.learning_rate": 0.02}


def test_validation_is_logged_keeps_the_best_agent_and_leaves_training_alone(tiny_preset, tmp_path):
    run = foresay.train(tiny_preset, tmp_path / "watched", WATCHED)
    assert_same_weights(
        run.path, foresay.train(tiny_preset, tmp_path / "not", WATCHED | {"validation.every": 0}).path
    )
    rows = metrics(run.path)
    for number, row in enumerate(rows, start=1):
        played = foresay.evaluate(run.validation_episodes(number), resamples=10)
        [measured], stated = played.runs.values(), played.estimators["stated"]["all"]
        assert (row["validation/success"], row["validation/ece"]) == pytest.approx(
            (measured.success_rate.value, stated["ece"].value)
        )
    best = max(reversed(rows), key=lambda row: row["validation/success"])["iteration"]
    episode = next(foresay.read_episodes(run.validation_episodes(best)))
    assert foresay.Agent.load(run.best).provenance.model == episode.provenance.model
    assert ">>> <action>" in run.transcripts.read_text()


def test_training_stops_when_validation_gets_worse_and_stays_stopped(tiny_preset, tmp_path):
    chosen = WATCHED | {"validation.patience": 1, "validation.best_by": "brier", "train.iterations": 30}
    run = foresay.train(tiny_preset, tmp_path, chosen)
    *improving, last = (row["validation/brier"] for row in metrics(tmp_path))
    assert improving == sorted(improving, reverse=True) and last > improving[-1] and len(improving) < 29
    shutil.rmtree(run.adapter)
    foresay.train(tiny_preset, tmp_path, chosen, resume=True)
    assert len(metrics(tmp_path)) == len(improving) + 1


def test_a_run_in_which_every_group_ties_says_why(tiny_preset, tmp_path, caplog):
    foresay.train(tiny_preset, tmp_path, {"env.name": "tests.rl.games:FirstCounts", "env.task": "none"})
    assert "Every group of 4 iterations tied" in caplog.text and "No episode succeeded" in caplog.text


def test_a_run_resumes_on_moved_data_and_weights_and_not_on_changed_ones(tiny_preset, tiny_model, tmp_path):
    def question_file(name, answer):
        rows = (f'{{"prompt": "Say {n}.", "answer": "{answer}"}}\n' for n in range(40))
        (tmp_path / name).write_text("".join(rows))
        return {"env.data": str(tmp_path / name)}

    chosen = {"env.name": "dataset", "env.max_steps": None, "env.reward": "tests.rl.games:has_answer"}
    assert load_settings(tiny_preset, chosen).sampling.reply_tokens == 256
    chosen |= {"sampling.reply_tokens": 2, "train.iterations": 1, "test.before": False}
    foresay.train(tiny_preset, tmp_path / "run", chosen | question_file("first.jsonl", "e"))
    moved = {"model.name": str(shutil.copytree(tiny_model, tmp_path / "model")), "train.iterations": 2}
    foresay.train(
        tiny_preset, tmp_path / "run", chosen | moved | question_file("moved.jsonl", "e"), resume=True
    )
    assert len(metrics(tmp_path / "run")) == 2
    with pytest.raises(InputError, match=r"the content of env\.data"):
        foresay.train(
            tiny_preset, tmp_path / "run", chosen | moved | question_file("moved.jsonl", "o"), resume=True
        )
