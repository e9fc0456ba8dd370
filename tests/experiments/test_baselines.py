import json
import shutil

import pytest

import foresay
from foresay.common.errors import InputError
from foresay.episodes.jsonl import read_episodes
from foresay.estimators.store import load_estimator
from foresay.evaluation.report.section import print_sections


@pytest.fixture(scope="module")
def run(tiny_preset, tiny_encoder, tmp_path_factory):
    overrides = {
        "env.name": "tests.lottery:Lottery",
        "sampling.show_admissible": False,
        "train.iterations": 2,
        "test.tasks": 60,
        "baselines.tasks": 80,
        "baselines.trees": 10,
        "baselines.encoder": tiny_encoder,
    }
    return foresay.train(tiny_preset, tmp_path_factory.mktemp("lottery") / "run", overrides).path


@pytest.fixture(scope="module")
def result(run):
    return foresay.baselines(run, run.parent / "scored.jsonl", learning_curves=True)


def test_every_estimator_scores_the_runs_own_test_episodes_and_was_fitted_on_others(run, result):
    scored, tested = (
        list(read_episodes(p)) for p in (run.parent / "scored.jsonl", run / "episodes" / "test.jsonl")
    )
    assert [(e.task_id, e.success, [s.reply for s in e.steps]) for e in scored] == [
        (e.task_id, e.success, [s.reply for s in e.steps]) for e in tested
    ]
    assert len(result.evaluation.estimators) == 21
    probe = load_estimator(result.estimators / "probe.safetensors")
    assert (len(probe.tasks), probe.provenance.model) == (80, tested[0].provenance.model)
    assert not set(probe.tasks) & {episode.task_id for episode in tested}


def test_it_runs_again_over_its_own_outputs_and_over_nothing_else(run, result, tmp_path):
    out, few = tmp_path / "scored.jsonl", {"baselines.tasks": 20, "test.tasks": 4}
    shutil.copytree(run.parent, tmp_path, ignore=shutil.ignore_patterns("run"), dirs_exist_ok=True)
    again = foresay.baselines(run, out, few)
    assert len(list(read_episodes(out))) == 8
    for changed in (again.estimators / "notes.txt", again.report, out):
        changed.write_text("mine")
        with pytest.raises(InputError, match="left alone"):
            foresay.baselines(run, out, few)
        changed.unlink()


def test_the_probe_reads_the_odds_that_the_observation_shows(result):
    assert result.evaluation.estimators["probe"]["all"]["auroc"].low > 0.6


def test_the_table_report_and_json_hold_costs_layers_and_learning_curves(result, capsys):
    print_sections(result.sections())
    assert "mice-forest" in capsys.readouterr().out
    figures = json.loads(json.dumps(result.to_json(), allow_nan=False))
    assert figures["milliseconds"]["stack"] > figures["milliseconds"]["logprob-mean"] > 0
    assert [tasks for tasks, _ in figures["learning_curves"]["probe"]] == [7, 14, 28, 56]
    assert all(
        title in result.report.read_text() for title in ("AUROC by layer", "Learning curves", "ms a step")
    )


def test_a_saved_estimator_gives_the_same_scores_live_and_drives_a_gate(run, result, tmp_path):
    scored = list(read_episodes(run.parent / "scored.jsonl"))
    files = [result.estimators / f"{name}.safetensors" for name in ("probe", "mice-logistic")]
    foresay.rollout(run, tmp_path / "validation.jsonl", split="validation", tasks=40, estimators=files[:1])
    gate = foresay.fit_gate(tmp_path / "validation.jsonl", score="probe", error_cost=1, handoff_cost=0.45)
    assert not set(gate.tasks) & set(load_estimator(files[0]).tasks)
    ended = foresay.rollout(run, tmp_path / "live.jsonl", tasks=20, estimators=files, gate=gate)
    assert ended.withheld and ended.won
    for live, recorded in zip(read_episodes(tmp_path / "live.jsonl"), scored, strict=False):
        assert live.withheld == (not gate.passes(live.steps[-1].scores["probe"]))
        for step, same in zip(live.steps, recorded.steps, strict=False):
            assert step.scores == pytest.approx({name: same.scores[name] for name in step.scores}, abs=1e-3)
    step = foresay.Agent.load(run, estimators=[result.estimators]).act("Ticket 1.", ["wait", "rest"])
    assert len(step.scores) == 20


def test_an_estimator_refuses_another_checkpoint_unless_transfer_is_what_is_measured(
    run, result, tiny_preset, tmp_path
):
    earlier, few = run / "checkpoints" / "000001", {"baselines.tasks": 12, "test.tasks": 4}
    with pytest.raises(InputError, match="probe was fitted for the model"):
        foresay.rollout(earlier, tmp_path / "out.jsonl", estimators=[result.estimators / "probe.safetensors"])
    moved = foresay.baselines(earlier, tmp_path / "moved.jsonl", few, on_checkpoint=run, on_env=tiny_preset)
    judged = next(read_episodes(tmp_path / "moved.jsonl"))
    assert judged.task_id.startswith("hall-")
    assert judged.provenance.model != load_estimator(moved.estimators / "probe.safetensors").provenance.model
