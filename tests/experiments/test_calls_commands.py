"""The commands on tool calls, with a tiny model that copies a colour and has to guess a number of coats."""

import json
import math
import shutil

import numpy as np
import pytest
from typer.testing import CliRunner

import foresay
from foresay.calls.call import Call
from foresay.calls.parsing import parse_call
from foresay.common.errors import InputError
from foresay.episodes.jsonl import read_episodes
from foresay.episodes.records import ScoreKind
from foresay.estimators.store import load_estimator
from foresay.evaluation.report.section import print_sections
from foresay.experiments.tool_calls import baselines as call_baselines
from foresay.experiments.tool_calls.self_train import Kept
from foresay.scripts.cli import app
from tests.caller import TOOLS, request, save_caller
from tests.calls.samples import write


@pytest.fixture(scope="module")
def preset(tmp_path_factory, tiny_encoder):
    return save_caller(tmp_path_factory.mktemp("calls"), tiny_encoder)


@pytest.fixture(scope="module")
def run(preset):
    return foresay.train(preset, preset.parent / "run").path


@pytest.fixture(scope="module")
def reranked(run):
    return foresay.rerank_calls(run, run.parent / "reranked", samples=4)


def is_right(task_id, call):
    return call == Call(**request(int(task_id))["calls"][0])


def test_reranking_reports_the_calls_that_it_wrote_and_the_probe_finds_the_guesses(run, reranked):
    lines = [json.loads(line) for line in (run.parent / "reranked" / "calls.jsonl").open()]
    pools = list(read_episodes(run.parent / "reranked" / "test.jsonl"))
    shares = {name: each.value for name, each in reranked.exact_match.values.items()}
    assert shares[reranked.chosen] == np.mean([is_right(e["task_id"], Call(**e["call"])) for e in lines])
    assert shares["greedy"] == np.mean([each.success for each in pools if each.attempt == 0])
    assert (
        shares["pool's best"] == len({each.task_id for each in pools if each.success}) / 40 > shares["greedy"]
    )
    assert reranked.fields.auroc.values["probe"].low > 0.85
    probe = load_estimator(run.parent / "reranked" / "estimators" / "call-probe.safetensors")
    assert not set(probe.tasks) & {each["task_id"] for each in lines}


def test_pools_are_reused_only_by_the_settings_that_made_them(run, reranked, tmp_path):
    out = shutil.copytree(run.parent / "reranked", tmp_path / "again")
    before = (out / "test.jsonl").stat().st_mtime_ns
    result = CliRunner().invoke(app, f"calls rerank {run} --out {out} --samples 4 --scores logprob")
    assert "logprob/values" in result.stdout
    assert (out / "test.jsonl").stat().st_mtime_ns == before
    changed_settings = ({"overrides": each} for each in ({"sampling.temperature": 0.5}, {"seed": 1}))
    for change in ({"samples": 2}, {"layers": [0]}, *changed_settings):
        with pytest.raises(InputError, match="Choose another --out"):
            foresay.rerank_calls(run, out, **{"samples": 4} | change)
    (out / "calls.jsonl").write_text("corrected by hand")
    with pytest.raises(InputError, match="is not an unchanged file of chosen calls"):
        foresay.rerank_calls(run, out, samples=4)


def test_a_servers_logprobs_are_enough_to_rebuild_a_call_that_it_never_wrote(preset, tmp_path):
    from tests.rollouts.test_server import serving

    def respond(asked, _):
        """Greedy, it is unsure of a wrong colour. Sampling, it is unsure of a wrong number."""
        number = asked["messages"][0]["content"].partition("Request: ")[2][:3] or "0"
        [call] = request(int(number))["calls"]
        colour, coats = call["arguments"].values()
        values = [("綠", 0.1), (coats, 0.9)] if asked["temperature"] == 0 else [(colour, 0.9), (9, 0.1)]
        pieces = [(f'<action>{{"name": "{call["name"]}", "arguments": {{"colour": "', 1), values[0]]
        pieces += [('", "coats": ', 1), values[1], ("}}</action>", 1)]
        tokens = [
            {"token": bytes([byte]).decode(errors="replace"), "bytes": [byte], "logprob": math.log(chance)}
            for text, chance in pieces
            for byte in str(text).encode()
        ]
        message = {"role": "assistant", "content": "".join(str(text) for text, _ in pieces)}
        return 200, {"choices": [{"message": message, "logprobs": {"content": tokens}}]}

    with serving(respond) as url:
        few = {"baselines.tasks": 6, "test.tasks": 4}
        result = foresay.rerank_calls(preset, tmp_path, few, samples=1, server=url)
    shares = {name: each.value for name, each in result.exact_match.values.items()}
    assert result.chosen == "logprob/values"
    assert (shares["logprob/values"], shares["logprob/call"], shares["pool's best"]) == (1, 0, 0)


def test_baselines_score_fields_calls_and_episodes_and_a_gate_acts_on_a_calls_score(
    run, tmp_path, monkeypatch
):
    fitted_on, fit_mice = [], call_baselines.fit_mice

    def noting(fitting, *options):
        fitted_on.append({call.name for step in fitting[0] if (call := parse_call(step.action))})
        return fit_mice(fitting, *options)

    monkeypatch.setattr(call_baselines, "fit_mice", noting)
    out = tmp_path / "scored.jsonl"
    result = foresay.baselines(run, out, {"baselines.tasks": 30}, leave_one_api_out=True)
    assert [set(TOOLS) - names for names in fitted_on] == [{tool} for tool in TOOLS]
    figures = json.loads(json.dumps(result.to_json(), allow_nan=False))
    for name in ("raw", "mice-forest", "mice-logistic-new-api"):
        evaluated = figures["estimators"][name]["all"]["etcu"]["value"]
        assert figures["utility"]["etcu"]["values"][name]["value"] == pytest.approx(evaluated)
    assert "Expected tool-calling utility" in result.report.read_text()

    episode = next(read_episodes(out))
    kinds = [episode.score_kinds[name] for name in ("probe", "call-probe", "field-probe")]
    assert kinds == [ScoreKind("episode"), ScoreKind("call", probability=False), ScoreKind("field")]
    [step] = episode.steps
    assert step.scores["call-probe"] == min(scores["field-probe"] for scores in step.fields.values())

    probe = [result.estimators / "call-probe.safetensors"]
    foresay.rollout(run, tmp_path / "validation.jsonl", split="validation", estimators=probe)
    gate = foresay.fit_gate(tmp_path / "validation.jsonl", score="call-probe", error_cost=1, handoff_cost=0.2)
    gated = foresay.rollout(run, tmp_path / "gated.jsonl", estimators=probe, gate=gate)
    assert (gate.predicts, gated.withheld > 0, gated.won > 5 * gated.failed) == ("call", True, True)

    again = foresay.rollout(
        run, tmp_path / "again.jsonl", estimators=probe, replay=run / "episodes/test.jsonl"
    )
    assert next(read_episodes(again.path)).steps[0].fields.keys() == step.fields.keys()

    live = foresay.Agent.load(run, estimators=probe).act(step.observation)
    assert live.fields.keys() == parse_call(live.action).fields.keys()


def test_self_training_repeats_with_three_arms_and_its_probe_keeps_the_better_calls(run, tmp_path):
    out = tmp_path / "self"
    few = "--set test.tasks=8 --set baselines.tasks=30"
    command = f"calls self-train {run} --out {out} --rounds 2 --threshold 0.6 {few} --json"
    result = json.loads(CliRunner().invoke(app, command, catch_exceptions=False).stdout)
    arms = [f"{arm}-{number}" for number in (1, 2) for arm in ("unfiltered", "logprob", "probe")]
    assert list(result["exact_match"]["values"]) == ["base", "fine-tuned", *arms]
    everything, likeliest, passed = (result["kept"][arm] for arm in arms[:3])
    assert everything["calls"] > passed["calls"] == likeliest["calls"] > 0
    assert passed["right"] / passed["calls"] > everything["right"] / everything["calls"]
    names = ("base", "fine-tuned", "unfiltered-1", "probe-1")
    models = [next(read_episodes(out / "episodes" / f"{name}.jsonl")).provenance.model for name in names]
    assert len(set(models)) == 4
    assert foresay.Agent.load(out / "probe-1").provenance.model == models[-1]


def test_requests_with_no_label_are_reranked_and_self_trained_on_and_never_graded(preset, tmp_path):
    bare = [{key: value for key, value in request(n).items() if key != "calls"} for n in range(200, 204)]
    data = write(tmp_path / "mixed.jsonl", [*map(request, range(80)), *bare])
    own = {"env.data": str(data), "env.labelled": None, "test.tasks": 4}
    result = foresay.rerank_calls(
        preset, tmp_path / "r", own, samples=1, scores=["logprob"], split="unlabelled"
    )
    answered = {json.loads(line)["task_id"] for line in (tmp_path / "r" / "calls.jsonl").open()}
    assert (answered, result.exact_match) == ({each["id"] for each in bare}, None)

    trained = foresay.self_train(preset, tmp_path / "s", own, rounds=1, threshold=1)
    assert (trained.kept["unfiltered-1"], trained.kept["probe-1"].calls) == (Kept(4, right=None), 0)
    models = [
        foresay.Agent.load(tmp_path / "s" / n).provenance.model
        for n in ("fine-tuned", "probe-1", "unfiltered-1")
    ]
    assert models[0] == models[1] != models[2]
    print_sections([*result.sections(), *trained.sections()])


def test_another_environment_is_refused_before_any_work(tiny_preset, tmp_path):
    with pytest.raises(InputError, match="This works on tool calls"):
        foresay.rerank_calls(tiny_preset, tmp_path / "out")
    assert not (tmp_path / "out").exists()
