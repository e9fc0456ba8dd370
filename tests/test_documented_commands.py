"""Every command that the manual shows, with a tiny model and a toy environment behind each preset's name."""

import re
import shlex
import shutil
from pathlib import Path

import pytest
from typer.main import get_command
from typer.testing import CliRunner

import foresay
from foresay.config import loading as configure
from foresay.config import runs as source
from foresay.scripts.cli import app

ROOT = Path(__file__).parent.parent
PAGES = {page.name: page for page in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")))}
# The other pages' commands need a data set, and are run beside the tests of their environments.
SELF_CONTAINED = [
    "README.md",
    "baselines.md",
    "confidence.md",
    "designs.md",
    "evaluate.md",
    "gate.md",
    "scale.md",
    "training.md",
]
SMALLER = {
    "foresight": "--tasks 2 --forks 2",
    "rollout": "--layers 1,2",
    "ablate": "--seeds 1 --jobs 1 --set train.iterations=8",
}


def commands(page):
    blocks = re.findall(r"^```\w*\n(.*?)^```", PAGES[page].read_text(), re.DOTALL | re.MULTILINE)
    lines = (line.strip() for block in blocks for line in block.replace("\\\n", " ").splitlines())
    return [
        shlex.split(line.replace("$seed", "0"), comments=True)[1:]
        for line in lines
        if line.startswith("foresay ")
    ]


@pytest.mark.parametrize("page", PAGES)
def test_each_command_has_options_presets_and_settings_that_exist(page):
    for words in commands(page):
        command = get_command(app)
        while hasattr(command, "commands"):
            command = command.commands[words.pop(0)]
        given = command.make_context(command.name, words).params
        if command.name in ("train", "ablate") and not given["source"].endswith(".toml"):
            overrides = configure.parse_overrides(given["assignments"])
            configure.load_settings(
                given["source"], {key.rpartition("/")[2]: v for key, v in overrides.items()}
            )


@pytest.fixture(scope="module")
def stand_in(tiny_preset, tiny_encoder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stand-in")
    baselines = f'baselines = {{ encoder = "{tiny_encoder}", tasks = 7, attempts = 6, trees = 3 }}'
    # Treadmill's outcomes are a coin's, so that any few tasks give the estimators both kinds to learn from.
    preset = tiny_preset.read_text().replace("Doors", "Treadmill")
    (folder / "tiny.toml").write_text(
        preset.replace("trackers", "keep_checkpoints = 8, trackers") + baselines
    )
    foresay.train(folder / "tiny.toml", folder / "run")
    with (folder / "episodes.jsonl").open("wb") as file:
        for split in ("train", "test"):
            file.write(
                foresay.rollout(
                    folder / "run", folder / f"{split}.jsonl", split=split, tasks=8
                ).path.read_bytes()
            )
    return folder


@pytest.mark.parametrize("page", SELF_CONTAINED)
def test_a_pages_commands_run_in_order(page, stand_in, tmp_path, monkeypatch):
    presets = dict.fromkeys(configure.presets(), stand_in / "tiny.toml")
    for module in (configure, source):
        monkeypatch.setattr(module, "presets", lambda: presets)
    monkeypatch.chdir(tmp_path)
    shutil.copy(stand_in / "tiny.toml", "mine.toml")
    shutil.copy(stand_in / "episodes.jsonl", "episodes.jsonl")
    Path("answers.csv").write_text(
        "id,method,confidence,correct\n1,a,0.9,1\n2,a,0.4,0\n1,b,0.5,0\n2,b,0.5,1\n"
    )
    shown = commands(page)
    assert shown
    made = {words[words.index("--out") + 1] for words in shown if "--out" in words}
    for run in {"RUN", "CONTROL_RUN", "TRAINED_RUN", "runs/mine", "runs/quickstart"} - made:
        shutil.copytree(stand_in / "run", run)
    for words in shown:
        result = CliRunner().invoke(app, words + SMALLER.get(words[0], "").split(), catch_exceptions=False)
        assert result.exit_code == 0, (words, result.output)
