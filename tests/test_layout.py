"""Which folder may import which, and what has to work without torch."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
MAY_IMPORT = {
    "episodes": set(),
    "calls": set(),
    "envs": {"calls"},
    "rewards": {"episodes"},
    "policy": {"episodes"},
    "evaluation": {"episodes"},
    "estimators": {"episodes", "calls", "evaluation"},
    "rl": {"episodes", "calls", "envs", "rewards", "policy", "evaluation", "estimators"},
}


def folders_imported_by(path):
    depth = len(path.relative_to(ROOT).parts)
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.level == depth:
            yield node.module.partition(".")[0]


@pytest.mark.parametrize("folder", MAY_IMPORT)
def test_imports_run_one_way(folder):
    assert {
        name for path in (ROOT / folder).rglob("*.py") for name in folders_imported_by(path)
    } <= MAY_IMPORT[folder]


def test_the_command_line_logs_gates_and_environments_load_no_torch():
    code = "import sys, foresay, foresay.scripts.cli, foresay.envs.workers, foresay.envs.textworld.env\n"
    code += "foresay.evaluate, foresay.fit_gate, foresay.Gate\nprint('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "False\n"
