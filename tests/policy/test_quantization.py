"""A base model in 4 bits, under a LoRA."""

import sys

import pytest
import torch

import foresay
from foresay.common.errors import InputError
from foresay.experiments.distillation import distil
from foresay.policy.loading import adapter_digest, load_model, trainable
from foresay.policy.settings import ModelSettings
from foresay.rollouts.loading import load_agent
from tests.rl.runs import metrics, played

CPU = torch.device("cpu")
NF4 = {"model.quantize": "nf4"}


def test_the_gradient_is_that_of_the_dequantized_weights_even_after_a_rollout(tiny_model):
    settings = ModelSettings(name=str(tiny_model), dtype="float32", quantize="nf4")
    quantized = load_model(settings, CPU)
    plain = load_model(settings.model_copy(update={"quantize": None}), CPU)
    assert (adapter_digest(quantized), adapter_digest(plain)) == ("nf4", None)
    sizes = [
        sum(w.nbytes for w in model.model.model.layers.parameters() if not w.requires_grad)
        for model in (quantized, plain)
    ]
    assert sizes[0] < sizes[1] / 6

    dequantized = load_model(settings.model_copy(update={"tuning": "full"}), CPU).state_dict()
    for name, weight in plain.get_base_model().named_parameters():
        if "lora_" not in name:
            weight.data = dequantized[name.replace(".base_layer", "")]
    tokens = torch.arange(3, 30)[None]
    with torch.no_grad():
        quantized(tokens)
    for model in (quantized, plain):
        model(tokens, labels=tokens).loss.backward()
    gradients = [{name: w.grad for name, w in trainable(model).items()} for model in (quantized, plain)]
    torch.testing.assert_close(*gradients, atol=1e-6, rtol=1e-3)
    assert any(gradient.abs().max() > 1e-3 for gradient in gradients[0].values())


def test_an_agent_is_played_quantized_as_it_was_trained_and_distils_to_a_plain_model(tiny_preset, tmp_path):
    brief = {
        "warmup.steps": 1,
        "train.kl": 0.01,
        "train.iterations": 2,
        "test.before": False,
        "confidence.held_out_tasks": 0,
    }
    run = foresay.train(tiny_preset, tmp_path / "run", NF4 | brief).path
    assert max(row["logprob_gap"] for row in metrics(run)) < 1e-4
    assert "+nf4+" in foresay.Agent.load(run).provenance.model
    policy = load_agent(run / "adapter")
    assert type(policy.base.model.layers[0].mlp.up_proj.base_layer).__name__ == "Linear4bit"
    foresay.rollout(tiny_preset, run / "episodes" / "again.jsonl", {"model.adapter": str(run / "adapter")})
    assert played(run, "again.jsonl") == played(run, "test.jsonl")

    plain = load_agent(distil(run, tmp_path / "plain", episodes=2).adapter)
    assert type(plain.base.model.layers[0].mlp.up_proj) is torch.nn.Linear
    assert "nf4" not in plain.provenance().model.split("+")


def test_what_cannot_be_quantized_is_refused_before_the_run_is_made(tiny_preset, tmp_path, monkeypatch):
    with pytest.raises(InputError, match="Use lora"):
        foresay.train(tiny_preset, tmp_path / "run", NF4 | {"model.tuning": "full"})
    monkeypatch.setitem(sys.modules, "bitsandbytes", None)
    with pytest.raises(InputError, match=r'pip install "\.\[nf4\]"'):
        foresay.train(tiny_preset, tmp_path / "run", NF4)
    assert not (tmp_path / "run").exists()
