"""WebShop against results recorded from the original."""

from importlib.util import find_spec

import pytest

from foresay.common.errors import InputError
from foresay.envs.base import SPLITS
from foresay.envs.webshop.env import WebShopEnv
from foresay.envs.webshop.nouns import plain_nouns, spacy_nouns
from foresay.envs.webshop.records import ShopGoal
from foresay.envs.webshop.reward import PurchaseGrader
from tests.envs.samples import follow_oracle, own_cache, recorded  # noqa: F401


@pytest.fixture(scope="module")
def data(public_data):
    return public_data / "webshop"


@pytest.fixture(scope="module")
def shop(data):
    return WebShopEnv(data=data).catalogue


def rescored(data, shop, nouns=None):
    """Each recorded reward beside ours. Without `nouns`, the recorded ones are used."""
    for case in recorded(data / "reference_rewards.jsonl.xz"):
        wish, options = case["goal"], case["goal"]["goal_options"]
        wanted, bought = (shop.product(shop.row_of(asin)) for asin in (wish["asin"], case["asin"]))
        options = list(options.items()) if isinstance(options, dict) else options
        goal = ShopGoal(wanted, wish["instruction_text"], wish["attributes"], options, wish["price_upper"])
        tagged = {wanted.title: case["goal_title_nouns"], bought.title: case["bought_title_nouns"]}
        grader = PurchaseGrader(shop.colours, nouns or tagged.__getitem__)
        yield (
            case["reward"],
            grader.score(goal, bought._replace(price=case["price"]), case["options"].values()),
        )


def test_every_recorded_reward_with_the_recorded_nouns(data, shop):
    theirs, ours = zip(*rescored(data, shop), strict=True)
    assert len(ours) == 200
    assert ours == theirs


def test_the_default_nouns_change_two_rewards_and_no_success(data, shop):
    pairs = list(rescored(data, shop, plain_nouns))
    assert sum(theirs != ours for theirs, ours in pairs) == 2
    assert all((theirs == 1) == (ours == 1) for theirs, ours in pairs)


def test_spacys_nouns_change_no_success_or_say_how_to_get_them(data, shop):
    if find_spec("en_core_web_sm"):
        assert all((theirs == 1) == (ours == 1) for theirs, ours in rescored(data, shop, spacy_nouns()))
    else:
        with pytest.raises(InputError, match="spacy download en_core_web_sm"):
            WebShopEnv(data=data, nouns="spacy")


def test_every_recorded_ranking_to_its_last_hit(data, shop):
    rankings = recorded(data / "reference_rankings.jsonl.xz")
    assert len(rankings) == 276
    for ranking in rankings:
        assert list(map(shop.asin_of, shop.search(ranking["query"]))) == ranking["asins"], ranking["query"]


@pytest.mark.parametrize("style", ["text", "text_rich"])
def test_every_recorded_episode_page_for_page(data, shop, style):
    settings = {"data": data, "split_by": "original", "style": style, "show_score": True, "max_steps": 50}
    tasks = {}
    for env in (WebShopEnv(split=split, **settings) for split in SPLITS):
        for task_id in env.task_ids:
            goal = shop.goal("synthetic", *env.task_ids.locate(task_id))
            tasks[goal.product.asin, goal.text] = env, task_id
    episodes = recorded(data / "reference_episodes.jsonl.xz")
    assert len(episodes) == 20
    for episode in episodes:
        env, task_id = tasks[episode["goal"]["asin"], episode["goal"]["instruction_text"]]
        opening, *steps = episode["steps"]
        assert env.reset(options={"task_id": task_id})[0] == opening[style]
        for step in steps:
            text, reward, terminated, _, info = env.step(step["action"])
            assert (text, reward, terminated) == (step[style], step["reward"], step["done"])
            if step["has_search_bar"]:
                assert "admissible" not in info
            else:
                assert [each.lower() for each in info["admissible"]] == [
                    f"click[{x}]" for x in step["clickables"]
                ]


def test_the_original_split_leaks_products_and_ours_drops_the_458_unwinnable_goals(data):
    def products(tasks):
        return [task.split("/")[0] for task in tasks]

    train, validation, test = (
        WebShopEnv(data=data, split=each, split_by="original").task_ids for each in SPLITS
    )
    assert (len(train), len(validation), len(test)) == (5410, 1000, 500)
    trained_on = set(products(train))
    assert sum(product in trained_on for product in products(test)) == 479
    train, validation, test = (WebShopEnv(data=data, split=split).task_ids for split in SPLITS)
    assert len(train) + len(validation) + len(test) == 6910 - 458
    assert not set(products(train)) & set(products(test))


@pytest.mark.parametrize("goals", ["synthetic", "human"])
@pytest.mark.parametrize("split", SPLITS)
def test_the_oracle_wins_every_goal_that_is_kept(data, goals, split):
    env = WebShopEnv(data=data, goals=goals, split=split)
    for task_id in env.task_ids:
        env.reset(options={"task_id": task_id})
        assert follow_oracle(env)[1][-1]["success"], task_id
