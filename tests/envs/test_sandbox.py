"""What code can and can't do in the sandbox, tried on files and sockets that the tests set up."""

import json
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from foresay.common.errors import InputError
from foresay.envs.maths.sandbox import Limits, Sandbox

LIMITS = Limits(seconds=1, memory_mb=256, output_bytes=200)


@pytest.fixture(scope="module")
def run():
    return Sandbox(LIMITS).run


@pytest.mark.parametrize(
    ("code", "printed"),
    [
        ("print('é', 2)\n3 + 4", "é 2\n7"),
        ("def f(n):\n    return n < 2 or n * f(n - 1)\nprint(f(5))", "120"),
        ("from fractions import Fraction\nFraction(1, 3) + Fraction(1, 6)", "1/2"),
        ("print(1)\n1 / 0", "1\nZeroDivisionError: division by zero"),
        ("print(1); exit(3)", "1"),
        ("import sys; sys.exit('no root')", "no root"),
        ("input()", "EOFError: EOF when reading a line"),
        ("import os; os.abort()", "[Python crashed.]"),
        ("import transformers", "ModuleNotFoundError: No module named 'transformers'"),
    ],
)
def test_the_agent_sees_what_its_code_did(run, code, printed):
    assert run(code) == printed


def test_the_mathematical_libraries_work():
    code = "import numpy, sympy\nprint(numpy.linalg.det(numpy.eye(2)), sympy.solve('x**2 - 4'))"
    assert Sandbox(Limits(20, 512, 200)).run(code) == "1.0 [-2, 2]"


def test_a_seed_repeats_a_run_and_nothing_outlives_one(run):
    code = "import random\nrandom.random(), hash('a')"
    assert run(code, seed=1) == run(code, seed=1) != run(code, seed=2)
    run("kept = 1")
    assert run("kept").startswith("NameError")


def test_it_sees_no_file_or_variable_of_the_users(tmp_path, monkeypatch):
    (mine := tmp_path / "mine.txt").write_text("private")
    monkeypatch.setenv("FORESAY_TEST_NOTE", "private")
    run = Sandbox(LIMITS).run
    for path in (mine, Path(__file__)):
        assert run(f"open({str(path)!r}).read()").startswith("FileNotFoundError")
    assert run("import os\n'FORESAY_TEST_NOTE' in os.environ") == "False"
    run(f"open({str(mine)!r}, 'w').write('changed')")
    assert mine.read_text() == "private"


def test_every_folder_is_read_only(run):
    code = "import os\nfolders = [each for each, _, _ in __import__('itertools').islice(os.walk('/'), 300)]\n"
    code += "folders += [os.path.dirname(os.__file__), *__import__('site').getsitepackages()]\n"
    assert run(code + "[each for each in folders if os.access(each, os.W_OK)]") == "[]"
    assert "Read-only file system" in run("open('scratch', 'w')")


@pytest.mark.parametrize("family", ["AF_INET", "AF_UNIX"])
def test_it_reaches_no_listening_socket(run, family, tmp_path):
    with socket.socket(getattr(socket, family)) as server:
        server.bind(("127.0.0.1", 0) if family == "AF_INET" else f"\0{tmp_path.name}-{id(server)}")
        server.listen()
        server.setblocking(False)
        code = f"import socket\nsocket.socket(socket.{family}).connect({server.getsockname()!r})"
        assert run(code).startswith("PermissionError")
        with pytest.raises(BlockingIOError):
            server.accept()
        subprocess.run([sys.executable, "-c", code], check=True)  # the same code does reach it from outside
        server.accept()[0].close()


@pytest.mark.parametrize(
    ("code", "ending"),
    [
        ("print('begun')\nwhile True: pass", "begun\n[Stopped: out of time.]"),
        ("len(bytearray(300 << 20))", "MemoryError:"),
        ("len(bytearray(100 << 20))", str(100 << 20)),
        ("while True: print('x' * 50, end='')", "x" * 200 + "\n[Stopped: too much output.]"),
        ("print('x' * 199)", "x" * 199),
        ("import os; os.fork()", "Operation not permitted"),
        ("import os; os.memfd_create('more')", "Operation not permitted"),
        ("import threading; threading.Thread().start()", "can't start new thread"),
        ("import resource as r; r.setrlimit(r.RLIMIT_AS, (-1, -1))", "not allowed to raise maximum limit"),
    ],
)
def test_limits_hold(run, code, ending):
    assert run(code).endswith(ending)


def test_sleeping_code_is_stopped_and_leaves_no_process(run):
    seed = 907_311_457  # on the command line, so it marks this run's processes
    assert run("import time; time.sleep(60)", seed) == "[Stopped: out of time.]"
    ours = [each for each in psutil.process_iter(["cmdline"]) if str(seed) in (each.info["cmdline"] or ())]
    psutil.wait_procs(ours, timeout=10)
    assert all(not each.is_running() or each.status() == psutil.STATUS_ZOMBIE for each in ours)


def test_the_tool_refuses_without_a_working_sandbox(tmp_path, monkeypatch):
    from foresay.envs.maths.env import MathsEnv

    (data := tmp_path / "q.jsonl").write_text(json.dumps({"question": "1+1?", "answer": 2, "split": "train"}))
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(InputError, match=r"missing.*apt install bubblewrap"):
        MathsEnv(data=data)
    assert MathsEnv(data=data, tool=False).task_ids

    (broken := tmp_path / "bwrap").write_text("#!/bin/sh\necho 'no namespaces here' >&2\nexit 1\n")
    broken.chmod(0o755)
    with pytest.raises(InputError, match="can't start: no namespaces here"):
        MathsEnv(data=data)
