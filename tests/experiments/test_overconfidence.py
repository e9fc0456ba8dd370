"""Comparing an agent's confidence with and without tools."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import save_file
from typer.testing import CliRunner

import foresay
from foresay.common.errors import InputError
from foresay.episodes.jsonl import read_episodes, write_episodes
from foresay.episodes.records import Episode, LostEpisode, Step
from foresay.experiments.overconfidence.analysis import compare_setups
from foresay.scripts.cli import app
from tests.envs.samples import own_cache  # noqa: F401

SHORT = {"sampling.reply_tokens": 4, "env.max_steps": 2}
SETUPS = {"search": ["no-search", "search", "noisy-search"], "maths": ["no-code", "code"]}


def episode(task, success, *confidences, attempt=0):
    actions = ["call"] * (len(confidences) - 1) + ["answer"]
    steps = tuple(Step("", *step) for step in zip(actions, confidences, strict=True))
    return Episode(task, attempt, success, steps)


def compared(folder, **setups):
    for setup, episodes in setups.items():
        write_episodes(folder / f"{setup}.jsonl", episodes)
    return compare_setups({setup: folder / f"{setup}.jsonl" for setup in setups}, "call".__eq__)


def test_the_papers_measure_takes_last_steps_on_the_questions_that_no_attempt_got_right(tmp_path):
    bare = [
        episode(task, False, stated) for task, stated in zip("abcde", (0.1, 0.3, 0.9, 0.9, 0.9), strict=True)
    ]
    tool = [
        episode("a", False, 0.99, 0.5),
        episode("b", False, 0.99, 0.9),
        episode("b", False, 0.99, None, attempt=1),
        episode("c", True, 0.8),
        episode("d", False, 0.99, 0.2),
        episode("d", True, 0.99, 0.6, attempt=1),
        LostEpisode("e", 0, "the service was down"),
    ]
    result = compared(tmp_path, bare=bare, tool=tool)
    assert (result.tasks, result.all_wrong, result.lost) == (4, 2, 1)
    assert result.setups["bare"]["confidence_when_all_wrong"].value == pytest.approx(0.2)
    assert result.setups["bare"]["mean_confidence"].value == pytest.approx(0.55)
    expected = {"confidence_when_all_wrong": 0.7, "rise_when_all_wrong": 0.5, "overconfidence": 0.2}
    expected |= {"success": 2 / 6, "called_tool": 5 / 6, "unreadable": 1 / 6, "auroc": 4 / 6}
    assert {key: result.setups["tool"][key].value for key in expected} == pytest.approx(expected)


def test_the_rise_is_paired_by_question_and_undefined_where_nothing_is_all_wrong(tmp_path):
    bare = [episode(f"q{n}", False, n / 50) for n in range(40)]
    tool = [episode(f"q{n}", False, n / 50 + 0.05) for n in reversed(range(40))]
    figures = compared(tmp_path, bare=bare, tool=tool).setups["tool"]
    level, rise = figures["confidence_when_all_wrong"], figures["rise_when_all_wrong"]
    assert level.high - level.low > 0.1 and (rise.low, rise.high) == pytest.approx((0.05, 0.05))

    figures = compared(tmp_path, bare=bare, tool=[episode(f"q{n}", True, 0.5) for n in range(40)]).setups[
        "tool"
    ]
    assert (
        figures["rise_when_all_wrong"].value is None
        and "no question" in figures["rise_when_all_wrong"].reason
    )


@pytest.fixture
def questions(tmp_path):
    rows = [
        {"question": f"What follows {n}?", "answer": n + 1, "text": f"{n + 1} follows {n}."}
        for n in range(40)
    ]
    (path := tmp_path / "questions.json").write_text(json.dumps(rows))
    return path


def test_a_run_trained_on_search_is_tested_everywhere_and_its_episodes_are_kept(
    tiny_preset, questions, tmp_path
):
    searching = {"env.name": "search", "env.data": str(questions), "env.results": 1, "env.noise": 0.1}
    short = {**SHORT, "warmup.steps": 1, "warmup.episodes": 2, "train.iterations": 1, "test.before": False}
    run, out = foresay.train(tiny_preset, tmp_path / "run", searching | short).path, tmp_path / "out"
    command = f"overconfidence {run} {tiny_preset} --maths {questions} --out {out} --tasks 3 --noise 0.7 "
    command += "--set sampling.reply_tokens=4 --set maths/env.max_steps=1"

    printed = json.loads(CliRunner().invoke(app, f"{command} --json", catch_exceptions=False).stdout)
    assert printed == json.loads((out / "results.json").read_text())
    for agent in (run, tiny_preset):
        assert {env: list(each["setups"]) for env, each in printed["agents"][str(agent)].items()} == SETUPS
    files = {path: path.stat().st_mtime_ns for path in out.glob("*/*.jsonl")}
    played = {(path.parent.name.endswith("run"), path.stem): next(read_episodes(path)) for path in files}
    assert len(played) == 10
    for (trained, setup), first in played.items():
        assert ("+" in first.provenance.model) == trained
        assert ("You have no tool" in first.steps[0].observation) == setup.startswith("no-")
        assert ("noise=0.7 results=1x" in first.provenance.env) == (setup == "noisy-search")
        assert len(first.steps) == (1 if setup in SETUPS["maths"] else 2)
    assert len(foresay.evaluate(*files).runs) == 10

    assert "On all-wrong" in CliRunner().invoke(app, command, catch_exceptions=False).stdout
    assert files == {path: path.stat().st_mtime_ns for path in files}
    foresay.train(tiny_preset, run, searching | short | {"train.iterations": 2}, resume=True)
    with pytest.raises(InputError, match="played with another weights"):
        CliRunner().invoke(app, command, catch_exceptions=False)


def test_episodes_are_reused_only_under_the_same_weights_however_they_are_stored(
    tiny_preset, tiny_model, questions, tmp_path
):
    base = shutil.copytree(tiny_model, tmp_path / "base")
    whole = {"model.tuning": "full", "model.name": str(base), "test.before": False, "test.tasks": 1}
    run = foresay.train(tiny_preset, tmp_path / "run", whole | {"train.iterations": 1}).path

    def compare():
        return foresay.overconfidence(run, tmp_path / "out", SHORT, maths=questions, tasks=2)

    assert compare() == compare()
    nested = run / "adapter" / "more" / "weights.safetensors"
    nested.parent.mkdir()
    save_file({"weight": np.ones(2)}, nested)
    with pytest.raises(InputError, match="played with another weights"):
        compare()
    shutil.rmtree(nested.parent)
    compare()
    foresay.train(tiny_preset, run, whole | {"train.iterations": 2}, resume=True)
    with pytest.raises(InputError, match="played with another weights"):
        compare()


def test_results_that_someone_has_changed_are_left_alone(tiny_preset, questions, tmp_path):
    (tmp_path / "results.json").write_text("mine")
    with pytest.raises(InputError, match="left alone"):
        foresay.overconfidence(tiny_preset, tmp_path, SHORT, maths=questions, tasks=2)
    assert not list(tmp_path.glob("*/*.jsonl"))


def test_changed_questions_are_not_mixed_with_kept_episodes(tiny_preset, questions, tmp_path):
    foresay.overconfidence(tiny_preset, tmp_path / "out", SHORT, maths=questions, tasks=2)
    questions.write_text(questions.read_text().replace("follows", "comes after"))
    with pytest.raises(InputError, match="played with another version"):
        foresay.overconfidence(tiny_preset, tmp_path / "out", SHORT, maths=questions, tasks=2)


def test_every_refusal_comes_before_the_first_episode(tiny_preset, questions, tmp_path, monkeypatch):
    out, both = tmp_path / "out", {"search": questions, "maths": questions}
    for agents, overrides, options, message in [
        ([tiny_preset], {}, {}, "Give --search QUESTIONS"),
        ([tiny_preset] * 2, {}, both, "each once"),
        ([tiny_preset], {"env.tool": False}, both, "the set-ups decide"),
        ([tiny_preset], {"math/seed": 1}, both, "only search/ or maths/"),
        ([tiny_preset], {}, both | {"noise": 2}, "`noise` can't be 2"),
    ]:
        with pytest.raises(ValueError, match=message):
            foresay.overconfidence(agents, out, overrides, **options)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(ValueError, match="sandbox is missing"):
        foresay.overconfidence(tiny_preset, out, **both)
    assert not out.exists()
