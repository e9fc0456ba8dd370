"""Two ranks that each hold half of the model make the run of one process."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM

import foresay
from foresay.episodes.jsonl import read_episodes
from tests import tiny
from tests.conftest import WARM
from tests.rl.runs import assert_same_weights, checkpoints, free_port, metrics, played, weights

BRIEF = {"env.name": "tests.toy:Treadmill", "train.iterations": 2, "train.tasks": 3, "train.kl": 0.01}
BRIEF |= {"test.before": False, "test.tasks": 1, "test.attempts": 1, "compute.batch_tokens": 300}
BRIEF |= {"confidence.passes": 1, "confidence.held_out_tasks": 0}
VALIDATED = {"validation.every": 2, "validation.tasks": 1}
FULL = {"model.tuning": "full", "train.learning_rate": 1e-4}
IDLE_RANK = {"train.tasks": 1, "train.attempts": 8}
RUNS = {
    "lora": BRIEF | WARM | VALIDATED | {"warmup.episodes": 3, "confidence.held_out_tasks": 1},
    "full": BRIEF | WARM | VALIDATED | FULL,
    "nf4": BRIEF | {"model.quantize": "nf4", "model.lora_layers": 2},
    "experts": BRIEF | FULL | IDLE_RANK,
    "bfloat16": BRIEF | FULL | {"model.dtype": "bfloat16", "train.iterations": 1},
    "stopped": BRIEF | FULL | {"train.iterations": 3, "log.checkpoint_every": 100},
}


@pytest.fixture(scope="module")
def launched(tiny_preset, tmp_path_factory):
    """The folder of all those runs, made by one launch with accelerate's FSDP configuration."""
    folder, words = tmp_path_factory.mktemp("sharded"), tiny.tokenizer()
    # Two ranks divide neither these experts nor this vocabulary, and the embeddings are tied to the head.
    shape = {
        "num_experts": 5,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 16,
        "tie_word_embeddings": True,
    }
    config = AutoConfig.for_model("qwen3_moe", vocab_size=len(words) + 1, **tiny.FAST["qwen3"], **shape)
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder / "model")
    words.save_pretrained(folder / "model")
    runs = RUNS | {"experts": RUNS["experts"] | {"model.name": str(folder / "model")}}
    foresay.train(tiny_preset, folder / "stopped", runs["stopped"] | {"train.iterations": 1})
    (folder / "runs.json").write_text(json.dumps(runs))

    launch = [
        "-m",
        "accelerate.commands.launch",
        "--config_file",
        Path(__file__).parents[2] / "launch/fsdp.yaml",
    ]
    launch += ["--num_processes", "2", "--main_process_port", free_port()]
    ended = subprocess.run(
        [sys.executable, *launch, "-m", "tests.rl.on_two_ranks", tiny_preset, folder],
        env=os.environ | {"CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert ended.returncode == 0, ended.stderr
    return folder


def seen(launched, name):
    return [json.loads((launched / f"{name}-{rank}.json").read_text()) for rank in (0, 1)]


def alone(tiny_preset, launched, name, run):
    return foresay.train(tiny_preset, run, json.loads((launched / "runs.json").read_text())[name]).path


@pytest.mark.parametrize("name", ["lora", "full", "nf4", "experts"])
def test_two_ranks_hold_half_each_and_make_the_run_of_one(tiny_preset, launched, tmp_path, name):
    first, second = seen(launched, name)
    assert first["passes"] != second["passes"]
    assert first["held"] + second["held"] == pytest.approx(1) and first["held"] < 0.6
    assert first["most_whole_layers"] == first["models"] == 1

    two, one = launched / name, alone(tiny_preset, launched, name, tmp_path)
    assert played(two, "*") == played(one, "*")
    assert_same_weights(two, one)
    # AdamW's step hides the gradient's scale, so that is compared too.
    for figure in ("grad_norm", "kl", "confidence_loss"):
        sharded, whole = ([row[figure] for row in metrics(run)] for run in (two, one))
        assert sharded == pytest.approx(whole, rel=1e-3, abs=1e-7)
    assert max(row["grad_norm"] for row in metrics(one)) > 0.01
    if "validation.every" in RUNS[name]:
        torch.testing.assert_close(weights(two, "best"), weights(one, "best"), atol=1e-5, rtol=0)
    tested = next(read_episodes(two / "episodes" / "test.jsonl"))
    assert foresay.Agent.load(two).provenance.model == tested.provenance.model


def test_in_bfloat16_the_master_weights_are_float32_and_the_saved_model_is_the_one_that_played(
    tiny_preset, launched, tmp_path
):
    two, one = launched / "bfloat16", alone(tiny_preset, launched, "bfloat16", tmp_path)
    assert metrics(two)[0]["grad_norm"] == pytest.approx(metrics(one)[0]["grad_norm"], rel=0.05)
    name = "model.layers.0.mlp.up_proj.weight"
    master = load_file(two / "checkpoints/000001/optimizer-0.safetensors")[f"{name}/weight"]
    saved = weights(two, "checkpoints/000001")[False, name][: len(master)]
    assert torch.equal(master.bfloat16(), saved) and not torch.equal(master, saved.float())
    tested = next(read_episodes(two / "episodes" / "test.jsonl"))
    assert foresay.Agent.load(two).provenance.model == tested.provenance.model


def test_two_ranks_take_up_a_run_of_one_stop_in_mid_pass_and_hand_it_back(tiny_preset, launched, tmp_path):
    run = shutil.copytree(launched / "stopped", tmp_path / "run")
    assert [each["exit_code"] for each in seen(launched, "stopped")] == [143, 143]
    assert checkpoints(run) == [1, 2]
    shares = [load_file(path) for path in run.glob("checkpoints/000002/optimizer-*")]
    for name, rows in (("lm_head", len(tiny.tokenizer())), ("model.layers.0.mlp.up_proj", 48)):
        assert [len(share[f"{name}.weight/exp_avg"]) for share in shares] == pytest.approx(
            [rows / 2] * 2, abs=1
        )

    foresay.train(tiny_preset, run, RUNS["stopped"], resume=True)
    assert_same_weights(run, alone(tiny_preset, launched, "stopped", tmp_path / "one"))
