"""Fixtures for running commands on files."""

import pytest
from typer.testing import CliRunner

from foresay.scripts.cli import app


@pytest.fixture
def save(tmp_path):
    """Write a table of steps, and give its path."""

    def save(steps, name="steps.csv"):
        path = tmp_path / name
        steps.write_csv(path)
        return path

    return save


@pytest.fixture
def cli():
    """Run a command, and give what it printed."""

    def run(*arguments):
        result = CliRunner().invoke(
            app, list(map(str, arguments)), catch_exceptions=False, env={"COLUMNS": "80"}
        )
        assert result.exit_code == 0, result.output
        return result.stdout

    return run
