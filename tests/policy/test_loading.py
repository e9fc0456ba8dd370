"""Weights and adapters load whole, or are refused before any work is done."""

import json
import shutil

import pytest
import torch
from peft import LoraConfig, PromptTuningConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

import foresay
from foresay.common.errors import InputError
from foresay.policy import loading
from foresay.policy.loading import load_model, load_tokenizer, save_weights, weights_digest
from foresay.policy.settings import ModelSettings
from tests import tiny

CPU = torch.device("cpu")
TOKENS = torch.arange(5, 40)[None]


def saved(folder, tied=False):
    model = tiny.base_model()
    model.config.tie_word_embeddings = tied
    model.tie_weights(recompute_mapping=True) if tied else None
    model.save_pretrained(folder / "model")
    tiny.tokenizer().save_pretrained(folder / "model")
    return AutoModelForCausalLM.from_pretrained(folder / "model")


def settings_for(folder, **more):
    adapter = str(folder / "start") if (folder / "start").exists() else None
    return ModelSettings(**{"name": str(folder / "model"), "adapter": adapter, "dtype": "float32"} | more)


def lora(**options):
    return LoraConfig(**{"task_type": "CAUSAL_LM", "r": 2, "init_lora_weights": False} | options)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"num_hidden_layers": 4}, "9 weights are missing, such as model.layers.3"),
        ({"num_hidden_layers": 2}, "9 weights have no place in the model, such as model.layers.2"),
        ({"intermediate_size": 64}, "9 weights have another shape"),
        ({"quantization_config": {"quant_method": "gptq", "bits": 4}}, "quantized with gptq"),
    ],
)
def test_a_checkpoint_that_does_not_fit_its_config_is_refused_early(tmp_path, change, cause):
    saved(tmp_path)
    config = tmp_path / "model/config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(InputError, match=cause):
        load_tokenizer(settings_for(tmp_path))


def test_a_truncated_checkpoint_is_refused_early(tmp_path):
    saved(tmp_path)
    weights = tmp_path / "model/model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    with pytest.raises(InputError, match="can't be loaded"):
        load_tokenizer(settings_for(tmp_path))


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda weights: {k.replace("model.model.", "model."): w for k, w in weights.items()}, "no place"),
        (lambda weights: dict(list(weights.items())[1:]), "1 weights are missing"),
        (lambda weights: {k: w[:1, :1].clone() for k, w in weights.items()}, "size mismatch"),
    ],
)
def test_an_adapter_that_would_not_load_whole_is_refused_early(tmp_path, damage, cause):
    get_peft_model(saved(tmp_path), lora(target_modules=["v_proj"])).save_pretrained(tmp_path / "start")
    file = tmp_path / "start" / loading.ADAPTER_WEIGHTS
    save_file(damage({key: weight.clone() for key, weight in load_file(file).items()}), file)
    with pytest.raises(InputError, match=f"model.adapter.*{cause}"):
        load_tokenizer(settings_for(tmp_path))


def test_an_adapter_of_another_kind_is_refused_early(tmp_path):
    config = PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    get_peft_model(saved(tmp_path), config).save_pretrained(tmp_path / "start")
    with pytest.raises(InputError, match="not a plain LoRA"):
        load_tokenizer(settings_for(tmp_path))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("tuning", ["lora", "full"])
@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": ["lm_head"]},
        {"target_modules": ["embed_tokens", "v_proj"]},
        {"target_modules": ["v_proj"], "modules_to_save": ["lm_head", "norm"]},
        {"target_modules": ["v_proj"], "use_dora": True},
    ],
)
def test_all_that_an_adapter_holds_is_loaded_and_saved_again(tmp_path, options, tuning):
    start = get_peft_model(saved(tmp_path, tied=True), lora(**options)).eval()
    for name, weight in start.named_parameters():
        if "modules_to_save" in name or "embed_tokens.weight" in name or "embed_tokens.base_layer" in name:
            weight.data *= 1.5
    start.save_pretrained(tmp_path / "start", save_embedding_layers=True)
    settings = settings_for(tmp_path, tuning=tuning)
    load_tokenizer(settings)
    save_weights(load_model(settings, CPU), tmp_path / "again")
    again = load_model(settings_for(tmp_path, adapter=str(tmp_path / "again")), CPU)
    torch.testing.assert_close(again(TOKENS).logits, start(TOKENS).logits, atol=1e-4, rtol=0)


def test_a_small_adapter_survives_its_merge_in_bfloat16(tmp_path):
    start = get_peft_model(saved(tmp_path), lora(target_modules="all-linear", r=8, lora_alpha=0.004))
    start.save_pretrained(tmp_path / "start")
    settings = settings_for(tmp_path, tuning="full", dtype="bfloat16")
    merged, again = (load_model(settings, CPU).state_dict() for _ in range(2))
    kept = whole = 0
    for name, layer in start.get_base_model().named_modules():
        if hasattr(layer, "lora_A"):
            delta = layer.get_delta_weight("default")
            change = merged[f"{name}.weight"].float() - layer.weight.bfloat16().float()
            kept, whole = kept + (change * delta).sum().item(), whole + (delta * delta).sum().item()
    assert kept / whole == pytest.approx(1, abs=0.1)
    assert all(torch.equal(merged[name], again[name]) for name in merged)


@pytest.mark.parametrize("hashed_whole", [2**28, 0])
def test_weights_are_known_by_their_content(tmp_path, monkeypatch, hashed_whole):
    monkeypatch.setattr(loading, "_HASHED_WHOLE", hashed_whole)
    model = tiny.base_model()
    model.save_pretrained(tmp_path / "model")
    model.save_pretrained(tmp_path / "sharded", max_shard_size="100KB")
    shutil.copytree(tmp_path / "model", tmp_path / "moved")
    model.lm_head.weight.data *= 1.01
    model.save_pretrained(tmp_path / "trained")
    first, *same, other = (weights_digest(tmp_path / n) for n in ("model", "sharded", "moved", "trained"))
    assert same == [first, first] and other != first
    assert weights_digest("owner/model") == "owner/model"


def test_gemma_4_takes_a_warm_start(tiny_preset, tmp_path):
    words = tiny.tokenizer()
    text = tiny.FAST["llama"] | {"vocab_size": len(words), "vocab_size_per_layer_input": len(words)}
    text |= {"global_head_dim": 8, "hidden_size_per_layer_input": 4}
    AutoModelForImageTextToText.from_config(AutoConfig.for_model("gemma4", text_config=text)).save_pretrained(
        tmp_path / "model"
    )
    words.save_pretrained(tmp_path / "model")
    brief = {"warmup.steps": 1, "train.iterations": 0, "test.before": False, "test.tasks": 1}
    foresay.train(tiny_preset, tmp_path / "run", {"model.name": str(tmp_path / "model"), **brief})
    weights = load_file(tmp_path / "run/adapter" / loading.ADAPTER_WEIGHTS)
    assert any(weight.any() for name, weight in weights.items() if "lora_B" in name)
