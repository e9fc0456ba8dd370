"""The manual's examples, run as they stand on the page."""

import re
import runpy
from pathlib import Path

import pytest
from typer.testing import CliRunner

import foresay
from foresay.episodes.jsonl import read_episodes
from foresay.scripts.cli import app

ROOT = Path(__file__).parent.parent


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


def test_the_settings_page_is_current():
    lines = runpy.run_path(str(ROOT / "docs" / "make_settings.py"))["lines"]()
    assert (ROOT / "docs" / "settings.md").read_text() == "\n".join(lines) + "\n"


def test_every_link_leads_to_a_page_and_a_heading():
    for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name}: {path}"
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else []
            anchors = [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
            assert not anchor or anchor in anchors, f"{page.name}: {path}#{anchor}"


def test_the_example_environment_trains_evaluates_and_forks_from_the_command_line(
    tiny_model, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    Path("guess.py").write_text(blocks("environments.md", "python")[0])
    Path("guess.toml").write_text(blocks("environments.md", "toml")[0])
    small = f"--set model.name={tiny_model} --set train.iterations=2 --set test.tasks=8 --set compute.batch_episodes=8"
    for command, printed in {
        f"train guess.toml --out runs/guess {small}": "8 unseen tasks, 32 episodes",
        "rollout runs/guess --split validation --tasks 3 --out v.jsonl --signals hidden --layers 0,2": "Wrote v.jsonl",
        "evaluate runs/guess --report report.html": "Brier",
        "foresight runs/guess --tasks 2 --forks 2 --steps 0,1": "ceiling, 4 forks",
    }.items():
        result = CliRunner().invoke(app, command, catch_exceptions=False)
        assert printed in result.stdout
    episodes = list(read_episodes("runs/guess/episodes/test.jsonl"))
    assert {(episode.success, episode.truncated) for episode in episodes} == {(True, False), (False, True)}


def test_the_agent_example_plays_a_real_game(tiny_preset, tmp_path, monkeypatch, capsys):
    foresay.train(tiny_preset, tmp_path / "runs" / "mine", {"train.iterations": 1})
    monkeypatch.chdir(tmp_path)
    exec(blocks("training.md", "python")[0])
    assert re.fullmatch(r"([a-z][^\n]* 0\.\d+\n){1,6}", capsys.readouterr().out)


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::peft.utils.warning.PeftWarning")
def test_the_plain_peft_example_states_what_the_agent_does(tiny_preset, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    foresay.train(
        tiny_preset,
        "runs/mine",
        {"env.name": "tests.rl.games:Omens", "model.tuning": "frozen", "confidence.passes": 20},
    )
    exec(blocks("confidence.md", "python")[0], example := {})
    agent, stated = foresay.Agent.load("runs/mine"), set()
    for observation in ("go north", "You are in room 3.", "take key from box"):
        conversation = agent.start()
        step = conversation.act(observation, ["left", "right"])
        asked = [{"role": "user", "content": conversation._context.messages[0]}]
        assert example["confidence"](asked, step.action) == step.confidence
        stated.add(step.confidence)
    assert len(stated) > 1


def test_the_api_page_lists_every_export_and_its_example_runs(tiny_preset, tmp_path, monkeypatch, capsys):
    page = (ROOT / "docs" / "api.md").read_text()
    assert [name for name in foresay.__all__ if f"`{name}`" not in page] == []
    monkeypatch.chdir(tmp_path)
    Path("mine.toml").write_text(tiny_preset.read_text())
    exec(blocks("api.md", "python")[0], {"__name__": "example"})
    assert re.match(r"0\.\d+", capsys.readouterr().out)


def test_the_estimator_examples_work_on_recorded_signals(tiny_preset, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    foresay.rollout(tiny_preset, "test.jsonl", attempts=8, signals=["hidden", "logprobs"])
    exec(blocks("baselines.md", "python")[0], {})
    assert re.match(r"\[0\.\d+ ", capsys.readouterr().out)
    exec(blocks("baselines.md", "python")[1], {})
    assert set(foresay.evaluate("first.jsonl").estimators) == {"stated", "first"}


def test_the_table_of_designs_is_current_and_the_example_design_is_found_cautious(tmp_path, monkeypatch):
    assert CliRunner().invoke(app, "designs").stdout in (ROOT / "docs" / "designs.md").read_text()
    (tmp_path / "mine.py").write_text(blocks("designs.md", "python")[0])
    monkeypatch.syspath_prepend(tmp_path)
    assert foresay.check_design("mine:cautious").best_reports[0.5] == 0.33
