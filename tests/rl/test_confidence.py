"""The confidence adapter: what it learns, what it leaves alone, and that plain PEFT writes the same number."""

import json
import shutil
from dataclasses import replace
from statistics import fmean

import numpy as np
import pytest
import torch
from peft import AutoPeftModelForCausalLM, PeftModel

import foresay
from foresay.common.errors import InputError
from foresay.common.ranks import Ranks
from foresay.config.loading import load_settings
from foresay.episodes.jsonl import read_episodes
from foresay.episodes.records import Episode
from foresay.episodes.turns import Attempt
from foresay.policy.confidence.adapter import ConfidenceAdapter
from foresay.policy.confidence.policy import ConfidencePolicy
from foresay.rl.confidence import Batch, ConfidenceLearner
from foresay.rollouts.env_pool import EnvPool
from foresay.rollouts.loading import load_agent, reset_confidence
from tests import tiny
from tests.conftest import WARM
from tests.rl.runs import actions, assert_same_weights, metrics, played, weights

SETTINGS = load_settings("textworld-1.5b", {"confidence.rank": 4})
SCRIPTS = [["Room.", "Hall.", "Box."], ["Room.", "You are in room."], ["Key."]]
LEARNING = {"train.iterations": 25, "train.attempts": 8, "test.tasks": 12, "test.attempts": 4}
LEARNING |= {"compute.batch_episodes": 64, "log.checkpoint_every": 100, "confidence.held_out_tasks": 12}


def with_adapter(family="llama", kind="split", template=tiny.CHATML, random=False, **sampling):
    plain = tiny.policy(family, kind, template, **sampling)
    policy = ConfidencePolicy(plain.model, plain.chat.tokenizer, plain.prompt, plain.sampling)
    reset_confidence(policy, SETTINGS)
    generator = torch.Generator().manual_seed(2)
    for weight in policy.confidence.parameters() if random else ():
        weight.data += 0.2 * torch.randn(weight.shape, generator=generator)
    policy.confidence.recalibrate(1 + 2 * random, 0)
    return policy


def flat(answers):
    return [answer for script in answers for answer in script]


@pytest.mark.parametrize("sampling", [{}, {"reasoning_tokens": 3}, {"constrained": False, "reply_tokens": 5}])
def test_the_adapter_changes_no_action_and_no_later_turn_reads_its_number(sampling):
    untrained, trained = (
        flat(tiny.converse(with_adapter(random=r, **sampling), SCRIPTS)) for r in (False, True)
    )
    assert [answer.turn for answer in untrained] == [answer.turn for answer in trained]
    assert [a.step.confidence for a in untrained] != [a.step.confidence for a in trained]
    assert all(a.step.reply.endswith(f"<conf>{round(100 * a.step.confidence):02d}</conf>") for a in trained)
    assert not any("<conf>" in message for answer in trained for message in answer.context.messages[1::2])


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::peft.utils.warning.PeftWarning")
@pytest.mark.parametrize("kind", ["split", "whole", "pieces"])
@pytest.mark.parametrize("family", ["llama", "gpt2", "mistral", "gemma2", "lfm2"])
def test_plain_peft_generates_the_stated_number(family, kind, tmp_path):
    policy = with_adapter(family, kind, random=True)
    answers = flat(tiny.converse(policy, SCRIPTS))
    assert policy.number.is_split == (kind != "whole") and len({a.step.confidence for a in answers}) > 1
    policy.confidence.save(tmp_path)
    merged = tiny.tuned_model(family, len(policy.chat.tokenizer)).merge_and_unload()
    merged.config.final_logit_softcapping = None  # The tiny Gemma 2's cap of 2 would flatten any head.
    model, length = PeftModel.from_pretrained(merged, tmp_path), 1 + policy.number.is_split
    for answer in answers:
        asked = torch.tensor([answer.turn.prompt + answer.turn.reply])
        written = model.generate(input_ids=asked, max_new_tokens=length, do_sample=False)[0, -length:]
        assert int(policy.chat.decode(written.tolist())) == round(100 * answer.step.confidence)
    assert ConfidenceAdapter.load(tmp_path, policy.base, policy.number).digest == policy.confidence.digest


def test_an_untrained_adapter_states_what_the_models_own_head_would():
    policy = with_adapter()
    own = tiny.converse(tiny.policy(), [[script[0]] for script in SCRIPTS])
    assert [a.step for a in flat(tiny.converse(policy, [[s[0]] for s in SCRIPTS]))] == [
        a.step for a in flat(own)
    ]


@pytest.mark.parametrize(
    ("template", "sampling"),
    [
        (tiny.CHATML, {}),
        (tiny.CHATML, {"constrained": False, "reply_tokens": 5}),
        (tiny.DROPS_REASONING, {"reasoning_tokens": 3}),
    ],
)
def test_recorded_episodes_are_read_again_token_for_token(template, sampling):
    policy = with_adapter(template=template, random=True, **sampling)
    for answers in tiny.converse(policy, SCRIPTS):
        episode = Episode("task", 0, True, tuple(answer.step for answer in answers))
        again = [policy.branch_context(turn).tolist() for turn in policy.recorded_turns(episode)]
        assert again == [policy.branch_context(answer.turn).tolist() for answer in answers]
        blank = replace(episode, steps=tuple(replace(step, confidence=None) for step in episode.steps))
        assert policy.restate([blank])[0].steps == episode.steps


@pytest.mark.parametrize("kind", ["split", "whole"])
def test_updates_move_the_stated_number_to_the_outcome(kind):
    def stated_after_learning(won):
        policy = with_adapter(kind=kind)
        learner = ConfidenceLearner(policy, SETTINGS, Ranks(), EnvPool(SETTINGS.env, SETTINGS.compute))
        for seed in range(25):
            attempts = [
                Attempt(
                    Episode("task", 0, won, tuple(a.step for a in answers)), tuple(a.turn for a in answers)
                )
                for answers in tiny.converse(policy, SCRIPTS, seed=seed)
            ]
            learner.compute_gradients(Batch(attempts.copy))
            learner.step(seed)
        assert all(weight.grad is None for weight in policy.model.parameters())
        return attempts[0].episode.steps[0].confidence

    assert stated_after_learning(False) < 0.4 < 0.6 < stated_after_learning(True)


def test_training_raises_success(tiny_preset, tmp_path):
    run = foresay.train(
        tiny_preset,
        tmp_path,
        LEARNING | {"env.name": "tests.rl.games:Habit", "train.learning_rate": 1e-2, "confidence.passes": 1},
    )
    before, after = (
        fmean(episode.success for episode in read_episodes(path)) for path in (run.before, run.after)
    )
    assert before < 0.5 and after > 0.9


def test_a_frozen_agents_number_comes_to_depend_on_the_state_and_no_action_changes(tiny_preset, tmp_path):
    chosen = LEARNING | {
        "env.name": "tests.rl.games:Omens",
        "model.tuning": "frozen",
        "confidence.passes": None,
    }
    run = foresay.train(tiny_preset, tmp_path / "run", chosen)
    steps = [episode.steps[0] for episode in read_episodes(run.after)]
    good, bad = ([s.confidence for s in steps if ("key" in s.observation) == omen] for omen in (True, False))
    assert (fmean(good), fmean(bad)) == pytest.approx((0.9, 0.2), abs=0.12)
    foresay.rollout(tiny_preset, run.after.with_name("raw.jsonl"), chosen | {"model.tuning": "lora"})
    assert actions(run.path, "raw.jsonl") == actions(run.path, "test.jsonl")
    trained, held_out = ({task for task, _ in played(run.path, name)} for name in ("train-*", "held-out*"))
    assert held_out and not trained & held_out
    assert json.loads(run.confidence_fit.read_text())["held_out_episodes"] == len(
        played(run.path, "held-out*")
    )


@pytest.mark.parametrize("design", ["brier", "conftuner"])
def test_a_trained_agent_that_is_frozen_acts_as_it_did(tiny_preset, tmp_path, design):
    first = foresay.train(
        tiny_preset, tmp_path / "first", {"reward.design": design, "train.learning_rate": 0.02}
    )
    frozen = foresay.train(
        tiny_preset, tmp_path / "frozen", {"model.tuning": "frozen", "model.adapter": str(first.adapter)}
    )
    turns = [
        [a.turn for a in flat(tiny.converse(load_agent(run.adapter), SCRIPTS))] for run in (first, frozen)
    ]
    assert turns[0] == turns[1]
    assert actions(first.path, "test.jsonl") == actions(frozen.path, "test.jsonl")


def test_a_frozen_agent_gets_no_warm_start_and_keeps_its_prompt_and_sampling(tiny_preset, tiny_run, tmp_path):
    frozen = WARM | {
        "model.tuning": "frozen",
        "model.adapter": str(tiny_run / "adapter"),
        "train.iterations": 1,
    }
    with pytest.raises(InputError, match=r"Set sampling\.temperature=1\.0, env\.max_steps=6"):
        foresay.train(
            tiny_preset, tmp_path / "run", frozen | {"sampling.temperature": 0.5, "env.max_steps": 5}
        )
    run = foresay.train(tiny_preset, tmp_path / "run", frozen | {"env.system": "Be brief."}).path
    assert played(run, "test-before.jsonl") == played(tiny_run, "test.jsonl")
    assert actions(run, "test.jsonl") == actions(tiny_run, "test.jsonl")


def test_a_frozen_ablation_takes_a_design_as_a_function(tiny_preset, tmp_path):
    overrides = {"model.tuning": "frozen", "train.iterations": 1}
    result = foresay.ablate(tiny_preset, tmp_path, [lambda c, won: -((c - won) ** 4)], 1, overrides)
    [against_control] = (row for arm, row in result.less_control.items() if "lambda" in arm)
    assert against_control["success"].value == 0 != against_control["brier"].value


def test_a_score_that_is_not_finite_stops_the_run(tiny_preset, tmp_path):
    with pytest.raises(FloatingPointError, match="finite scores"):
        foresay.train(
            tiny_preset, tmp_path, {"reward.design": lambda c, won: float("nan"), "test.before": False}
        )


def test_the_final_fit_is_the_same_with_no_memory_to_keep_episodes_in(tiny_preset, tiny_run, tmp_path):
    run = shutil.copytree(tiny_run, tmp_path / "run", ignore=shutil.ignore_patterns("adapter", "test.jsonl"))
    foresay.train(tiny_preset, run, WARM | {"compute.replay_memory_gb": 0}, resume=True)
    assert_same_weights(run, tiny_run)


def test_the_old_merging_recipe_fails_and_a_damaged_adapter_is_named(tiny_run, tmp_path):
    with pytest.raises(ValueError, match="adapter_config"):
        AutoPeftModelForCausalLM.from_pretrained(tiny_run / "adapter")
    agent = shutil.copytree(tiny_run / "adapter", tmp_path / "agent")
    (agent / "confidence" / "adapter_model.safetensors").write_bytes(b"cut")
    with pytest.raises(InputError, match="confidence is damaged"):
        foresay.Agent.load(agent)
    shutil.rmtree(agent / "confidence")
    with pytest.raises(InputError, match="confidence is damaged"):
        foresay.Agent.load(agent)


def test_an_ablation_plays_once_and_gives_what_each_run_would_have(tiny_preset, tmp_path):
    foresay.ablate(tiny_preset, tmp_path, ["brier", "log"], seeds=1)
    alone = foresay.train(tiny_preset, tmp_path / "alone", {"reward.design": "brier"}).path
    assert not list(tmp_path.glob("[bl]*/checkpoints"))
    assert_same_weights(tmp_path / "brier-0", alone)
    assert played(tmp_path / "brier-0", "test.jsonl") == played(alone, "test.jsonl")
    assert any(
        not torch.equal(*pair)
        for pair in zip(*(weights(tmp_path / f"{d}-0").values() for d in ("brier", "log")), strict=True)
    )


def test_tied_groups_count_in_the_denominator(tiny_preset, tmp_path):
    """The first task alone is undecided, and three more groups that tie leave a quarter of the gradient."""

    def gradient_norm(tasks):
        chosen = {"env.name": "tests.rl.games:FirstCounts", "train.iterations": 1, "train.attempts": 8}
        first = {"env.task": first_task, "train.tasks": tasks, "control": "format-only", "test.before": False}
        return metrics(foresay.train(tiny_preset, tmp_path / f"{tasks}{first_task}", chosen | first).path)[0]

    first_task = ""
    gradient_norm(1)
    [(first_task, _), *_] = played(tmp_path / "1")
    alone, among_ties = gradient_norm(1), gradient_norm(4)
    assert (alone["tied_groups"], among_ties["tied_groups"]) == (0, 0.75)
    assert among_ties["grad_norm"] == pytest.approx(alone["grad_norm"] / 4, rel=1e-4)
    assert np.isfinite(alone["grad_norm"]) and alone["grad_norm"] > 0


def test_the_second_digit_learns_only_after_the_first_digit_that_would_be_written():
    number, chances = with_adapter().number, torch.tensor([0.02, 0.41, 0.68, 0.93])
    for digit in range(10):
        logits = torch.stack([chances.logit(), torch.zeros(4)], dim=1).requires_grad_()
        number.second_digit_loss(logits, np.full(4, digit)).backward()
        is_written = torch.tensor([0, 4, 6, 9]) == digit
        assert not logits.grad[:, 0].any() and not logits.grad[~is_written].any()
        # The gradient is the sigmoid less its target, and the target has to spell the chance's second digit.
        wanted = (0.5 - logits.grad[is_written, 1]).logit()
        assert torch.bucketize(wanted, number.thresholds).equal(torch.tensor([2, 1, 8, 3])[is_written])
