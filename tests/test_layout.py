"""Which folder may import which, and what has to work without torch."""

import ast
import re
import subprocess
import sys
import tomllib
from collections import Counter
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
_BELOW_ROLLOUTS = {"episodes", "calls", "envs", "rewards", "policy", "estimators", "gate", "config"}
MAY_IMPORT = {  # Besides `common`.
    "common": set(),
    "episodes": set(),
    "calls": set(),
    "envs": {"calls", "episodes"},
    "rewards": {"episodes"},
    "policy": {"episodes"},
    "evaluation": {"episodes"},
    "gate": {"episodes", "evaluation"},
    "estimators": {"episodes", "calls", "evaluation"},
    "config": {"episodes", "envs", "rewards", "policy"},
    "rollouts": _BELOW_ROLLOUTS,
    "serving": {*_BELOW_ROLLOUTS, "evaluation", "rollouts"},
    "rl": {*_BELOW_ROLLOUTS, "evaluation", "rollouts"},
    "experiments": {*_BELOW_ROLLOUTS, "evaluation", "rollouts", "rl"},
}


def folders_imported_by(path):
    depth = len(path.relative_to(ROOT).parts)
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.level == depth:
            yield node.module.partition(".")[0]


@pytest.mark.parametrize("folder", MAY_IMPORT)
def test_imports_run_one_way(folder):
    imported = {name for path in (ROOT / folder).rglob("*.py") for name in folders_imported_by(path)}
    assert imported <= {"common", *MAY_IMPORT[folder]}


def test_no_type_name_is_defined_twice():
    names = Counter(
        node.name
        for folder in (*MAY_IMPORT, "scripts")
        for path in (ROOT / folder).rglob("*.py")
        for node in ast.parse(path.read_text()).body
        if isinstance(node, ast.ClassDef)
    )
    assert [name for name, count in names.items() if count > 1] == []


def test_the_command_line_logs_gates_and_environments_load_no_torch():
    code = "import sys, foresay, foresay.scripts.cli, foresay.envs.workers, foresay.envs.textworld.env\n"
    code += "foresay.evaluate, foresay.fit_gate, foresay.Gate\nprint('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "False\n"


def test_every_folder_is_packaged_and_every_imported_library_is_declared():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    sources = [path for folder in (*MAY_IMPORT, "scripts") for path in (ROOT / folder).rglob("*.py")]
    packages = {".".join(["foresay", *path.parent.relative_to(ROOT).parts]) for path in sources}
    assert packages | {"foresay"} == set(project["tool"]["setuptools"]["packages"])

    def name(requirement):
        return re.match(r"[\w.-]+", requirement)[0].lower().replace("_", "-")

    extras = project["project"]["optional-dependencies"]
    offered = [each for extra, listed in extras.items() if extra not in ("all", "dev") for each in listed]
    declared = set(map(name, [*project["project"]["dependencies"], *offered]))
    imported = {
        module.partition(".")[0]
        for path in sources
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Import) or (isinstance(node, ast.ImportFrom) and not node.level)
        for module in (
            [alias.name for alias in node.names] if isinstance(node, ast.Import) else [node.module]
        )
    }
    providers = packages_distributions()
    libraries = imported - sys.stdlib_module_names
    assert {each for each in libraries if not declared & set(map(name, providers.get(each, [each])))} == set()
    assert extras["all"] == [f"foresay[{','.join(sorted(extras.keys() - {'all', 'dev'}))}]"]
