"""The page in real Chromium. Every test also fails on a script error, and on a request for anything but the page."""

import shutil

import pytest

from erl.report.page import write_report
from tests import needs
from tests.report.folders import HOSTILE, HOSTILE_SHOWN, attempt, episode, hostile_episode, reflection, steps, write_run

pytestmark = [needs.package("playwright"), needs.program("chromium")]

OFFLINE = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=OFFLINE)


@pytest.fixture
def show(browser, tmp_path):
    page, output, troubles = browser.new_page(offline=True), tmp_path / "page.html", []
    page.on("pageerror", troubles.append)
    page.on("console", lambda message: troubles.append(message.text))
    page.on("request", lambda request: request.url == output.as_uri() or troubles.append(request.url))

    def show(*runs):
        write_report(runs, output)
        page.goto(output.as_uri())
        settle(page)
        return page

    yield show
    page.close()
    assert troubles == []


def settle(page):
    page.evaluate("new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))")


def chart(page, title):
    return page.locator("figure", has=page.get_by_role("heading", name=title, exact=True))


def pointed_at(page, title, share):
    """The tooltip's lines with the pointer at this share of the horizontal axis."""
    plot = chart(page, title).locator(".plot")
    plot.hover(position={"x": 46 + share * (plot.bounding_box()["width"] - 56), "y": 50})
    return [line.strip() for line in chart(page, title).locator(".tooltip").inner_text().splitlines()]


def test_curves_are_drawn_against_steps_tokens_and_time(show, tmp_path):
    page = show(write_run(tmp_path / "run", steps(10, {"success/first": lambda step: step / 10})))
    for axis, place in [("Steps", "step 4"), ("Tokens", "400 tokens"), ("Time", "8 s")]:
        page.locator("#axis").get_by_text(axis).click()
        assert pointed_at(page, "Training success", 0.4) == [place, "40% first attempt", "25% retry"]
    assert pointed_at(page, "Time by phase", 1) == ["20 s", "1.5 s collect", "500 ms update"]
    assert pointed_at(page, "Distinct against total tokens", 1) == ["20 s", "250 distinct", "400 total"]
    for title in ("KL to the reference", "Entropy", "Sampler mismatch", "Truncation"):
        assert chart(page, title).locator("polyline").count() == 1


def test_seeds_are_averaged_at_equal_cost_and_banded(show, tmp_path):
    rising = {"success/first": lambda step: step / 10}
    page = show(
        write_run(tmp_path / "a", steps(10, rising)),
        write_run(tmp_path / "b", steps(4, rising | {"tokens/sampled": 160}), settings={"seed": 1}),
        write_run(tmp_path / "c", steps(10, {"success/first": 0.05}), settings={"algorithm.name": "rl"}),
    )
    title = "First-attempt success"
    page.locator("#axis").get_by_text("Tokens").click()
    assert pointed_at(page, title, 0.4) == ["400 tokens", "30% algorithm.name=erl 20% to 40%", "5% algorithm.name=rl"]
    assert pointed_at(page, title, 1)[1] == "100% algorithm.name=erl 1 of 2 seeds"
    assert chart(page, title).locator(".band").count() == 1
    assert chart(page, title).locator(".line.partial").count() == 2  # before b's first step, and after its last

    page.get_by_role("button", name="algorithm.name=erl").click()
    assert pointed_at(page, title, 1)[1:] == ["5% algorithm.name=rl"]
    chart(page, "Time by phase").locator("select").select_option(label="update")
    assert pointed_at(page, "Time by phase", 1)[1:] == ["500 ms algorithm.name=rl"]


def test_an_episode_has_its_stages_side_by_side_with_only_trained_tokens_marked(show, tmp_path):
    won = episode(0, first=attempt(success=True), reflection=None, second=None, distilled=False)
    page = show(write_run(tmp_path / "run", steps(1), {1: [won, episode(1, first=attempt(trained=False))]}))
    stages = page.locator(".stage")
    assert stages.locator("h3").all_inner_texts() == ["First attempt", "Feedback", "Reflection", "Retry"]
    assert len({stage.bounding_box()["y"] for stage in stages.all()}) == 1
    assert "Left" in stages.nth(0).inner_text()
    assert "You fell." in stages.nth(1).inner_text()
    assert stages.locator("mark").all_inner_texts() == ["Go right.", "Right"]
    page.get_by_label("Previous episode").click()
    assert "the first attempt succeeded" in stages.nth(2).inner_text()


def test_filters_narrow_the_episodes(show, tmp_path):
    malformed = episode(1, reflection=reflection("Hm", lesson=None), second=None, distilled=False)
    episodes = {1: [episode(0), malformed], 2: [episode(2, source="sokoban"), episode(3, first=attempt("A Needle"))]}
    page = show(write_run(tmp_path / "run", steps(2), episodes))
    assert "4 episodes from 2 of 2 recorded steps" in page.inner_text("#episode-sample")

    def shown():
        return page.inner_text("#episode-position"), page.inner_text("#episode > p")

    page.select_option("#episode-outcome", "malformed reflection")
    assert shown() == ("1 of 1", "Step 1 · frozenlake · task task-1 · member 0")
    page.select_option("#episode-step", "2")
    assert shown() == ("0 of 0", "No episode in the sample fits these filters.")
    page.select_option("#episode-outcome", "any")
    page.select_option("#episode-source", "sokoban")
    assert shown() == ("1 of 1", "Step 2 · sokoban · task task-2 · member 0")
    page.select_option("#episode-source", "")
    page.fill("#episode-search", "needle")
    assert shown() == ("1 of 1", "Step 2 · frozenlake · task task-3 · member 0")


def test_memory_marks_the_words_that_changed_within_a_source(show, tmp_path):
    lessons = [("lake", "avoid C and then go left"), ("boxes", "push"), ("lake", "avoid C and go right first")]
    memory = [{"step": step, "source": source, "lesson": lesson} for step, (source, lesson) in enumerate(lessons, 1)]
    newest = show(write_run(tmp_path / "run", steps(3), memory=memory)).locator("#lessons li").first
    assert newest.locator(".text").inner_text() == "avoid C and go right first"
    assert newest.locator("ins").all_inner_texts() == ["right", "first"]


def test_markup_template_syntax_and_escapes_show_as_text(show, tmp_path):
    name, setting = "<b>{{ 7*7 }}", "<img src=x>{{ 7*7 }}\x1b[31m"
    memory = [{"step": 1, "source": HOSTILE, "lesson": HOSTILE}]
    metrics = steps(2, {f"eval/{HOSTILE}/success": 0.5, "truncated/replies": 1.0})
    run = write_run(tmp_path / name, metrics, {1: [hostile_episode()]}, memory, {"model.name": setting})
    page = show(run, write_run(tmp_path / "plain", steps(2)))
    texts = page.locator("#episode .text, #lessons .text").all_text_contents()
    assert len(texts) == 11
    assert {text.removeprefix("saw ") for text in texts} == {HOSTILE_SHOWN}
    assert chart(page, "Success by set").locator("option").all_text_contents() == [HOSTILE_SHOWN]
    for place in ("#summary", "#groups", "#settings"):
        assert r"<img src=x>{{ 7*7 }}\x1b[31m" in page.inner_text(place)
    assert name in page.inner_text("#findings")
    assert (page.locator("img").count(), page.locator("script").count()) == (0, 2)


def test_a_narrow_screen_needs_no_sideways_scrolling(show, tmp_path):
    long = episode(first=attempt("x" * 500))
    runs = [write_run(tmp_path / name, steps(30), {1: [long]}, settings={"model.name": name * 80}) for name in "ab"]
    for chosen in (runs[:1], runs):
        page = show(*chosen)
        page.set_viewport_size({"width": 360, "height": 700})
        settle(page)
        assert page.evaluate("document.documentElement.scrollWidth") == 360


def test_the_page_follows_a_dark_scheme(show, tmp_path):
    page = show(write_run(tmp_path / "run", steps(2)))
    red = "getComputedStyle(document.body).backgroundColor.match(/\\d+/)[0]"
    assert int(page.evaluate(red)) > 200
    page.emulate_media(color_scheme="dark")
    assert int(page.evaluate(red)) < 50


def test_an_sft_run_has_its_loss_as_the_learning_curve(show, tmp_path):
    metrics = [{"step": step, "loss": 3 / step, "tokens/trained": 50, "time/step": 1.0} for step in (1, 2, 3)]
    page = show(write_run(tmp_path / "run", metrics, settings={"algorithm.name": "sft"}))
    assert page.locator("#learning h3").all_inner_texts() == ["Loss"]
    assert page.locator("nav a").all_inner_texts() == ["Learning", "Cost", "Settings"]
    assert pointed_at(page, "Loss", 1) == ["step 3", "1 total"]


def test_a_run_that_has_only_begun_has_a_page(show, tmp_path):
    empty = write_run(tmp_path / "empty")
    assert "No step has finished yet." in show(empty).inner_text("main")
    evaluated = {"step": 0, "eval/success": 0.25, "eval/success_low": 0.1, "eval/success_high": 0.4}
    begun = write_run(tmp_path / "begun", [evaluated])
    assert pointed_at(show(begun), "Evaluation success", 0) == ["step 0", "25% evaluation 10% to 40%"]
    assert pointed_at(show(begun, empty), "Evaluation success", 0) == ["step 0", "25% evaluation 1 of 2 seeds"]
