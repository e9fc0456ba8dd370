import json
import shutil

import polars as pl
import pytest
from playwright.sync_api import sync_playwright

import foresay
from foresay.episodes.jsonl import write_episodes
from foresay.episodes.records import Episode, Step
from tests.evaluation.simulate import simulate

MARKUP = '</pre><img id="injected" src="x.png"><script>document.title = "ran"</script>{{ 7 * 7 }}'


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    run = tmp_path_factory.mktemp("report") / "run"
    episodes = [
        Episode(
            str(task),
            attempt,
            bool(rows["success"][0]),
            tuple(Step("x" * 300, "look", each, {"<i>logprob</i>": each - 1}) for each in rows["confidence"]),
        )
        for (task, attempt), rows in simulate(30).group_by("task_id", "attempt")
    ]
    overconfident = Episode("<b>task</b>", 0, False, (Step(MARKUP, MARKUP, 1.0), Step("", "", None)))
    write_episodes(run / "episodes/test.jsonl", [*episodes, overconfident])
    iterations = [
        {"iteration": i, "success": i / 10, "brier": None, "loss": 1 / i if i else None} for i in range(5)
    ]
    iterations[3] |= {"validation/success": 0.4, "validation/brier_skill": 0.1, "validation/ece": None}
    (run / "metrics.jsonl").write_text("\n".join(map(json.dumps, iterations)))
    foresay.evaluate(run, report=run / "report.html", resamples=200)
    return run / "report.html"


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if not chromium:
        pytest.skip("needs Chromium on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=["--disable-background-networking"])


@pytest.mark.parametrize("width", [360, 1280])
def test_in_a_browser_the_page_is_whole_offline_and_its_text_is_text(report, browser, width):
    page = browser.new_page(viewport={"width": width, "height": 800}, offline=True)
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    page.goto(report.as_uri())
    page.locator("details").evaluate_all("all => all.forEach(each => each.open = true)")

    assert [url for url in requests if not url.startswith("data:")] == [report.as_uri()]
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    drawn = page.locator("img").evaluate_all(
        "all => all.filter(each => each.naturalWidth).map(each => each.alt)"
    )
    assert drawn == [
        *("Stop early", "Hand off", "Choose an attempt"),
        *("The ladder of AUROCs", "Reliability", "Risk and coverage", "Score over steps"),
        *("The ladder of AUROCs", "Risk and coverage", "Score over steps"),
        *("Success", "Brier skill against depth alone", "Loss"),
    ]
    first = page.locator("details.episode").first
    assert "failure at a mean score of 1.00 task <b>task</b>" in first.locator("summary").inner_text()
    assert first.locator("pre").all_inner_texts() == [MARKUP, MARKUP]
    assert page.locator("script, i, #injected").count() == 0


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda steps: steps.drop("confidence"), "No confidence is stated"),
        (lambda steps: steps.with_columns(confidence=pl.lit(None)), "No step has a readable score"),
        (lambda steps: steps.with_columns(success=1), "Too few failures"),
        (lambda steps: steps.head(1), "1 task, 1 episode"),
    ],
)
def test_thin_data_still_gets_a_report_that_says_what_is_missing(save, cli, tmp_path, change, words):
    cli("evaluate", save(change(simulate(12))), "--report", tmp_path / "report.html", "--resamples", 50)
    assert words in (tmp_path / "report.html").read_text()
