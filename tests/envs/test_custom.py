"""What the user's own environment may give, and how a wrong type is named."""

import asyncio
import json

import numpy as np
import pytest

from foresay.common.errors import InputError
from foresay.episodes.messages import Message, decode_messages
from tests.envs.scripted import played, saying, split_of_env

ADD = {"name": "add", "parameters": {"type": "object", "properties": {"a": {"type": "integer"}}}}
GOOD_STEP = ("Over.", 0.0, True, False, {"success": True})


def env_of(reset=("Go.", {}), step=GOOD_STEP, **attributes):
    methods = {"reset": lambda self, **_: reset, "step": lambda self, action: step}
    return {"name": type("Mine", (), methods | attributes)}


class Coins:
    """Pays the number that is said, for two steps."""

    def reset(self, *, seed=None):
        self.left = 2
        return "Say a number.", {}

    def step(self, action):
        self.left -= 1
        return "Again.", np.float64(action), self.left == 0, False, {}


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (env_of(("Go.", {"admissible": "left"})), r"info\['admissible'\] is a str"),
        (env_of(("Go.", {"admissible": [0, 1]})), r"an action in info\['admissible'\] is a int"),
        (env_of(("Go.", {"admissible": 2})), r"info\['admissible'\] is a int"),
        (env_of("Go"), r"reset\(\) returned is a str.*Return \(observation, info\)"),
        (env_of(("Go.", None)), r"info from reset\(\) is a NoneType"),
        (env_of((b"Go.", {})), "observation is a bytes"),
        (env_of(([{"role": "assistant", "content": "Hi."}], {})), "has the role 'assistant'"),
        (env_of(step=("Over.", 0, True, {})), r"Return \(observation, reward, terminated, truncated, info\)"),
        (env_of(step=("Over.", "1", *GOOD_STEP[2:])), "reward is a str"),
        (env_of(step=("Over.", float("nan"), *GOOD_STEP[2:])), "Give a finite number"),
        (env_of(step=("Over.", 0, "no", *GOOD_STEP[3:])), "`terminated` from step"),
        (env_of(step=(*GOOD_STEP[:4], {"success": "False"})), "can't tell whether.*env.success_at"),
        (env_of(task_ids="abc"), "`task_ids` is a str"),
        (env_of(instructions=["Go."]), "`instructions` is a list"),
        (env_of(max_steps="5"), "`max_steps` is a str"),
        ({"name": lambda: 3}, "it is a int"),
        ({"name": lambda size: None}, "env.size is missing"),
        ({"name": "textworld", "success_at": 1}, "judges success itself"),
    ],
)
def test_a_wrong_type_is_named(env, message):
    with pytest.raises(InputError, match=message):
        played(env, saying("go"))


@pytest.mark.parametrize("given", [{"up", "down"}, np.array(["down", "up"]), {"down": 0, "up": 1}.keys()])
def test_any_collection_of_strings_is_admissible(given):
    [episode] = played(env_of(("Go.", {"admissible": given})), lambda request: " ".join(request.admissible))
    assert episode.steps[0].action == "down up"


def test_graded_rewards_are_recorded_and_their_total_decides_success():
    # The attempts answer in turn, so the first says 0.1 and 0.7, whose sum falls short in floating point.
    episodes = played({"name": Coins, "success_at": 0.8}, saying("0.1", "0", "0.7", "0"), attempts=2)
    assert [[step.reward for step in each.steps] for each in episodes] == [[0.1, 0.7], [0, 0]]
    assert [each.success for each in episodes] == [True, False]


def test_plain_success_records_no_rewards_unless_its_group_is_graded():
    env = {"name": Coins, "success_at": 1}
    plain = played(env, saying("0", "0", "1", "0"), attempts=2)
    assert {step.reward for each in plain for step in each.steps} == {None}
    won, _ = played(env, saying("0", "0", "1", "0.5"), attempts=2)
    assert [step.reward for step in won.steps] == [0, 1]


def test_an_episode_that_breaks_fails_whatever_it_had_earned():
    [episode] = played({"name": Coins, "success_at": 1}, saying("5", "five"))
    assert (episode.success, [step.reward for step in episode.steps]) == (False, [5, 0])


def test_the_setting_replaces_the_environments_system_prompt():
    env = env_of(system="Be brief.")
    assert split_of_env(env).system == "Be brief."
    assert split_of_env(env | {"system": "Be kind."}).system == "Be kind."


def test_tools_are_offered_beside_messages_and_a_calls_result_is_a_tool_message():
    opening = [{"role": "system", "content": "Be exact."}, {"role": "user", "content": "Add."}]
    env = env_of((opening, {}), ("3", 0, False, False, {}), tools=[ADD], max_steps=3)
    assert split_of_env(env).offers_tools
    [episode] = played(env, saying(json.dumps({"name": "add", "arguments": {"a": 3}}), "Hello.", "Bye."))
    first, second, third = (step.observation for step in episode.steps)
    system, user = decode_messages(first)
    assert system == Message("system", "Be exact.")
    assert user.content.startswith('<tools>[{"type": "function", "function": {"name": "add"')
    assert user.content.endswith("</tools>\nAdd.")
    assert (decode_messages(second), third) == ((Message("tool", "3", "add"),), "3")


class Later:
    async def reset(self, *, seed=None):
        return "Go.", {}

    async def step(self, action):
        await asyncio.sleep(0)
        return GOOD_STEP


@pytest.mark.parametrize("workers", [False, True])
def test_an_async_environment_plays_even_under_a_running_event_loop(workers):
    async def notebook():
        return played({"name": Later}, saying("go"), workers=workers)

    [episode] = asyncio.run(notebook())
    assert episode.success


def test_async_environments_from_the_users_script_step_side_by_side():
    everyone = asyncio.Barrier(3)

    class Meeting(Later):
        async def step(self, action):
            await everyone.wait()
            return GOOD_STEP

    episodes = played({"name": Meeting}, lambda _: "go", tasks=3, workers=True, env_timeout=10)
    assert [each.success for each in episodes] == [True] * 3
