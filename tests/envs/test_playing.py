"""The loop that plays episodes: crashes, stragglers, workers, and environments given as objects."""

import signal
import subprocess
import sys
from functools import partial

import pytest

from foresay.common.errors import InputError
from foresay.config.env import EnvSettings
from foresay.episodes.records import LostEpisode
from tests.envs.scripted import ScriptedPolicy, open_pool, played, split_of_env
from tests.toy import Doors, Faulty, Stalling

TASKS = split_of_env({"name": Doors}).task_ids
LONG_TASKS = [task for task in TASKS if int(task.removeprefix("hall-")) % 2][:3]


def left(request):
    return "left"


@pytest.mark.parametrize(("fault", "error"), [("raise", "the floor gave way"), ("exit", "SystemExit")])
def test_a_raise_after_an_action_is_a_failure_and_its_traceback_is_logged_once(fault, error, caplog):
    episodes = played({"name": Faulty, "fault": fault}, left, tasks=3)
    assert [(each.success, len(each.steps), error in each.error) for each in episodes] == [
        (False, 1, True)
    ] * 3
    assert caplog.text.count("Traceback") == 1 and "toy.py" in caplog.text


def test_only_a_failed_reset_loses_the_episode():
    lost, sound = played({"name": Faulty, "fault": "reset", "hall": TASKS[0]}, left, tasks=2)
    assert lost == LostEpisode(TASKS[0], 0, "RuntimeError: the hall is locked")
    assert sound.steps and not sound.error


def test_a_hang_in_code_that_no_worker_can_import_is_a_failure_too():
    env = {"name": partial(Faulty, "hang", TASKS[0])}
    hung, sound = played(env, left, tasks=2, workers=True, env_timeout=0.5)
    assert (hung.success, len(hung.steps), sound.error) == (False, 1, "")
    assert "no answer in 0.5 s" in hung.error


class Terminated(Doors):
    def step(self, action):
        signal.raise_signal(signal.SIGTERM)
        return super().step(action)


def test_a_sigterm_that_is_sent_to_a_whole_job_fails_no_episode():
    [episode] = played({"name": "tests.envs.test_playing:Terminated"}, left, tasks=1, workers=True)
    assert episode.steps and not episode.error


def test_episodes_go_on_while_one_environment_stalls(tmp_path):
    """The stalled one answers only once the others have reached their last step."""

    def choose(request):
        if request.observation.startswith("You are in room 1."):
            (tmp_path / "go").touch()
        return "left"

    env = {"name": Stalling, "hall": LONG_TASKS[0], "signal": str(tmp_path / "go")}
    episodes = played(env, choose, LONG_TASKS, workers=True, env_timeout=10)
    assert [(len(each.steps), each.error) for each in episodes] == [(6, "")] * 3
    assert episodes == played(env, left, LONG_TASKS)


def test_batches_do_not_depend_on_timing_while_environments_answer_within_the_grace(monkeypatch):
    monkeypatch.setattr("foresay.rollouts.stragglers.GRACE_SECONDS", 60)
    in_workers, in_turn = ScriptedPolicy(left), ScriptedPolicy(left)
    played({"name": Stalling}, in_workers, tasks=8, workers=True, batch_episodes=4)
    played({"name": Stalling}, in_turn, tasks=8, batch_episodes=4)
    assert in_workers.batches == in_turn.batches


def test_an_abandoned_call_does_not_answer_the_next():
    with open_pool({"name": Doors}, workers=True, batch_episodes=1) as envs:
        [worker] = envs.runners
        worker.send("prepare", "train", TASKS[0])
        worker.send("reset", "train", TASKS[0], 0)
        assert worker.receive().text.startswith("You are in room")


def test_objects_with_no_importable_name_are_kept_apart():
    settings = [EnvSettings(name=partial(Doors, padding=count)) for count in (0, 1)]
    again = [EnvSettings.model_validate(each.model_dump(mode="json")) for each in settings]
    assert ["bare" in each.recipe().make("train").reset()[0] for each in again] == [False, True]
    with pytest.raises(InputError, match="no importable name"):
        EnvSettings(name="__main__:<lambda>#99").recipe().make("train")


def test_starting_workers_from_many_threads_leaves_the_users_script_alone(tmp_path):
    script = tmp_path / "unguarded.py"
    script.write_text("""
import sys; sys.path.append("")
from concurrent.futures import ThreadPoolExecutor
from foresay.common.imports import name_of
from foresay.envs.recipe import EnvRecipe
from foresay.envs.workers import Worker
from tests.toy import Doors

class Mine(Doors):
    pass

def start(worker):
    worker.send("prepare", "train", "any")
    seen = sys.modules["__main__"]
    worker.receive()
    worker.close()
    return seen

print("ran")
main = sys.modules["__main__"]
with ThreadPoolExecutor(14) as threads:
    seen = set(threads.map(start, [Worker(EnvRecipe.find("tests.toy:Doors", {}), 100) for _ in range(14)]))
print(seen == {main}, name_of(Mine), EnvRecipe.find(name_of(Mine), {}).make("test").instructions)
""")
    ended = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert ended.stdout == f"ran\nTrue __main__:Mine {Doors.instructions}\n", ended.stderr
