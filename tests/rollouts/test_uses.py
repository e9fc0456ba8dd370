"""`Agent` with many episodes, choosing among candidates, and escalating."""

import json
import re
import shlex
import shutil

import numpy as np
import pytest

import foresay
from benchmarks import uses
from foresay.common.errors import InputError
from foresay.episodes.jsonl import read_episodes
from foresay.episodes.records import Step
from foresay.evaluation.resampling import Draws
from foresay.policy.decoding.chat import Context
from foresay.policy.engine.packed import PackedNetwork
from foresay.policy.exchange import Request
from foresay.rollouts.best_of import BestOf, candidate_requests, choose_candidate
from foresay.rollouts.scorer import Scorer
from tests import tiny, toy
from tests.rollouts.test_server import SOUND, serving
from tests.test_docs import blocks

DOORS = ["left", "right"]
GREEDY = {"sampling.temperature": 0}


def oracle(steps, observation, admissible):
    return "left" if "Go left" in observation else "right"


@pytest.fixture(scope="module")
def agent(tiny_run):
    return foresay.Agent.load(tiny_run)


def test_episodes_played_together_are_those_played_alone(agent):
    scripts = [[f"Room {number}, turn {turn}." for turn in range(3)] for number in range(4)]
    alone, together = ([agent.start(seed) for seed in range(4)] for _ in range(2))
    for conversation, script in zip(alone, scripts, strict=True):
        for observation in script:
            conversation.act(observation, tiny.ACTIONS)
    for observations in zip(*scripts, strict=True):
        agent.act_many(together, observations, [tiny.ACTIONS] * 4)
    assert [each.steps for each in together] == [each.steps for each in alone]
    assert len({each.steps[-1].action for each in alone}) > 1
    with pytest.raises(InputError, match="each once"):
        agent.act_many([alone[0]] * 2, ["a", "b"])


def test_a_replaced_action_is_read_as_if_the_agent_had_taken_it(agent):
    by_action = {}
    for seed in range(20):
        conversation = agent.start(seed)
        by_action[conversation.act("Go left.", DOORS).action] = conversation
    replaced, taken = by_action["right"], by_action["left"]
    assert replaced.replace_action("left") == taken.steps[0]
    assert (replaced.steps, replaced._context.tokens) == (taken.steps, taken._context.tokens)
    with pytest.raises(InputError, match="after act"):
        agent.start().replace_action("left")


def test_the_candidate_with_the_highest_number_or_the_most_votes_is_chosen():
    said = [("a", 0.3), ("b", 0.8), ("c", None), ("c", 0.1), ("d", 0.8), ("", 0.9), ("", 0.9), ("", 0.9)]
    candidates = [Step("", *each) for each in said]
    assert [choose_candidate(candidates, rule) for rule in ("stated", "vote")] == [1, 2]


def test_best_of_goes_on_from_its_best_candidate_and_reads_the_prompt_once(monkeypatch):
    policy, read, forward = tiny.policy(), [], PackedNetwork.forward

    def request(seed):
        return Request(Context(), "The wall is bare. " * 40, tiny.ACTIONS, 9, np.random.default_rng(seed))

    monkeypatch.setattr(PackedNetwork, "forward", lambda s, p: read.append(len(p.tokens)) or forward(s, p))
    for layer in policy.network.layers:  # The number then depends on the action before it.
        layer.self_attn.o_proj.base_layer.weight.data *= 30
        layer.self_attn.q_proj.base_layer.weight.data *= 30
    gains = []
    for seed in range(3):
        candidates = dict(policy.answer(candidate_requests(request(seed), 8)))
        read.clear()
        [(_, best)] = BestOf(Scorer.over(policy), 8).answer([request(seed)])
        assert best.step.confidence == max(each.step.confidence for each in candidates.values())
        assert best.context.messages[-1] == best.step.reply
        assert sum(read) < 1.5 * len(best.turn.prompt)
        gains.append(best.step.confidence - candidates[0].step.confidence)
    assert max(gains) > 0


def test_a_gate_is_bound_to_the_way_of_choosing(tiny_run, agent, tmp_path):
    out = tmp_path / "out.jsonl"
    chosen = next(read_episodes(foresay.rollout(tiny_run, out, best_of=3).path)).provenance
    assert foresay.rollout(tiny_run, out, best_of=3, gate=foresay.Gate(0.0, provenance=chosen)).steps
    for overrides, options, message in [
        ({}, {"best_of": 3, "gate": foresay.Gate(0.0, provenance=agent.provenance)}, "for the sampling"),
        (
            {},
            {"best_of": 3, "choose": "vote", "gate": foresay.Gate(0.0, provenance=chosen)},
            "for the sampling",
        ),
        (GREEDY, {"best_of": 3}, "would all be alike"),
        ({}, {"best_of": 3, "choose": "probe"}, "no score 'probe'"),
        ({}, {"choose": "vote"}, "2 or more"),
        ({}, {"escalate": oracle}, "Give --gate"),
        ({}, {"escalate": oracle, "gate": foresay.Gate(1.0), "retries": 1}, "Leave out --retries"),
        ({}, {"escalate": lambda *_: None, "gate": foresay.Gate(1.0)}, "returned None"),
    ]:
        with pytest.raises(InputError, match=message):
            foresay.rollout(tiny_run, out, overrides, **options)


class FromStepOne(foresay.Gate):
    """It passes the first step alone, so later ones show that escalating doesn't wait for the gate."""

    def passes(self, value, step=0):
        return step != 1


def test_the_stronger_agent_gets_the_history_and_its_outcomes_are_not_the_first_agents(
    tiny_run, tmp_path, monkeypatch
):
    def stronger(steps, observation, admissible):
        histories.append([step.action for step in steps])
        return "wait"

    histories, ran, step = [], [], toy.Treadmill.step
    treadmill = {"env.name": "tests.toy:Treadmill", "env.max_steps": 6}
    own = list(read_episodes(foresay.rollout(tiny_run, tmp_path / "own.jsonl", treadmill, tasks=8).path))
    monkeypatch.setattr(toy.Treadmill, "step", lambda env, action: ran.append(action) or step(env, action))
    out = tmp_path / "out.jsonl"
    result = foresay.rollout(tiny_run, out, treadmill, tasks=8, gate=FromStepOne(0.5), escalate=stronger)

    long = [episode for episode in own if len(episode.steps) == 6]
    assert 0 < len(long) == result.escalated == result.withheld < len(own)
    assert (ran.count("wait"), len(ran)) == (result.escalated_steps, result.steps)
    assert sorted(each for each in histories if len(each) == 2) == sorted(
        [e.steps[0].action, "wait"] for e in long
    )
    for record, alone in zip(map(json.loads, out.read_text().splitlines()), own, strict=True):
        assert record["withheld"] == (alone in long)
        if record["withheld"]:
            assert [step.get("played_by", "") for step in record["steps"]] == ["", *["stronger"] * 5]
            stated = [step.confidence for step in alone.steps[:2]] + [None] * 4
            assert [step["confidence"] for step in record["steps"]] == stated
            assert record["steps"][1]["refused_action"] == alone.steps[1].action
    [judged] = foresay.evaluate(out).runs.values()
    assert (judged.episodes, judged.withheld) == (len(own) - len(long), len(long))


def test_a_stronger_run_goes_on_as_if_it_had_played_the_earlier_steps(tiny_run):
    checkpoint = tiny_run / "checkpoints" / "000003"
    first = foresay.Agent.load(tiny_run, gate=FromStepOne(0.5), escalate=checkpoint)
    stronger = foresay.Agent.load(checkpoint)
    stronger.act("Go left.", DOORS)
    stronger.replace_action(first.act("Go left.", DOORS).action)
    assert not first.conversation.escalated
    for observation in ("Go right.", "Go on."):
        assert first.act(observation, ["wait"]).reply == stronger.act(observation, ["wait"]).reply
    assert first.conversation._context.tokens == stronger.conversation._context.tokens
    assert (first.conversation.escalated, first.conversation.handoff) == (True, False)


def test_someone_elses_server_takes_over_with_the_prompt_and_the_actions_that_ran(tiny_run):
    asked = []
    with serving(lambda request, _: asked.append(request) or SOUND) as url:
        with pytest.raises(InputError, match="--escalate-model"):
            foresay.Agent.load(tiny_run, gate=FromStepOne(0.5), escalate=url)
        agent = foresay.Agent.load(tiny_run, gate=FromStepOne(0.5), escalate=url, escalate_model="large")
        asked.clear()
        own, *theirs = [agent.act(text, DOORS) for text in ("Go left.", "Go right.", "Go on.")]
    assert [(step.action, step.played_by) for step in theirs] == [("left", url)] * 2
    assert [(each["model"], len(each["messages"])) for each in asked] == [("large", 3), ("large", 5)]
    task, reply, observation = (message["content"] for message in asked[0]["messages"])
    assert task.startswith(toy.Doors.instructions) and task.endswith("Steps left: 6")
    assert reply.startswith(f"<action>{own.action}</action>") and observation.endswith("Steps left: 5")


def test_the_benchmark_plays_what_rollout_plays(tiny_preset, tmp_path, capsys):
    cliff = {
        "env.name": "tests.lottery:Lottery",
        "env.cliff": True,
        "train.iterations": 1,
        "test.before": False,
    }
    run = foresay.train(tiny_preset, tmp_path / "run", cliff).path

    def success(overrides=None, **options):
        result = foresay.rollout(run, tmp_path / "out.jsonl", overrides, tasks=20, attempts=1, **options)
        return (result.won + result.won_after_escalating) / 20

    expected = {
        "greedy": success(GREEDY),
        "stated": success(best_of=3),
        "vote": success(best_of=3, choose="vote"),
    }
    alone = {
        "oracle": success(gate=foresay.Gate(None), escalate=lambda *_: "wait"),
        str(run): expected["greedy"],
    }
    assert len({*expected.values(), *alone.values()}) > 1
    for stronger, its_success in alone.items():
        uses.main(str(run), tasks=20, best_of=3, stronger=stronger, json_output=True)
        printed = json.loads(capsys.readouterr().out)
        choosing, escalating = printed["tables"]
        assert {arm: cells[0]["value"] for arm, cells in choosing["rows"].items()} == pytest.approx(expected)
        assert f"and {its_success:.3f} " in escalating["note"]
    assert printed["counts"]["first_agent_replies"] < 20 * 3 * (1 + 3 + 3)


def test_the_benchmarks_curve_is_that_of_trying_every_threshold():
    rng, results = np.random.default_rng(0), []
    for _ in range(40):
        scores = rng.integers(10, size=rng.integers(1, 6)).tolist()
        outcomes = {step: (rng.random() < 0.9, 6 - step) for step in range(len(scores))}
        results.append(uses.TaskResult({"greedy": rng.random() < 0.3}, {"stated": scores}, outcomes))

    def totals(threshold):
        def ending(result):
            below = [step for step, score in enumerate(result.scores["stated"]) if score < threshold]
            return result.taken_over[below[0]] if below else (result.success["greedy"], 0)

        return np.sum(list(map(ending, results)), axis=0)

    wins, steps = np.array([totals(threshold) for threshold in range(11)]).T
    expected = np.interp(uses.BUDGETS, steps / steps[-1], (wins - wins[0]) / (wins[-1] - wins[0]))
    assert uses.gain_at_budgets(results, "stated", Draws.of_tasks(40, 0, 0))[0] == pytest.approx(expected)


def test_the_manuals_examples_run(tiny_run, agent, tmp_path, cli, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    for name in ("mine", "large"):
        shutil.copytree(tiny_run, tmp_path / "runs" / name)
    foresay.Gate(1.0, provenance=agent.provenance).save("gate.json")
    examples = [
        each for each in blocks("serving.md", "python") if "OpenAI(" not in each and "me/doors" not in each
    ]
    (tmp_path / "mine.py").write_text(next(each for each in examples if each.startswith("def ")))
    names = {}
    for example in examples:
        exec(example, names)
    assert re.fullmatch(r"(\w+ 0\.\d+\n){2}right 0\.\d+\n.*", capsys.readouterr().out, re.DOTALL)

    lines = [line for block in blocks("serving.md", "sh") for line in block.splitlines()]
    local = [
        line
        for line in lines
        if re.match("foresay (rollout|export)", line) and not re.search("http|push", line)
    ]
    printed = "".join(cli(*shlex.split(line, comments=True)[1:]) for line in local)
    assert len(local) == printed.count("Wrote") == 5
    assert printed.count("The stronger agent took over 8") == 2
