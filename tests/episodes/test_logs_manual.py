"""The examples in docs/logs.md."""

import re
import shlex
import shutil
from pathlib import Path

from typer.testing import CliRunner

from foresay.scripts.cli import app

ROOT = Path(__file__).parents[2]


def test_the_manuals_examples_run(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples/logs", tmp_path / "examples/logs")
    monkeypatch.chdir(tmp_path)
    page = (ROOT / "docs/logs.md").read_text()
    commands = re.findall(r"^foresay (.*)", page, re.MULTILINE)
    assert len(commands) >= 7
    for command in commands:
        result = CliRunner().invoke(app, shlex.split(command))
        assert result.exit_code == 0, (command, result.output)
    [program] = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    exec(program, found := {})
    assert len(found["episodes"]) == 6
