import json
from statistics import fmean

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import foresay
from foresay.common.errors import InputError
from foresay.episodes.jsonl import read_episodes, write_episodes
from foresay.episodes.records import Episode, Step
from foresay.experiments.ablation.analysis import compare_arms

FAST = {"train.iterations": 10, "train.learning_rate": 1e-2, "train.decay_iterations": 50, "test.tasks": 20}
FAST |= {"confidence.passes": None}
FAST |= {"log.checkpoint_every": 50, "train.attempts": 8, "compute.batch_episodes": 32, "test.before": False}


def says_a_quarter(confidence, success):
    return -4 * (confidence - 0.25) ** 2


def recordings(path, wins_in_ten):
    step = Step("Room.", "wait", 0.99, admissible=("wait", "take key"))
    write_episodes(
        path, (Episode(f"t{t}", a, a < wins_in_ten, (step,)) for t in range(30) for a in range(10))
    )
    return str(path)


def stated(path):
    return [step.confidence for episode in read_episodes(path) for step in episode.steps]


@pytest.mark.parametrize(
    ("wins_in_ten", "overrides"), [(2, {}), (2, {"offline.balance": True}), (5, {"offline.base_rate": 0.2})]
)
def test_offline_the_default_states_the_true_rate_however_the_data_is_balanced(
    tiny_preset, tmp_path, wins_in_ten, overrides
):
    data = {"offline.data": recordings(tmp_path / "data.jsonl", wins_in_ten), "env.name": "textworld"}
    run = foresay.train(tiny_preset, tmp_path / "run", FAST | data | overrides)
    assert fmean(stated(run.after)) == pytest.approx(0.2, abs=0.05)
    trained, tested = (
        {e.task_id for e in read_episodes(path)} for path in (run.training_episodes(1), run.after)
    )
    assert not trained & tested
    assert json.loads(run.confidence_fit.read_text())["episodes"] < 300


def test_offline_the_papers_recipe_learns_the_recorded_action_on_balanced_data(tiny_preset, tmp_path):
    data = {"offline.data": recordings(tmp_path / "data.jsonl", 2), "offline.balance": True}
    small = {
        "reward.design": "paper-no-bonus",
        "reward.weight": 0.3,
        "train.iterations": 15,
        "train.attempts": 1,
    }
    run = foresay.train(tiny_preset, tmp_path / "run", FAST | data | small)
    assert json.loads(run.metrics.read_text().splitlines()[0])["success"] == 0.5
    agent = foresay.Agent.load(run.path, seed=0)
    assert (
        sum(agent.reset() or agent.act("Room.", ["wait", "take key"]).action == "wait" for _ in range(20))
        >= 18
    )


@pytest.mark.parametrize("tag", ["conf", "Confidence"])
def test_offline_on_chat_logs_the_recording_agents_own_number_is_hidden(tiny_preset, tmp_path, tag):
    def chat(number):
        said = f"I wait.<{tag}>{'03' if number % 2 else '97'}</{tag}>"
        return {
            "success": number % 2 == 0,
            "messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": said}],
        }

    (tmp_path / "chats.json").write_text(json.dumps([chat(number) for number in range(60)]))
    run = foresay.train(
        tiny_preset, tmp_path / "run", {"offline.data": str(tmp_path / "chats.json"), "test.tasks": 20}
    )
    episodes = list(read_episodes(run.after))
    assert {episode.success for episode in episodes} == {True, False}
    assert {(episode.steps[0].action, episode.steps[0].confidence) for episode in episodes} == {
        ("I wait.", stated(run.after)[0])
    }


def test_offline_on_tau_bench(tiny_preset, public_data, tmp_path):
    data = {
        "offline.data": str(public_data / "tau_bench" / "gpt-4o-airline.json.xz"),
        "sampling.context_tokens": 600,
    }
    small = {
        "train.iterations": 1,
        "train.tasks": 1,
        "train.attempts": 2,
        "test.tasks": 1,
        "test.before": False,
    }
    with pytest.raises(InputError, match=r"an episode of 30 steps\. Raise env\.max_steps"):
        foresay.train(tiny_preset, tmp_path, data | small)
    run = foresay.train(
        tiny_preset, tmp_path, data | small | {"env.max_steps": None, "reward.design": "conftuner"}
    )
    assert None not in stated(run.after)
    assert json.loads(run.metrics.read_text())["logprob_gap"] < 1e-4


def test_offline_outcomes_are_joined_on_from_a_second_file(tiny_preset, tmp_path):
    said = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "I wait."}]
    (tmp_path / "chats.json").write_text(
        json.dumps([{"task_id": f"t{n}", "messages": said} for n in range(60)])
    )
    (tmp_path / "won.csv").write_text("task_id,success\n" + "".join(f"t{n},{n % 2}\n" for n in range(60)))
    files = {"offline.data": str(tmp_path / "chats.json"), "offline.outcomes": str(tmp_path / "won.csv")}
    run = foresay.train(tiny_preset, tmp_path / "run", files | {"test.tasks": 20})
    assert {(int(e.task_id[1:]) % 2, e.success) for e in read_episodes(run.after)} == {(0, False), (1, True)}


def test_a_users_function_is_what_training_raises(tiny_preset, tmp_path):
    run = foresay.train(
        tiny_preset, tmp_path, FAST | {"reward.design": f"{__name__}:says_a_quarter", "train.attempts": 1}
    )
    assert fmean(stated(run.after)) == pytest.approx(0.25, abs=0.07)


def test_a_sampled_design_draws_numbers_only_while_training_and_resumes_with_its_state(tiny_preset, tmp_path):
    chosen = {"reward.design": "paper-ranking", "train.advantage": "ppo"}
    whole = foresay.train(tiny_preset, tmp_path / "whole", chosen)
    foresay.train(tiny_preset, tmp_path / "parts", chosen | {"train.iterations": 2})
    parts = foresay.train(tiny_preset, tmp_path / "parts", chosen, resume=True)
    torch.testing.assert_close(
        *(load_file(r.adapter / "adapter_model.safetensors") for r in (whole, parts)), atol=1e-5, rtol=0
    )
    assert len(set(stated(whole.training_episodes(4)))) > 10 > len(set(stated(whole.after)))


def test_an_ablation_shares_its_start_and_tasks_and_resumes(tiny_preset, tmp_path):
    overrides = {
        "warmup.steps": 2,
        "warmup.episodes": 2,
        "train.iterations": 2,
        "paper/train.learning_rate": 0.02,
    }
    foresay.ablate(tiny_preset, tmp_path, ["brier"], 1, {k: v for k, v in overrides.items() if "/" not in k})
    finished = (tmp_path / "brier-0" / "settings.json").stat().st_mtime_ns
    foresay.ablate(tiny_preset, tmp_path, ["brier", "paper"], 1, overrides, jobs=2)
    result = foresay.ablate(tiny_preset, tmp_path, ["brier", "paper"], 2, overrides)
    assert (tmp_path / "brier-0" / "settings.json").stat().st_mtime_ns == finished
    assert list(result.arms) == ["untrained", "control", "brier", "paper"]
    assert len(list(tmp_path.glob("*/warm-start"))) == 2  # The paper's policy is taught to write the number.

    def opening(arm):
        return [
            (e.task_id, e.provenance.model)
            for e in read_episodes(tmp_path / arm / "episodes" / "train-000001.jsonl")
        ]

    assert opening("control-0") == opening("brier-0") != opening("brier-1")
    assert [task for task, _ in opening("paper-0")] == [task for task, _ in opening("control-0")]
    assert opening("paper-0")[0][1] == opening("paper-1")[0][1]
    assert '"learning_rate": 0.02' in (tmp_path / "paper-0" / "settings.json").read_text()
    each = [
        foresay.evaluate(tmp_path / f"brier-{seed}").estimators["stated"]["all"]["brier"].value
        for seed in (0, 1)
    ]
    assert result.arms["brier"]["brier"].value == pytest.approx(fmean(each))
    assert "Calibration: less the control" in (tmp_path / "report.html").read_text()
    with pytest.raises(InputError, match="and nothing else"):
        foresay.ablate(tiny_preset, tmp_path, ["paper"], 1, {"paper/train.iterations": 9})


def test_an_ablations_intervals_widen_when_seeds_disagree(tmp_path):
    wins = np.random.default_rng(0).random(400) < 0.5

    def run(name, confidence):
        episodes = (
            Episode(f"t{task}", 0, bool(won), (Step("", "", confidence),)) for task, won in enumerate(wins)
        )
        write_episodes(tmp_path / f"{name}.jsonl", episodes)
        return tmp_path / f"{name}.jsonl"

    poor, fair, best = run("poor", 0.95), run("fair", 0.8), run("best", 0.5)
    result = compare_arms({"control": [poor] * 3, "steady": [fair] * 3, "erratic": [best, poor, poor]})
    assert result.less_control["steady"]["brier"].high < -0.08
    assert result.less_control["erratic"]["brier"].high == pytest.approx(0)
    assert (
        result.less_control["erratic"]["success"].low == result.less_control["erratic"]["success"].high == 0
    )
