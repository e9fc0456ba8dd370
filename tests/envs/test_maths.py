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
        scenes = []
        for call in [("reset", "test", "half", 0), ("step", "python: 1/2"), ("step", f"answer: {TOWER}")]:
            worker.send(*call)
            scenes.append(worker.receive())
    finally:
        worker.close()
    assert (scenes[1].text, scenes[2].over, scenes[2].success) == ("0.5", True, False)


def test_the_oracles_programs_reach_gsm8ks_answers(public_data):
    reached = 0
    for question in read_questions(public_data / "gsm8k"):
        if program := program_for(question.working, question.answers[0]):
            printed = []
            exec(program, {"print": printed.append})
            assert printed == [pytest.approx(int(question.answers[0].replace(",", "")))]
            reached += 1
    assert reached > 2250
