import re

import pytest

import foresay
from foresay.common.errors import InputError
from foresay.config.loading import load_settings, parse_overrides, presets
from foresay.rollouts.seeds import shuffled_tasks, warmup_tasks


@pytest.mark.parametrize("name", presets())
def test_every_preset_loads_and_names_only_options_that_its_environment_has(name):
    settings = load_settings(name)
    settings.env.recipe().arguments("train")
    assert "Instruct" in settings.model.name or settings.model.name == "Qwen/Qwen3-8B"  # A chat model too.


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"train.iteration": 3}, "Did you mean 'train.iterations'?"),
        ({"trian.tasks": 3}, "Did you mean 'train.tasks'?"),
        ({"sampling.top_p": 0.8}, "there is no setting sampling.top_p"),
        ({"train.tasks": 0}, "train.tasks = 0"),
        ({"train.learning_rate": float("nan")}, "finite"),
        ({"reward.design": "bier"}, "Did you mean 'brier'?"),
        ({"control": "format"}, "'format-only'"),
        ({"sampling.temperature": 0}, "Raise it to train"),
        ({"model.name": "./no/such/folder"}, "can't load './no/such/folder'"),
        ({"model.adapter": "nowhere"}, "has no adapter_model.safetensors"),
        ({"env.name": "textwrld"}, "The nearest is 'textworld'"),
        ({"env.name": "tests.toy:Dors"}, "The nearest is 'Doors'"),
        ({"env.name": "no_such_module:Env"}, "can't import 'no_such_module'"),
        ({"env.room": 2}, "The nearest is 'rooms'"),
        ({"env.name": "textworld", "env.data": "nowhere"}, "no such folder"),
        ({"test.split": "tset"}, "`split` can't be 'tset'"),
        ({"test.split": "train"}, "in both train and train"),
    ],
)
def test_a_wrong_setting_is_refused_before_anything_is_written(tiny_preset, tmp_path, overrides, message):
    with pytest.raises((InputError, InputError), match=re.escape(message)):
        foresay.train(tiny_preset, tmp_path / "run", overrides)
    assert not (tmp_path / "run").exists()


def test_a_misspelt_preset_and_a_broken_file_are_named(tmp_path):
    with pytest.raises(InputError, match="Did you mean 'quickstart'"):
        load_settings("quikstart")
    (tmp_path / "mine.toml").write_text("seed = 1\n[model]\nname = unquoted\n")
    with pytest.raises(InputError, match=r"mine\.toml.*line 3"):
        load_settings(tmp_path / "mine.toml")


def test_a_file_saved_on_windows_reads_the_same(tmp_path):
    (tmp_path / "mine.toml").write_text(presets()["quickstart"].read_text(), "utf-8-sig", newline="\r\n")
    assert load_settings(tmp_path / "mine.toml") == load_settings("quickstart")


def test_overrides_are_toml_values_or_bare_text():
    given = ["a=1e-3", "b=[1, 2]", "c=org/model-1.5B", "d=False", "e = x=y", "f="]
    assert parse_overrides(given) == {
        "a": 1e-3,
        "b": [1, 2],
        "c": "org/model-1.5B",
        "d": False,
        "e": "x=y",
        "f": None,
    }
    assert load_settings("quickstart", {"model.lora_layers": None}).model.lora_layers is None


def test_each_task_comes_once_an_epoch_and_the_warm_starts_come_last():
    tasks = [f"t{number}" for number in range(10)]
    stream = [task for start in range(0, 21, 3) for task in shuffled_tasks(tasks, 0, start, 3)]
    assert sorted(stream[:10]) == sorted(stream[10:20]) == tasks
    assert stream[:10] != stream[10:20]
    assert set(warmup_tasks(tasks, 0, 4)) == set(stream[6:10])
    assert len(warmup_tasks(tasks, 0, 25)) == 25
