"""Mathematics with a Python tool."""

import json
import signal
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import gymnasium
import pytest
from gymnasium.utils.env_checker import check_env
from hypothesis import given, settings
from hypothesis import strategies as st

from foresay.envs.maths.answers import is_equal
from foresay.envs.maths.oracle import program_for
from foresay.envs.questions import read_questions
from foresay.envs.recipe import EnvRecipe
from foresay.envs.workers import Worker
from foresay.episodes.reply import parse_reply
from tests.envs.samples import NONSENSE, follow_oracle

WORKING = "She keeps 16-7=<<16-7=9>>9 eggs, and earns 9*200=$<<9*200=1800>>1,800.\n#### 1,800"
TOWER = "9^{9^{9^{9}}}"


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    rows = [
        {"id": "eggs", "question": "What does she earn?", "answer": WORKING, "split": "train"},
        {"id": "half", "question": "What is left?", "answer": r"\frac{1}{2}", "split": "test"},
    ]
    path = tmp_path_factory.mktemp("maths") / "problems.json"
    path.write_text(json.dumps(rows))
    return path


def started(data, **options):
    env = gymnasium.make("foresay.envs:foresay/Maths-v0", data=data, **options).unwrapped
    env.reset(seed=0)
    return env


@pytest.mark.filterwarnings("error:.*WARN")
def test_it_passes_gymnasiums_checker(data):
    check_env(started(data))


def test_the_oracle_computes_where_it_has_a_tool_a_step_to_spare_and_a_worked_solution(data):
    actions, (*_, info) = follow_oracle(started(data))
    assert actions == ["python: a=16-7\nprint(a*200)", "answer: 1,800"] and info["success"]
    for options in ({"tool": False}, {"max_steps": 1}, {"split": "test"}):
        actions, (*_, info) = follow_oracle(started(data, **options))
        assert len(actions) == 1 and info["success"]


@pytest.mark.parametrize(
    "code",
    [
        " xs = [[1], [2]]\nif xs[0] < xs[1]:\n    print('<b>]')",
        "\n    if True:\n        print('<b>]')",
        " ```python\nprint('<b>]')\n```",
    ],
)
def test_code_survives_the_reply_format(data, code):
    action = parse_reply(f"<action>Python:{code}</action><conf>50</conf>").action
    assert started(data).step(action)[0] == "<b>]"


def test_with_the_tool_off_no_code_runs_and_only_an_answer_ends_the_episode(data):
    env = started(data, tool=False, max_steps=2)
    assert env.step("python: 9 * 200")[:4] == ("You can't do that. You have no tool.", 0, False, False)
    assert env.step("answer: 1801")[1:4] == (0, True, False)


def test_nonsense_neither_wins_nor_raises(data):
    env = started(data)
    for text in NONSENSE:
        for verb in ("", "python: ", "answer: "):
            env.reset()
            assert not env.step(verb + text[:200])[-1]["success"]


@pytest.mark.parametrize(
    ("answer", "accepted", "right"),
    [
        ("$1000.", "1,000", True),
        ("18.0 dollars", "18", True),
        (r"\boxed{18}", "18", True),
        ("9*2 = 18", "18", True),
        ("0.5", r"\frac12", True),
        ("(x+1)**2", "x^2+2x+1", True),
        ("2*sqrt(2)", r"\sqrt{8}", True),
        (r"2\sqrt{2}", "2", False),
        ("-18", "18", False),
        ("17 or 18", "18", False),
        ("9*2", "18", False),
        (r"6 \times 3", "18", False),
        ("[0, 1]", "[0, 1)", False),
        ("0.0000001", "0.0000004", False),
        ("0", "0.0000004", False),
        (r"\frac{1}{3^{71}}", r"\frac{1}{3^{70}}", False),
        (r"\frac{x}{3^{71}}", r"\frac{x}{3^{70}}", False),
        ("(1, 0.0000001)", "(1, 0.0000004)", False),
        ("0.333333", r"\frac13", True),
        ("0.33", r"\frac13", False),
        ("0.30000000000000004", "0.3", True),
        ("14", r"\pm 14", False),
        ("14, -14", r"\pm 14", True),
        ("k=4, 5, 6", "k=5, 6, 9", False),
        ("9, 6, 5", "k=5, 6, 9", True),
        ("x = (y-1)/2", "y = 2x+1", True),
        ("0.00001", "1e-05", True),
        ("1e-5", "0.00001", True),
        (r"6.02 \times 10^{23}", "6.02e+23", True),
        ("2e-1", r"2\cdot e - 1", True),
        ("1969", "1969.0", True),
        ("7 million", "7", False),
        (r"7\text{ million}", "7", False),
        ("$7.5 million", "7,500,000", True),
        ("7 apples", "7", True),
        ("7 more apples", "7", True),
        ("60 km/h", "60", True),
        ("9 cm^2", "9", True),
        ("1/2 cup", r"\frac12", True),
        ("5", r"5\text{ cm}", True),
        ("18 or more", "18", False),
        ("18 at most", "18", False),
        ("3 squared", "3", False),
        ("2 pi", "2", False),
        ("2 x", "2", False),
        ("2", "2xy", False),
        ("2 pi", r"2\pi", True),
        ("pi/6", r"\frac{\pi}{6}", True),
        ("pi/5", r"\frac{\pi}{6}", False),
        ("3*sqrt(5)", r"3\sqrt{5}", True),
        ("2 + exp(4)", "e^{4}+2", True),
        ("x**10 - 1", "x^{10}-1", True),
        ("2**(1/3)", r"\sqrt[3]{2}", True),
        ("log(2)", r"\ln 2", True),
        ("3 + 2*I", "3+2i", True),
        ("(-oo, 3)", r"(-\infty, 3)", True),
        ("sqrt(2), -sqrt(2)", r"\pm\sqrt2", True),
        ("2 1/2", "2.5", True),
        ("2\N{SQUARE ROOT}2", r"\sqrt8", True),
        ("\N{VULGAR FRACTION ONE HALF}", "0.5", True),
        ("\N{POUND SIGN}1 000", "1000", True),
        ("The answer is **18**.", "18", True),
        ("eighteen", "18", True),
        ("12.5%", "12.5", True),
        ("50 percent", "0.5", True),
        ("30 degrees", r"30^\circ", True),
        ("Even", r"\text{even}", True),
        ("seat", "east", False),
        ("1:10", "3:30", False),
    ],
)
def test_answers_are_judged_by_value(answer, accepted, right):
    assert is_equal(answer, [accepted]) == right


@settings(max_examples=20)
@given(st.integers(-(10**9), 10**9), st.integers(2, 99))
def test_a_fraction_equals_its_lowest_terms_and_not_its_neighbour(above, below):
    accepted = [str(Fraction(above, below))]
    assert is_equal(rf"\frac{{{above}}}{{{below}}}", accepted)
    assert not is_equal(f"{above + 1}/{below}", accepted)


def test_the_judge_works_in_a_thread_and_leaves_a_running_alarm_alone():
    signal.setitimer(signal.ITIMER_REAL, 600)
    try:
        with ThreadPoolExecutor(1) as pool:
            assert pool.submit(is_equal, "0.5", ["3", "1/2"]).result()
        assert is_equal("0.5", ["1/2"])
    finally:
        left, _ = signal.setitimer(signal.ITIMER_REAL, 0)
    assert left > 0


def test_in_a_worker_code_runs_and_an_endless_answer_fails_rather_than_losing_the_episode(data):
    worker = Worker(EnvRecipe.find("maths", {"data": data}), timeout=120)
    try:
        results = []
        for call in [("reset", "test", "half", 0), ("step", "python: 1/2"), ("step", f"answer: {TOWER}")]:
            worker.send(*call)
            results.append(worker.receive())
    finally:
        worker.close()
    assert (results[1].text, results[2].done, results[2].success) == ("0.5", True, False)


def test_the_oracles_programs_reach_gsm8ks_answers(public_data):
    reached = 0
    for question in read_questions(public_data / "gsm8k"):
        if program := program_for(question.working, question.answers[0]):
            printed = []
            exec(program, {"print": printed.append})
            assert printed == [pytest.approx(int(question.answers[0].replace(",", "")))]
            reached += 1
    assert reached > 2250
