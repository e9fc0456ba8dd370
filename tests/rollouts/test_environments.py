"""The user's own environments, and what happens when one breaks."""

import signal
import subprocess
import sys
import time

import gymnasium
import psutil
import pytest

import foresay
from foresay.common.errors import InputError
from foresay.envs.recipe import EnvRecipe
from foresay.episodes.jsonl import read_episodes
from tests.toy import Treadmill

WORKERS = {"compute.workers": True, "compute.batch_episodes": 4}
FIRST_TEST_TASK = EnvRecipe.find("tests.toy:Doors", {}).make("test").task_ids[0]


def play(preset, path, overrides, **options):
    foresay.rollout(preset, path, overrides, **options)
    return list(read_episodes(path))


def gone(log):
    """Whether the workers that wrote to the log, and their children, have ended."""
    deadline, pids = time.monotonic() + 10, [int(pid) for pid in log.read_text().split()]
    assert pids

    def running():
        return [p for p in psutil.process_iter(["status"]) if p.pid in pids and p.info["status"] != "zombie"]

    while running() and time.monotonic() < deadline:
        time.sleep(0.05)
    return not running()


def test_episodes_are_the_same_whatever_the_workers_and_the_batch(tiny_preset, tmp_path):
    env = {"env.name": "tests.toy:Treadmill"}
    assert play(tiny_preset, tmp_path / "a.jsonl", env) == play(
        tiny_preset, tmp_path / "b.jsonl", env | WORKERS
    )


@pytest.mark.parametrize(
    ("fault", "error"), [("hang", "no answer in 2 s"), ("die", "exit code 3"), ("raise", "floor")]
)
def test_an_action_that_breaks_a_worker_fails_that_episode_and_no_other(tiny_preset, tmp_path, fault, error):
    env = {
        "env.name": "tests.toy:Faulty",
        "env.fault": fault,
        "env.hall": FIRST_TEST_TASK,
        "compute.env_timeout": 2,
    }
    logged = {"env.log": str(tmp_path / "pids")}
    broken, *rest = play(tiny_preset, tmp_path / "out.jsonl", env | logged | WORKERS, tasks=6, attempts=1)
    first, *sound = play(tiny_preset, tmp_path / "sound.jsonl", {}, tasks=6, attempts=1)
    assert (broken.success, broken.steps) == (False, first.steps[:1])
    assert error in broken.error
    assert [(e.steps, e.success, e.error) for e in rest] == [(e.steps, e.success, "") for e in sound]
    [run] = foresay.evaluate(tmp_path / "out.jsonl").runs.values()
    assert (run.lost, run.episodes) == (0, 6)
    assert gone(tmp_path / "pids")


def test_no_worker_outlives_a_killed_run_even_if_it_hangs(tmp_path):
    script = tmp_path / "unguarded.py"
    script.write_text(f"""
import sys; sys.path.append("")
from foresay.envs.recipe import EnvRecipe
from foresay.envs.workers import Worker
worker = Worker(EnvRecipe.find("tests.toy:Faulty", {{"fault": "hang", "log": "{tmp_path / "pids"}"}}), 100)
worker.send("reset", "test", "{FIRST_TEST_TASK}", 0)
worker.receive()
worker.send("step", "left")
worker.receive()
""")
    with subprocess.Popen([sys.executable, script]) as process:
        while not ((tmp_path / "pids").exists() and (tmp_path / "pids").read_text()):
            assert process.poll() is None
            time.sleep(0.02)
        process.send_signal(signal.SIGKILL)
    assert gone(tmp_path / "pids")


def test_training_stops_when_every_episode_is_lost(tiny_preset, tmp_path):
    with pytest.raises(InputError, match=r"Every episode.*the hall is locked"):
        foresay.train(tiny_preset, tmp_path, {"env.name": "tests.toy:Faulty", "env.fault": "reset"})


def test_an_oracle_that_raises_shows_its_traceback(tiny_preset, tmp_path):
    env = {"env.name": "tests.toy:Faulty", "env.fault": "oracle", "warmup.steps": 1}
    with pytest.raises(InputError, match=r"(?s)Traceback.*in oracle.*KeyError: 'no map'"):
        foresay.train(tiny_preset, tmp_path, env)


def test_a_class_is_stored_by_its_name(tiny_preset, tmp_path):
    run = foresay.train(tiny_preset, tmp_path, {"env.name": Treadmill, "train.iterations": 0})
    assert run.settings().env.name == "tests.toy:Treadmill"


def test_success_that_cannot_be_told_is_an_error(tiny_preset, tmp_path):
    with pytest.raises(InputError, match="can't tell whether the episode succeeded"):
        play(
            tiny_preset,
            tmp_path / "out.jsonl",
            {"env.name": "tests.toy:Faulty", "env.fault": "silent"} | WORKERS,
        )
    assert not list(tmp_path.iterdir())


def test_an_environment_that_is_not_text_is_refused(tiny_preset, tmp_path):
    with pytest.raises(InputError, match="its observation is a ndarray"):
        play(tiny_preset, tmp_path / "out.jsonl", {"env.name": "CartPole-v1"})


def test_an_id_with_no_tasks_gets_disjoint_seeds_and_keeps_its_step_limit(tiny_preset, tmp_path):
    env = {"env.name": "tests.toy:Seeded-v0", "env.max_steps": None, "sampling.reply_tokens": 3}
    run = foresay.train(tiny_preset, tmp_path, env | {"train.iterations": 1} | WORKERS)
    test, train = (list(read_episodes(path)) for path in (run.after, run.training_episodes(1)))
    assert all(e.truncated and not e.success and len(e.steps) == 2 for e in test)
    openings = [{e.steps[0].observation for e in episodes} for episodes in (test, train)]
    assert (len(openings[0]), openings[0] & openings[1]) == (4, set())


def test_long_episodes_train_on_what_the_model_saw(tiny_preset, tmp_path):
    long = {
        "env.name": "tests.toy:Treadmill",
        "env.padding": 12,
        "sampling.context_tokens": 700,
        "train.iterations": 2,
    }
    run = foresay.train(tiny_preset, tmp_path, long | {"model.lora_layers": 1})
    assert (
        max(sum(len(step.observation) for step in e.steps) for e in read_episodes(run.training_episodes(2)))
        > 1200
    )
    assert all(float(line.split('"logprob_gap": ')[1].split(",")[0]) < 1e-5 for line in run.metrics.open())


def shouting_shop(split):
    env = gymnasium.make("foresay.envs:foresay/WebShop-v0", split=split, products=50)
    return gymnasium.wrappers.TransformObservation(env, str.upper, None)


def test_a_wrapper_around_one_of_our_environments_is_kept():
    env = EnvRecipe.find(f"{__name__}:shouting_shop", {}).make("test")
    assert env.reset(seed=0)[0].isupper()
    assert env.oracle().startswith("search[")
