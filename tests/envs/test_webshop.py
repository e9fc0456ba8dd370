import gzip
import json
import pickle
import random
import subprocess
import sys
from itertools import combinations

import pytest
from hypothesis import given
from hypothesis import strategies as st

from foresay.common.errors import InputError
from foresay.envs.base import SPLITS
from foresay.envs.webshop import search
from foresay.envs.webshop.analysis import count_terms
from foresay.envs.webshop.env import WebShopEnv
from foresay.envs.webshop.reward import alike
from tests.envs.samples import follow_oracle, listing, own_cache, write_shop  # noqa: F401


def options(**values):
    return {"customization_options": {name: [{"value": each} for each in values[name]] for name in values}}


def whole_shop(folder, **settings):
    """The original split's test set is its first 500 goals, winnable or not."""
    return WebShopEnv(data=folder, split="test", split_by="original", **settings)


def play(env, task_id, *actions):
    env.reset(options={"task_id": task_id})
    return [env.step(action) for action in actions][-1]


@pytest.fixture(scope="module")
def mugs(tmp_path_factory):
    listings = [
        listing("MUG1", "Stone mug [2 pack]", **options(Color=["Red", "black26"], Size=["S/M", "[xl]"])),
        listing("MUG2", "Glass mug", pricing="$1,200.00", small_description="Sturdy"),
        listing("MUG3", "Tin mug", pricing="$3.00 - $4.50", customization_options={"Color": None}),
        listing("MUG4", "Clay mug", pricing=""),
        listing("MUG1", "A repeated id"),
        listing("nan", "No id"),
        listing("MUG567890AB", "Too long an id"),
    ]
    return write_shop(tmp_path_factory.mktemp("mugs"), listings)


def test_listings_are_read_as_the_original_reads_them(mugs):
    env = whole_shop(mugs)
    results = play(env, "MUG4/synthetic-0", "search[mug id]")[0]
    assert "(Total results: 4)" in results
    assert all(price in results for price in ("$12.5", "$1200.0", "$3.0 to $4.5", "$100.0"))
    assert env.step("click[mug1]")[0].split(" [SEP] ")[4:10] == [
        "color",
        "red",
        "black26",
        "size",
        "s | m",
        "[xl]",
    ]


def test_a_product_with_no_cap_above_it_has_none(mugs):
    assert whole_shop(mugs).reset(options={"task_id": "MUG2/synthetic-0"})[0].endswith("mug [SEP] Search")


@pytest.mark.parametrize(
    ("clicks", "reward"),
    [
        (["mug1", "red", "[xl]"], 1),
        (["mug1", "red", "[xl]", "Features", "< Prev"], 1),
        (["mug1", "red", "[xl]", "< Prev", "mug1"], 2 / 4),
        (["mug1", "red", "[xl]", "s | m"], 3 / 4),
        (["mug2"], 1 / 4),
    ],
)
def test_the_reward_counts_what_was_met_and_success_needs_all_of_it(mugs, clicks, reward):
    actions = ["search[mug]", *(f"click[{label}]" for label in clicks), "click[Buy Now]"]
    text, *outcome, info = play(whole_shop(mugs), "MUG1/synthetic-1", *actions)
    assert (outcome, info["success"]) == ([reward, True, False], reward == 1)
    assert text == "Thank you for shopping with us!"


def test_goals_that_cannot_be_won_are_left_out_except_from_the_original_split(mugs):
    original = whole_shop(mugs)
    assert len(original.task_ids) == 7
    kept = {task for split in ("train", "validation", "test") for task in tasks_of(mugs, split)}
    assert set(original.task_ids) - kept == {"MUG1/synthetic-2", "MUG1/synthetic-3"}
    assert "black26" in original.reset(options={"task_id": "MUG1/synthetic-2"})[0]
    assert original.oracle() is None


def test_a_value_that_no_click_can_choose_is_neither_offered_nor_asked_for(tmp_path):
    values = ["plain", "Features", "two\nlines", ""]
    env = whole_shop(write_shop(tmp_path, [listing("A", "Mug", **options(style=values))]))
    *_, info = play(env, "A/synthetic-0", "search[mug]", "click[a]")
    assert info["admissible"][-2:] == ["click[Buy Now]", "click[plain]"]
    assert [task for split in SPLITS for task in tasks_of(tmp_path, split)] == ["A/synthetic-0"]


def tasks_of(folder, split):
    try:
        return WebShopEnv(data=folder, split=split).task_ids
    except InputError:  # so small a shop leaves a split empty
        return []


def test_no_product_is_in_two_splits_and_a_larger_shop_moves_no_task():
    small, large = (
        [set(WebShopEnv(products=n, split=split).task_ids) for split in SPLITS] for n in (100, 200)
    )
    assert all(few < many for few, many in zip(small, large, strict=True))
    products = [{task.split("/")[0] for task in tasks} for tasks in large]
    assert not any(first & second for first, second in combinations(products, 2))


def test_task_ids_can_be_sent_to_another_process():
    task_ids = WebShopEnv(products=100).task_ids
    assert list(pickle.loads(pickle.dumps(task_ids))) == task_ids[:]


def test_it_leaves_the_global_random_state_alone():
    before = random.getstate()
    WebShopEnv(products=41).reset(seed=0)
    assert random.getstate() == before


@pytest.mark.parametrize(
    "task_id", ["B1", "B1/synthetic-00", "B1/synthetic-99", "B1/human-0", "\ud800/synthetic-0", 3]
)
def test_an_unknown_task_is_refused(task_id):
    with pytest.raises(InputError, match="no task"):
        WebShopEnv(products=100).reset(options={"task_id": task_id})


@given(st.integers(0, 1000), st.lists(st.integers(0, 100) | st.text(), max_size=12))
def test_the_oracle_wins_from_wherever_a_shopper_has_strayed(seed, moves):
    env = WebShopEnv(products=100, results_per_page=3, max_steps=100)
    _, info = env.reset(seed=seed)
    for move in moves:
        clicks = [action for action in info.get("admissible", []) if action != "click[Buy Now]"]
        *_, info = env.step(
            clicks[move % len(clicks)] if clicks and isinstance(move, int) else f"search[{move} hat]"
        )
    assert follow_oracle(env)[1][-1]["success"]


def test_the_oracle_searches_in_the_requests_words_and_buys_the_first_product_that_wins(tmp_path):
    listings = [listing("A", "Tin mug", pricing="$900"), listing("B", "Clay mug"), listing("C", "Glass mug")]
    env = whole_shop(write_shop(tmp_path, listings))
    env.reset(options={"task_id": "C/synthetic-0"})
    assert follow_oracle(env)[0] == ["search[a sturdy mug]", "click[B]", "click[Buy Now]"]


@pytest.mark.parametrize(
    "query", ["\ud800", "\x00", "' OR 1", "<a> x", "_" * 50_000, "hat " * 50_000, "y" * 50_000]
)
def test_any_query_gives_a_results_page(query):
    env = WebShopEnv(products=100)
    assert "Page 1 (Total results:" in play(env, env.task_ids[0], f"search[{query}]")[0]


def test_results_per_page_keeps_the_ranking():
    def ids(page_size, turns):
        env = WebShopEnv(products=100, results_per_page=page_size)
        *_, info = play(env, env.task_ids[0], "search[every day]", *["click[Next >]"] * turns)
        return info["admissible"][2 + bool(turns) :]

    assert len(ids(6, 0)) == 6
    assert ids(3, 0) + ids(3, 1) == ids(6, 0)


def test_text_becomes_lucenes_terms():
    text = "The men's U.S.A. 3.5oz, 1,000 T-shirts: assembly & technology \N{BLACK STAR}\u4e2d\u6587 as_is"
    expected = "men u.s.a 3.5oz 1,000 t shirt assembl technolog \N{BLACK STAR} \u4e2d \u6587 as_i"
    assert list(count_terms(text)) == expected.split()


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ("large", "x-large", True),
        ("gluten free", "Free, gluten", True),
        ("colour", "color", True),
        ("small", "large", False),
        ("", "", False),
        ("\xe9", "\xe9", False),
    ],
)
def test_likeness(first, second, expected):
    assert alike(first, second) is expected


def test_batched_indexing_and_sampled_ranking_agree_with_a_plain_sort(tmp_path, monkeypatch):
    monkeypatch.setattr(search, "_BATCH", 7_000)
    draws = random.Random(0)
    repeats = [draws.randrange(12) for _ in range(25_000)]
    writer = search.IndexWriter(tmp_path)
    for count in repeats:
        writer.add("mug " * count + "cup " * (12 - count))
    order = list(range(len(repeats)))[::-1]
    spans = {term: (start, stop) for term, start, stop in writer.finish(order)}
    index = search.Index(tmp_path, spans.get)
    assert index.search("mug", 50) == sorted(order, key=lambda row: -repeats[row])[:50]
    assert index.search("plate", 50) == []


def test_processes_that_start_together_share_one_index(tmp_path, monkeypatch):
    monkeypatch.setenv("FORESAY_CACHE", str(tmp_path))
    script = "from foresay.envs.webshop.env import WebShopEnv; print(WebShopEnv().reset(seed=0))"
    workers = [
        subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE, text=True) for _ in range(3)
    ]
    assert {worker.communicate()[0] for worker in workers} == {f"{WebShopEnv().reset(seed=0)}\n"}
    assert len([path for path in (tmp_path / "webshop-indexes").iterdir() if path.is_dir()]) == 1


def test_a_changed_file_is_indexed_again(tmp_path):
    assert len(whole_shop(write_shop(tmp_path, [listing("A", "Mug")])).task_ids) == 1
    assert len(whole_shop(write_shop(tmp_path, [listing("A", "Mug"), listing("B", "Cup")])).task_ids) == 2


def test_files_may_be_compressed_or_begin_with_a_byte_order_mark(tmp_path):
    plain = write_shop(tmp_path, [listing("A", "Caf\xe9 mug")]) / "items_shuffle_1000.json"
    text = json.dumps(json.loads(plain.read_text()), ensure_ascii=False)
    plain.with_suffix(".json.gz").write_bytes(gzip.compress(text.encode("utf-8-sig")))
    plain.unlink()
    assert "Caf\xe9 mug" in play(whole_shop(tmp_path), "A/synthetic-0", "search[mug]")[0]


def test_colour_words_are_read_from_a_checkout_without_running_it(tmp_path):
    data = write_shop(tmp_path / "data", [listing("A", "Mug")])
    (data / "color_words.json").unlink()
    with pytest.raises(InputError, match=r"Save https://.*/normalize.py there"):
        whole_shop(data)
    (engine := tmp_path / "web_agent_site" / "engine").mkdir(parents=True)
    (engine / "normalize.py").write_text(
        "raise SystemExit\nCOLOR_SET = [\n    'red',\n    'tan'\n]\nSIZES = ['s']"
    )
    assert whole_shop(data).catalogue.colours == ["red", "tan"]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("items_shuffle_1000", "<html>", "is not whole JSON"),
        ("items_shuffle_1000", json.dumps([listing("A", "Mug")])[:-1], "is not whole JSON"),
        ("items_shuffle_1000", "{}", "holds no products"),
        ("items_shuffle_1000", json.dumps([listing("A", "Mug"), listing("B", None)]), "product 2: `name`"),
        (
            "items_shuffle_1000",
            json.dumps([listing("A", "Mug", pricing="9,99")]),
            "product 1: pricing '9,99'",
        ),
        ("items_ins_v2_1000", '{"A": {"attributes": "sturdy"}}', "product A: `attributes`"),
        ("items_human_ins", '{"A": [{}]}', "product A: `instruction`"),
        ("color_words", '{"red": 1}', "list of colour words"),
    ],
)
def test_a_bad_file_is_named_with_the_cause(tmp_path, name, content, cause):
    (write_shop(tmp_path, [listing("A", "Mug")]) / f"{name}.json").write_text(content)
    with pytest.raises(InputError, match=f"{name}.json.*{cause}"):
        whole_shop(tmp_path)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"catalogue": "full"}, "foresay data webshop --catalogue full"),
        ({"catalogue": "tiny"}, "small, full"),
        ({"catalogue": "small", "products": 10}, "sizes the generated shop"),
        ({"products": 0}, "`products` can't be 0"),
        ({"goals": "human"}, "no human goal"),
        ({"style": "html"}, "text, text_rich"),
        ({"results_per_page": 2.5}, "whole number"),
    ],
)
def test_a_bad_option_says_how_to_mend_it(settings, message):
    with pytest.raises(InputError, match=message):
        WebShopEnv(**settings)


def test_a_folder_with_both_catalogues_needs_a_choice(tmp_path):
    (write_shop(tmp_path, [listing("A", "Mug")]) / "items_shuffle.json").write_text("[]")
    with pytest.raises(InputError, match="both catalogues"):
        whole_shop(tmp_path)
    assert list(whole_shop(tmp_path, catalogue="small").task_ids) == ["A/synthetic-0"]
