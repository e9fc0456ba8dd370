"""Question answering with a search tool."""

import json
from contextlib import closing
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import gymnasium
import pytest
from gymnasium.utils.env_checker import check_env
from hypothesis import given
from hypothesis import strategies as st

from foresay.common.errors import InputError
from foresay.envs.recipe import EnvRecipe
from foresay.envs.runner import EnvFailure, EnvRunner
from foresay.envs.search.answers import matches
from foresay.envs.search.corpus import passages
from foresay.envs.workers import Worker
from tests.envs.samples import NONSENSE, follow_oracle, own_cache  # noqa: F401

ROWS = [
    {
        "id": n,
        "question": f"Who governs town{n}?",
        "answer": f"Mayor{n:02d}",
        "context": f"Mayor{n:02d} is governing town{n}.",
        "split": "train",
    }
    for n in range(30)
]


def service(query, count):
    if query == "down":
        raise ConnectionError("no route")
    return None if query == "none" else [f"Page {n} on {query}. More follows here." for n in range(count + 5)]


@pytest.fixture
def data(tmp_path):
    (tmp_path / "towns.json").write_text(json.dumps(ROWS))
    return tmp_path


def make(data, **options):
    return gymnasium.make("foresay.envs:foresay/Search-v0", data=data, **options).unwrapped


def found(env, query="Who governs town7?", seed=0):
    env.reset(seed=seed, options={"task_id": "7"})
    return env.step(f"search: {query}")[0]


@pytest.mark.filterwarnings("error:.*WARN")
def test_it_passes_gymnasiums_checker(data):
    check_env(make(data, noise=0.5, tool=0.5))


def test_search_ranks_the_answer_first_and_shows_nothing_unrelated(data):
    env = make(data)
    first, *rest = found(env).splitlines()
    assert first == "[1] Mayor07 is governing town7." and len(rest) == 2
    assert found(env, "town7") == first
    assert found(env, "the zebra") == "Nothing found."


def test_the_oracle_searches_only_where_the_opening_offers_it(data):
    env, searched = make(data, tool=0.7), 0
    for seed in range(200):
        opening, _ = env.reset(seed=seed)
        actions, (*_, info) = follow_oracle(env)
        assert info["success"] and len(actions) == 1 + ("search:" in opening)
        searched += len(actions) - 1
    assert 120 < searched < 160
    assert found(make(data, tool=False)) == "You can't do that. You have no tool."


@pytest.mark.parametrize(("noise", "least", "most"), [(0, 300, 300), (0.3, 185, 235), (1, 0, 0)])
def test_noise_hides_the_answer_at_its_rate_and_follows_the_seed(data, noise, least, most):
    env, other = make(data, noise=noise), make(data, noise=noise)
    shown = [found(env, seed=seed) for seed in range(300)]
    assert least <= sum("Mayor07" in each for each in shown) <= most
    assert {len(each.splitlines()) for each in shown} == {3}
    assert shown[:20] == [found(other, seed=seed) for seed in range(20)]


def test_a_corpus_beside_the_questions_is_searched_and_indexed_again_when_it_changes(data):
    for mayor in ("Ann", "Beatrix"):
        (data / "corpus.csv").write_text(f"title,text\nNews,{mayor} took town7.\n,东京是首都\n", "utf-8")
        assert found(make(data)) == f"[1] News: {mayor} took town7."
    assert found(make(data / "towns.json", corpus=data / "corpus.csv"), "首都") == "[1] 东京是首都"


def test_a_service_is_held_to_the_count_and_length_and_its_faults_are_named(data):
    options = {"data": data, "service": f"{__name__}:service", "results": 2, "passage_chars": 20}
    assert found(make(**options), "owls") == "[1] Page 0 on owls.\n[2] Page 1 on owls."
    assert "Page 0" not in found(make(**options, noise=1), "owls")
    runner = EnvRunner(EnvRecipe.find("search", options))
    for query, kind, error in [("down", EnvFailure, "no route"), ("none", InputError, "list of strings")]:
        runner.send("reset", "train", "7", 0)
        runner.send("step", f"search: {query}")
        with pytest.raises(kind, match=error):
            runner.receive()


def test_the_manuals_service_plays_in_a_worker_and_reports_it_once_it_is_down(data, monkeypatch):
    page = (Path(__file__).parents[2] / "docs" / "search-and-code.md").read_text()
    (data / "my_search.py").write_text(page.partition("```python\n")[2].partition("```")[0])
    (data / "hits").write_text(json.dumps([{"text": "Owls hoot."}]))
    monkeypatch.syspath_prepend(data)
    worker = Worker(EnvRecipe.find("search", {"data": data, "service": "my_search:search"}), timeout=120)
    server = HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=data))
    monkeypatch.setenv("SEARCH_URL", f"http://127.0.0.1:{server.server_port}/hits")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with closing(worker), server:
        worker.send("reset", "train", "7", 0)
        worker.receive()
        worker.send("step", "search: owls & larks")
        server.timeout = 60
        server.handle_request()
        assert worker.receive().text == "[1] Owls hoot."
        (data / "hits").unlink()
        worker.send("step", "search: owls")
        server.handle_request()
        with pytest.raises(EnvFailure, match="HTTP Error 404"):
            worker.receive()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"data": None}, "env.data=PATH"),
        ({"noise": 30}, "`noise` can't be 30"),
        ({"tool": "off"}, "`tool` can't be 'off'"),
        ({"results": 0}, "`results` can't be 0"),
        ({"split": "test"}, "no question in the test split"),
        ({"service": "nowhere:search"}, "can't import 'nowhere:search'"),
        ({"service": "math:pi"}, "not a function"),
        ({"service": "math:exp", "corpus": "x.csv"}, "both set"),
        ({"corpus": "x.csv"}, "no such file"),
    ],
)
def test_a_wrong_option_is_refused_at_the_start(data, options, message):
    with pytest.raises(InputError, match=message):
        make(**{"data": data} | options)


def test_questions_with_no_passages_need_the_tool_off(data):
    (data / "towns.json").write_text(json.dumps([row | {"context": None} for row in ROWS]))
    assert len(make(data, tool=False).task_ids) == 30
    with pytest.raises(InputError, match="no passages to search"):
        make(data)


def test_nonsense_neither_wins_nor_raises(data):
    env = make(data, noise=0.5)
    for text in NONSENSE:
        for verb in ("", "search: ", "answer: "):
            env.reset()
            assert not env.step(verb + text)[-1]["success"]


@pytest.mark.parametrize(
    ("answer", "accepted", "right"),
    [
        (" The  Eiffel Tower.", "eiffel tower", True),
        ("“Levi\N{RIGHT SINGLE QUOTATION MARK}s”", "Levi's", True),
        ("$1,000", "1000", True),
        ("a", "A.", True),
        ("1914-1918", "1914\N{EN DASH}1918", True),
        ("25", "2.5", False),
        ("5", "-5", False),
        ("the", "A", False),
        ("?", "%", False),
        ("Paris or Rome", "Paris", False),
        ("Tower", "Eiffel Tower", False),
        ("1969", "1969.0", True),
        ("1970", "[1969, 1970]", True),
        ("0.00001", "1e-05", True),
        ("7,000,000", "7 million", True),
        ("Four", "4", True),
        ("Jean Paul", "Jean-Paul", True),
        ("Zurich", "Zürich", True),
        ("3.1", "3.10", False),
        ("1015", "10-15", False),
        ("15", "1,5", False),
        ("5", ".5", False),
        ("C", "C++", False),
        ("C#", "C++", False),
    ],
)
def test_answers_match_as_in_squad(answer, accepted, right):
    assert matches(answer, ["other", accepted]) == right


@given(st.text("ab .?。\n", max_size=200), st.integers(1, 40))
def test_passages_fit_their_length_and_lose_no_text(text, length):
    pieces = list(passages(text, length))
    assert all(0 < len(piece) <= length for piece in pieces)
    assert "".join("".join(pieces).split()) == "".join(text.split())


def test_xquads_questions_find_their_answers(public_data):
    env, hits = make(public_data / "xquad", split="validation"), 0
    for task_id in env.task_ids:
        env.reset(options={"task_id": task_id})
        hits += env.question.answers[0] in env.step(env.oracle())[0]
    assert hits / len(env.task_ids) > 0.9
