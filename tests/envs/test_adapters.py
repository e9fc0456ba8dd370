"""TRL's classes, OpenEnv, GEM and TextArena, each against the real package, and every example."""

import json
import logging
import os
import random
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
from transformers.utils import get_json_schema

import foresay
from foresay.common.errors import InputError
from foresay.config.env import EnvSettings
from foresay.episodes.jsonl import read_episodes
from foresay.episodes.messages import Message, decode_messages, observation_text
from tests.envs.samples import own_cache  # noqa: F401
from tests.envs.scripted import played, saying, split_of_env

EXAMPLES = Path(__file__).parents[2] / "examples" / "environments"


@pytest.fixture(autouse=True)
def among_the_examples(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.setenv("no_proxy", "127.0.0.1")


@pytest.fixture(scope="module")
def openenv():
    """The address of real OpenEnv servers on loopback."""
    python = os.environ.get("FORESAY_TEST_OPENENV") or (find_spec("openenv") and sys.executable)
    if not python or not find_spec("websockets"):
        pytest.skip("needs openenv: install it, or set FORESAY_TEST_OPENENV to a Python that has it")
    command = [python, "-B", Path(__file__).with_name("openenv_servers.py")]
    variables = os.environ | {"PYTHONPATH": str(EXAMPLES)}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=variables) as server:
        try:
            yield f"http://127.0.0.1:{int(server.stdout.readline())}"
        finally:
            server.kill()


def call(name, **arguments):
    return json.dumps({"name": name, "arguments": arguments})


def offered(episode):
    line = observation_text(episode.steps[0].observation).partition("<tools>")[2].partition("</tools>")[0]
    return {tool["function"]["name"]: tool["function"] for tool in json.loads(line)}


def bisecting(form, low, high):
    """Plays one game of guessing a number."""
    bounds = [low, high]

    def choose(request):
        hint, last = request.observation.lower(), sum(bounds) // 2
        if "guess my" not in hint and "you are" not in hint:
            bounds[:] = (last + 1, bounds[1]) if "higher" in hint else (bounds[0], last - 1)
        return form % (sum(bounds) // 2)

    return choose


@pytest.mark.parametrize("name", sorted(path.stem for path in EXAMPLES.glob("*.toml")))
def test_each_example_trains(name, request, tiny_model, tmp_path, monkeypatch):
    monkeypatch.chdir(EXAMPLES)
    small = {"model.name": str(tiny_model), "model.dtype": "float32", "sampling.reply_tokens": 4}
    small |= {"train.iterations": 1, "train.tasks": 2, "train.attempts": 2, "test.before": False}
    small |= {"compute.batch_episodes": 2, "test.tasks": 1, "log.trackers": []}
    small["compute.workers"] = name not in ("gem", "textarena")  # Each worker would import the library again.
    if name == "dataset":
        small["warmup.steps"] = 1
    elif name == "openenv":
        small["env.url"] = f"{request.getfixturevalue('openenv')}/guess"
    elif name in ("gem", "textarena"):
        pytest.importorskip(name)
    run = foresay.train(f"{name}.toml", tmp_path, small)
    episodes = [*read_episodes(run.training_episodes(1)), *read_episodes(run.after)]
    assert len(episodes) == 6 and all(each.steps and not each.error for each in episodes)


COUNTER = {"name": "counter:Counter", "success_at": 1, "max_steps": 4}


def test_a_trl_class_gets_its_calls_and_its_errors_go_back_to_the_agent():
    [probe] = played(COUNTER, saying("Done."))
    target = int(probe.steps[0].observation[-2])
    [episode] = played(
        COUNTER, saying(call("add", amount=target), call("add"), call("reset"), call("finish"))
    )
    results = [decode_messages(step.observation)[0] for step in episode.steps[1:]]
    assert results[0] == Message("tool", str(target), "add")
    assert "missing 1 required" in results[1].content and "not found" in results[2].content
    assert (probe.success, episode.success, episode.truncated) == (False, True, False)
    [cut_short] = played(COUNTER | {"max_steps": 1}, saying(call("add", amount=target)))
    assert cut_short.success and cut_short.truncated


def test_a_trl_class_offers_the_tools_that_trl_would():
    from counter import Counter

    tools = offered(played(COUNTER, saying("Done."))[0])
    expected = get_json_schema(Counter().add)["function"]
    assert list(tools) == ["add", "finish"]
    assert tools["add"] == {key: expected[key] for key in ("name", "description", "parameters")}


def test_attempts_at_a_trl_task_start_alike_and_leave_the_global_generator_alone():
    state = random.getstate()
    openings = [each.steps[0].observation for each in played(COUNTER, lambda _: "Done.", tasks=8, attempts=2)]
    assert openings[::2] == openings[1::2] and len(set(openings)) > 1
    assert random.getstate() == state


class Safe:
    def reset(self, code, **row) -> str | None:
        self.code, self.opened = code, False
        return f" The code is {code}."

    async def step(self, code: int):
        """Try a code."""
        self.opened = code == self.code


def opened(environments, completions, **columns):
    return [env.opened + len(messages) / 100 for env, messages in zip(environments, completions, strict=True)]


@pytest.mark.parametrize("factory", [Safe, lambda: Safe()])
def test_a_trl_class_takes_rows_and_a_reward_function_of_trls(factory, tmp_path):
    rows = [{"prompt": [{"role": "user", "content": "Open it."}], "code": code} for code in range(10, 40)]
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    env = {"name": factory, "data": str(tmp_path / "rows.json"), "reward": opened, "success_at": 1}
    opening = observation_text(played(env, saying("No."))[0].steps[0].observation)
    assert opening[:-3].endswith("Open it. The code is ")
    [episode] = played(env, saying(call("step", code=int(opening[-3:-1])), "Done."))
    assert episode.success and [step.reward for step in episode.steps] == [0, 1.03]
    assert set(split_of_env(env, "test").task_ids).isdisjoint(split_of_env(env).task_ids)


def test_openenv_takes_text_for_one_field_and_tells_the_agent_of_an_invalid_action(openenv):
    env = {"name": "openenv", "url": f"{openenv}/guess", "success_at": 1, "max_steps": 4}
    assert played(env, bisecting("%d", 1, 9))[0].success
    [episode] = played(env, lambda _: "many")
    assert episode.steps[1].observation.startswith("That action is not valid: number:")
    assert (episode.success, episode.truncated, episode.error) == (False, True, "")


def test_openenv_offers_an_action_of_several_fields_as_a_tool_and_a_raise_is_a_failure(openenv):
    moves = [
        call("act", way="up", steps=1),
        call("act", way="down", steps=1),
        call("act", way="up", steps=-1),
    ]
    won, lost, broken = played({"name": "openenv", "url": f"{openenv}/ladder"}, saying(*moves), attempts=3)
    assert list(offered(won)["act"]["parameters"]["properties"]) == ["way", "steps"]
    assert (won.success, lost.success, broken.success) == (True, False, False)
    assert "the rung broke" in broken.error


def test_openenvs_mcp_tools_are_the_agents_own(openenv):
    env = {"name": "openenv", "url": f"{openenv}/adder", "success_at": 1}
    [episode] = played(env, saying(call("add", a=2, b=3), call("add"), call("finish")))
    assert list(offered(episode)) == ["add", "finish"]
    assert episode.steps[0].observation.endswith("Add 2 and 3.")
    assert decode_messages(episode.steps[1].observation) == (Message("tool", "5", "add"),)
    assert "Error" in episode.steps[2].observation and not episode.truncated


def test_an_openenv_server_with_too_few_sessions_or_at_another_address_is_refused(openenv, monkeypatch):
    env = {"name": "openenv", "url": f"{openenv}/single", "success_at": 1, "max_steps": 1}
    assert all(each.steps for each in played(env, lambda _: "0", tasks=3, batch_episodes=1))
    monkeypatch.setattr("foresay.envs.adapters.openenv._FREEING_SECONDS", 0.5)
    with pytest.raises(InputError, match=r"allows 1 sessions.*compute.batch_episodes"):
        played(env, lambda _: "0", tasks=2)
    with pytest.raises(InputError, match="no OpenEnv server answers"):
        split_of_env(env | {"url": f"{openenv}/nothing"})


def test_gem_games_can_be_won_and_importing_it_leaves_logging_alone(monkeypatch):
    if not find_spec("gem"):
        pytest.skip("needs gem-llm")
    monkeypatch.setattr(logging.root, "handlers", [])
    for module in [name for name in sys.modules if name.partition(".")[0] == "gem"]:
        monkeypatch.delitem(sys.modules, module)
    env = {"name": "gem", "id": "game:GuessTheNumber-v0-easy", "success_at": 1}
    [episode] = played(env, bisecting(r"\boxed{%d}", 1, 10))
    assert episode.success and episode.steps[0].observation.endswith("Enter your next guess.")
    assert logging.root.handlers == []
    assert played(env, saying("five"))[0].steps[0].reward == -0.1


def test_gems_data_sets_are_split_by_row():
    pytest.importorskip("gem")
    env = EnvSettings(name="gem", id="rg:leg_counting", success_at=1, size=30)
    questions = {}
    for split in ("train", "test"):
        made = env.recipe().make(split)
        questions[split] = {made.reset(options={"task_id": task})[0] for task in made.task_ids * 3}
        assert len(questions[split]) == len(made.task_ids) and made.single_turn
    assert questions["train"].isdisjoint(questions["test"])


def test_textarena_shows_only_what_is_new_and_pays_at_the_end():
    pytest.importorskip("textarena")
    env = {"name": "textarena", "id": "GuessTheNumber-v0", "success_at": 1}
    [episode] = played(env, bisecting("%d", 1, 20))
    assert episode.success and len(episode.steps) > 1
    assert episode.steps[1].observation in ("The target number is higher.", "The target number is lower.")
    with pytest.raises(InputError, match=r"can't be made.*'max_turn'"):
        split_of_env(env | {"max_turn": 3})
    with pytest.raises(InputError, match="can't be played alone"):
        split_of_env(env | {"id": "TicTacToe-v0"})


@pytest.mark.parametrize(
    ("env", "message"),
    [
        ({"name": "counter:Counter"}, "Set env.success_at"),
        ({"name": Safe, "success_at": 1}, "neither step.*nor get_reward"),
        ({"name": Safe, "success_at": 1, "reward": opened}, "reset needs `code`"),
        ({"name": "gem", "id": "game:GuessTheNumber-v0-easy"}, "Set env.success_at|needs a library"),
        ({"name": "textarena", "id": "GuessTheNumber"}, "nearest is 'GuessTheNumber-v0'|needs a library"),
        ({"name": "textarena"}, "env.id is missing"),
        ({"name": "openenv", "url": "localhost:8000"}, "env.url can't be"),
    ],
)
def test_a_missing_or_wrong_setting_is_named_before_any_episode(env, message):
    with pytest.raises(InputError, match=message):
        split_of_env(env)
