"""The page in real Chromium. Every test also fails on a script error, and on a request for anything but the page."""

import csv
import json
import shutil
from xml.etree import ElementTree

import pytest

import erl
from erl.report.page.writing import write_report
from erl.runs.history import read_memory, read_metrics
from tests import needs
from tests.report.folders import (
    HOSTILE,
    HOSTILE_SHOWN,
    attempt,
    episode,
    evaluated,
    hostile_episode,
    reaching,
    reflection,
    steps,
    uneven_evaluations,
    wide_episode,
    write_lines,
    write_run,
)

pytestmark = [needs.package("playwright"), needs.program("chromium")]

PHONE = {"viewport": {"width": 360, "height": 700}, "has_touch": True, "is_mobile": True}
OFFLINE = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@pytest.fixture(scope="module")
def devices():
    """One browser, with a context for each device."""
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=OFFLINE)
        yield {"desk": browser.new_context(offline=True), "phone": browser.new_context(offline=True, **PHONE)}


@pytest.fixture
def open_page(devices, tmp_path):
    """Opens an address in a new tab, as for someone who was sent it."""
    pages = []
    troubles = []

    def open_page(address, device="desk"):
        page = devices[device].new_page()
        pages.append(page)
        page.on("pageerror", troubles.append)
        page.on("console", lambda message: troubles.append(message.text))
        page.on("request", lambda request: request.url.startswith(tmp_path.as_uri()) or troubles.append(request.url))
        page.goto(address)
        settle(page)
        return page

    yield open_page
    for page in pages:
        page.close()
    assert troubles == []


@pytest.fixture
def show(open_page, tmp_path):
    def show(*runs, device="desk"):
        write_report(runs, tmp_path / "page.html")
        return open_page((tmp_path / "page.html").as_uri(), device)

    return show


def settle(page):
    page.evaluate("new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))")


def chart(page, title):
    return page.locator("figure", has=page.get_by_role("heading", name=title, exact=True))


def pointed_at(page, title, share):
    """The tooltip's lines with the pointer at this share of the horizontal axis."""
    plot = chart(page, title).locator(".plot")
    plot.hover(position={"x": 46 + share * (plot.bounding_box()["width"] - 56), "y": 50})
    return readout(page, title)


def readout(page, title):
    return [line.strip() for line in chart(page, title).get_by_role("status").inner_text().splitlines()]


def heading(page):
    return page.inner_text("#episode p")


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
    assert pointed_at(page, title, 0.4) == ["400 tokens", "30% a, b 20% to 40%", "5% c"]
    assert pointed_at(page, title, 1)[1] == "100% a, b 1 of 2 seeds"
    assert chart(page, title).locator(".band").count() == 1
    assert chart(page, title).locator(".line.partial").count() == 2  # before b's first step, and after its last

    page.get_by_role("button", name="a, b").click()
    assert pointed_at(page, title, 1)[1:] == ["5% c"]
    chart(page, "Time by phase").locator("select").select_option(label="update")
    assert pointed_at(page, "Time by phase", 1)[1:] == ["500 ms c"]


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


def test_a_logged_reply_stands_beside_its_feedback_and_a_revision_that_claims_no_success(show, tmp_path):
    first = attempt(logged=True, trained=False, advantage=None, feedback="No, go right.")
    second = attempt("Right", unchecked=True, trained=False, advantage=None)
    logged = episode(first=first, second=second, reflection=None, lesson="No, go right.", distilled=True)
    page = show(write_run(tmp_path / "run", steps(1), {1: [logged]}))
    assert page.locator("#episode h3").all_inner_texts() == ["Logged reply", "Feedback", "Lesson", "Revision"]
    assert page.locator("#episode .stage").last.locator(".tag").all_inner_texts() == ["unchecked", "distilled"]


def test_a_replayed_turn_is_not_marked_as_trained_and_the_teachers_note_is_shown(show, tmp_path):
    resumed = attempt("Right", success=True)
    resumed["turns"].insert(0, resumed["turns"][0] | {"text": "Up", "replayed": True})
    taught = episode(second=resumed, teacher={"note": "Mind the hole."})
    stages = show(write_run(tmp_path / "run", steps(1), {1: [taught]})).locator(".stage")
    assert "replayed" in stages.nth(3).inner_text()
    assert stages.nth(3).locator("mark").all_inner_texts() == ["Right"]
    stages.get_by_text("What the teacher read").click()
    assert "Mind the hole." in stages.nth(0).inner_text()


def test_filters_narrow_the_episodes(show, tmp_path):
    malformed = episode(1, reflection=reflection("Hm", lesson=None), second=None, distilled=False)
    episodes = {1: [episode(0), malformed], 2: [episode(2, source="sokoban"), episode(3, first=attempt("A Needle"))]}
    page = show(write_run(tmp_path / "run", steps(2), episodes))
    assert "4 episodes from 2 of 2 recorded steps" in page.inner_text("#episode-sample")

    def shown():
        return page.inner_text("#episode-position"), heading(page)

    page.select_option("#episode-outcome", "malformed reflection")
    assert shown() == ("1 of 1", "Step 1 · frozenlake · task task-1 · member 0")
    page.select_option("#episode-step", "2")
    assert shown() == ("0 of 0", "No episode in the sample fits these filters.")
    page.select_option("#episode-outcome", "any")
    page.select_option("#episode-source", "sokoban")
    assert shown() == ("1 of 1", "Step 2 · sokoban · task task-2 · member 0")
    page.select_option("#episode-source", "")
    page.fill("#episode-text", "needle")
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
    metrics = steps(2, {f"eval/{HOSTILE}/success": 0.5, f"env/{HOSTILE}": 1, "truncated/replies": 1.0})
    run = write_run(tmp_path / name, metrics, {1: [hostile_episode()]}, memory, {"model.name": setting})
    page = show(run, write_run(tmp_path / "plain", steps(2)))
    texts = page.locator("#episode .text, #lessons .text").all_text_contents()
    assert len(texts) == 17
    assert {text.replace(HOSTILE_SHOWN, "") for text in texts} == {"", "saw ", "user: ", "thinks ", "calls ()"}
    assert page.locator("#environment h3").all_text_contents() == [HOSTILE_SHOWN]
    assert chart(page, "Success by set").locator("option").all_text_contents() == [HOSTILE_SHOWN]
    assert r"<img src=x>{{ 7*7 }}\x1b[31m" in page.inner_text("#differences")
    for place in ("#summary table", "#states", "#findings", "#groups", "#differences"):
        assert name in page.inner_text(place)
    assert (page.locator("img").count(), page.locator("script").count()) == (0, 2)


def test_a_narrow_screen_needs_no_sideways_scrolling(show, tmp_path):
    long = wide_episode() | {"second": attempt("x" * 500, metrics={"y" * 80: 1})}
    runs = [
        write_run(tmp_path / (name * 80), reaching(20), {1: [long]}, settings={"model.name": name * 80})
        for name in "ab"
    ]
    for chosen in (runs[:1], runs):
        assert show(*chosen, device="phone").evaluate("document.documentElement.scrollWidth") == 360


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
    before = {"step": 0, "eval/success": 0.25, "eval/success_low": 0.1, "eval/success_high": 0.4}
    begun = write_run(tmp_path / "begun", [before])
    assert pointed_at(show(begun), "Evaluation success", 0) == ["step 0", "25% evaluation 10% to 40%"]
    assert pointed_at(show(begun, empty), "Evaluation success", 0) == ["step 0", "25% evaluation 1 of 2 seeds"]


def test_an_episodes_address_survives_reload_back_sharing_and_a_growing_run(show, open_page, tmp_path):
    run = write_run(tmp_path / "run", steps(2), {step: [episode(slot) for slot in range(3)] for step in (1, 2)})
    page = show(run)
    page.locator("#axis").get_by_text("Tokens").click()
    for _ in range(4):
        page.get_by_label("Next episode").click()
    page.get_by_role("link", name="Health").click()
    wanted = "Step 2 · frozenlake · task task-1 · member 0"
    assert heading(page) == wanted
    address = page.url
    assert page.get_by_role("link", name="Link to this episode").evaluate("(link) => link.href") == address

    page.get_by_label("Next episode").click()
    page.go_back()
    assert heading(page) == wanted

    for step in range(3, 60):
        write_lines(run / "episodes" / f"step-{step:06d}.jsonl", [episode(slot) for slot in range(3)])
    write_report([run], tmp_path / "page.html")
    page.reload()
    assert (heading(page), page.inner_text("#episode-position")) == (wanted, "5 of 177")

    shared = open_page(address)
    assert heading(shared) == wanted
    assert 0 <= shared.locator("#episode").bounding_box()["y"] < shared.viewport_size["height"]
    assert shared.get_by_label("Tokens", exact=True).is_checked()


def test_an_address_that_the_page_cannot_serve_says_where_to_look_and_shows_no_other_episode(show, tmp_path):
    page = show(*(write_run(tmp_path / name, steps(1), {1: [episode()]}) for name in "ab"))
    base = page.url
    for address, file in [
        ("run=b&episode=7-2-3", "b/episodes/step-000007.jsonl, with slot 2 and member 3"),
        ("run=c&episode=1-0-0", "c/episodes/step-000001.jsonl"),
        ("from=evaluations&episode=1-0-0", "a/evaluations/step-000001.jsonl"),
    ]:
        page.goto(f"{base}#{address}&axis=nonsense&goal=7&hide=x&outcome=constructor&lessons=-1")
        assert file in heading(page)


@pytest.mark.parametrize("way", ["within the page", "from another page"])
def test_after_back_the_controls_agree_with_what_is_drawn(show, tmp_path, way):
    episodes = {1: [episode(0), episode(1, first=attempt("A Needle"))], 2: [episode(2)]}
    page = show(
        write_run(tmp_path / "a", reaching(10), episodes),
        write_run(tmp_path / "b", reaching(30), episodes, settings={"algorithm.name": "rl"}),
    )

    def state():
        controls = page.locator("select, input").evaluate_all("(all) => all.map((each) => [each.value, each.checked])")
        pressed = page.locator("#groups [aria-pressed=true]").all_inner_texts()
        drawn = page.locator(".plot svg").evaluate_all("(all) => all.map((each) => each.innerHTML)")
        return controls, pressed, drawn, page.inner_text("#goals"), page.inner_text("#episode")

    states = []
    for change in [
        lambda: page.locator("#axis").get_by_text("Time").click(),
        lambda: chart(page, "Tokens").locator("select").select_option(label="trained"),
        lambda: page.locator("#groups button").first.click(),
        lambda: page.select_option("#goal", "0.25"),
        lambda: page.select_option("#episode-run", "b"),
        lambda: page.locator("#episode-text").press_sequentially("needle"),
        lambda: page.select_option("#episode-step", "2"),
    ]:
        states.append(state())
        change()
        assert state() != states[-1]
    if way == "from another page":
        states = [state()]
        (tmp_path / "other.html").write_text("<link rel=icon href=data:,>")
        page.goto((tmp_path / "other.html").as_uri())
    for earlier in reversed(states):
        page.go_back()
        settle(page)
        assert state() == earlier


def test_a_charts_values_can_be_read_by_keyboard(show, tmp_path):
    page = show(write_run(tmp_path / "run", steps(10, {"success/first": lambda step: step / 10})))
    page.get_by_label("Steps", exact=True).focus()
    read = []
    for key in ("Tab", "ArrowLeft", "Home", "ArrowLeft", "ArrowRight", "End", "Escape"):
        page.keyboard.press(key)
        read.append(" ".join(readout(page, "Training success")[:2]))
    assert read == [*(f"step {step} {step}0% first attempt" for step in (10, 9, 1, 1, 2, 10)), ""]


def test_a_charts_values_stay_after_a_tap_until_a_tap_elsewhere(show, tmp_path):
    page = show(write_run(tmp_path / "run", steps(10, {"success/first": lambda step: step / 10})), device="phone")
    plot = chart(page, "Training success").locator(".plot")
    plot.tap(position={"x": 46 + 0.4 * (plot.bounding_box()["width"] - 56), "y": 50})
    settle(page)
    assert readout(page, "Training success") == ["step 4", "40% first attempt", "25% retry"]
    page.locator("#learning h2").tap()
    assert readout(page, "Training success") == []


def test_a_chain_of_retries_shows_thoughts_tools_and_lessons_of_any_kind(show, tmp_path):
    page = show(write_run(tmp_path / "run", steps(1), {1: [wide_episode()]}))
    stages = page.locator(".stage")
    titles = ["First attempt", "Feedback", "Lesson", "Retry 1", "Feedback", "Reflection", "Retry 2"]
    assert stages.locator("h3").all_inner_texts() == titles
    assert stages.nth(3).bounding_box()["x"] == stages.nth(6).bounding_box()["x"]
    first = stages.first.text_content()
    assert "markup" not in first
    for words in ("tidy 0.5", "assistant: look(room=1)", "Context 2", "cut while thinking"):
        assert words in first
    assert stages.first.locator("mark").all_inner_texts() == [
        "Perhaps the drawer.",
        'open(what="drawer")',
        "Or else the",
    ]
    assert "The transcript, as it was." in stages.nth(2).inner_text()
    assert stages.last.locator(".tag").all_inner_texts() == ["succeeded", "reward 1", "distilled"]
    assert stages.last.locator("mark").all_inner_texts() == ["Vase"]


def test_a_lesson_of_any_kind_and_release_is_shown_and_found(show, tmp_path):
    released = episode(1, reflection=None, second=attempt(system="Play.\n\nLast time: Left."))
    plain = episode(2, lesson=None, reflection=None)
    recalled = episode(3, lesson="Mind the gap.", reflection=None, recalled=True)
    page = show(write_run(tmp_path / "run", steps(1), {1: [wide_episode(0), released, plain, recalled]}))
    for words, task in [("as it was", 0), ("try the vase", 0), ("perhaps", 0), ("open(what", 0), ("last time", 1)]:
        page.fill("#episode-text", words)
        assert page.inner_text("#episode-position") == "1 of 1"
        assert f"task-{task}" in heading(page)
    assert page.locator(".stage").nth(2).locator(".text").inner_text() == "Last time: Left."
    page.fill("#episode-text", "task-2")
    assert "a plain retry" in page.locator(".stage").nth(2).inner_text()
    page.fill("#episode-text", "the gap")
    assert "Recalled from the memory" in page.locator(".stage").nth(2).inner_text()


def test_an_evaluations_episodes_are_shown_apart_from_trainings(show, tmp_path):
    evaluations = {0: [evaluated(0)], 1: [evaluated(0), evaluated(1, end="error", feedback="It timed out.", turns=[])]}
    page = show(write_run(tmp_path / "run", steps(1), {1: [episode()]}, evaluations=evaluations))
    page.select_option("#episode-from", label="evaluation")
    assert heading(page) == "Step 0 · frozenlake · small · task task-0 · sample 0"
    assert page.locator(".tag").all_inner_texts() == ["failed", "reward 0"]
    page.select_option("#episode-outcome", "fault")
    assert "It timed out." in page.locator(".stage").first.inner_text()


def test_a_bank_of_lessons_is_listed_and_searched_with_no_words_marked(show, tmp_path):
    memory = [{"step": 1 + number // 10, "source": "lake", "lesson": f"lesson {number}."} for number in range(30)]
    page = show(write_run(tmp_path / "run", steps(3), memory=memory, settings={"algorithm.memory": "bank"}))
    page.get_by_role("button", name="Show more").click()
    assert (page.locator("#lessons li").count(), page.locator("#lessons ins").count()) == (25, 0)
    page.fill("#memory-text", "Lesson 2.")
    assert page.locator("#lessons .text").all_inner_texts() == ["lesson 2."]


def test_an_overlay_lists_differences_by_row_and_gives_the_cost_of_a_chosen_success(show, tmp_path):
    other = {"algorithm.name": "rl", "algorithm.kl": 0}
    page = show(
        *(write_run(tmp_path / f"erl-{seed}", reaching(10 + 10 * seed), settings={"seed": seed}) for seed in range(3)),
        write_run(tmp_path / "grpo", reaching(99), settings=other),
    )

    def rows(place):
        return [row.split() for row in page.locator(f"{place} tr:visible").all_inner_texts()]

    assert rows("#differences") == [
        ["Setting", "erl-{0,1,2}", "grpo"],
        ["seed", "0,", "1,", "2", "0"],
        ["algorithm.name", "erl", "rl"],
        ["algorithm.kl", "0.001", "0"],
    ]
    page.select_option("#goal", label="70%")
    assert " ".join(rows("#goals")[1]).startswith("erl-{0,1,2} 3 of 3 20 0 to 45 2k")
    assert " ".join(rows("#goals")[4]).startswith("erl-2 seed 2 1 of 1 30 3k")
    assert " ".join(rows("#goals")[5]).startswith("grpo 0 of 1 over 40 over 4k")
    with page.expect_download() as download:
        page.get_by_role("link", name="Download the figures as CSV").click()
    first = next(csv.DictReader(download.value.path().read_text().splitlines()))
    assert (first["group"], first["goal"], first["steps_to_goal"]) == ("erl-{0,1,2}", "0.7", "20")


def test_a_500_step_run_holds_the_same_tasks_at_its_first_and_last_evaluation(show, tmp_path):
    evaluations = uneven_evaluations(range(0, 501, 10), tasks=100, samples=2)
    metrics = [{"step": 0, "eval/success": 0.2}, *steps(500, {"eval/success": lambda step: None if step % 10 else 0.7})]
    page = show(write_run(tmp_path / "run", metrics, {1: [episode()]}, evaluations=evaluations))
    page.select_option("#episode-from", label="evaluation")
    paged_through = """() => {
      const [next, seen] = [document.getElementById("episode-next"), []];
      do seen.push(document.querySelector("#episode p span").textContent);
      while (!next.disabled && (next.click(), true));
      return seen;
    }"""
    held = {}
    for step in ("0", "250", "500"):
        page.select_option("#episode-step", step)
        held[step] = page.evaluate(paged_through)
    assert held["0"] == held["250"] == held["500"]
    assert 20 <= len(held["0"]) < 100

    assert page.locator("#changes h3").all_inner_texts() == ["Won: 60", "Lost: 10"]
    assert set(page.locator("#changes .lost a").all_inner_texts()) == {f"task-{slot}" for slot in range(0, 100, 10)}
    page.get_by_role("link", name="task-10", exact=True).click()
    assert heading(page) == "Step 500 · frozenlake · small · task task-10 · sample 0"
    assert page.locator(".stage h3").all_inner_texts() == ["At step 0", "At step 500"]
    assert page.locator(".stage .tag:first-child").all_inner_texts() == ["succeeded", "failed"]
    assert page.locator("#episode-track button").count() == 51
    page.get_by_role("button", name="step 150: 1/2").click()
    assert heading(page).startswith("Step 150 · frozenlake · small · task task-10 ·")


def test_a_task_is_followed_by_its_exact_id_and_its_source(show, open_page, tmp_path):
    tasks = [("a", "1"), ("a", "10"), ("b", "1"), ("a", HOSTILE), ("a", "x" * 200 + "1&#" + "x" * 200)]
    evaluations = {
        step: [
            evaluated(slot, success=step > 0) | {"source": source, "task": task}
            for slot, (source, task) in enumerate(tasks)
        ]
        for step in (0, 1, 2)
    }
    page = show(write_run(tmp_path / "run", steps(2), evaluations=evaluations))
    page.fill("#episode-task", "1")
    assert page.inner_text("#episode-position") == "1 of 6"
    assert page.locator("#episode-track button").all_inner_texts() == ["step 0: 0/1", "step 1: 1/1", "step 2: 1/1"]
    followed = set()
    for link in page.locator("#changes a").all():
        link.click()
        assert page.inner_text("#episode-position") == "3 of 3"
        followed.add((page.input_value("#episode-source"), page.input_value("#episode-task")))
    assert followed == {(source, task.replace(HOSTILE, HOSTILE_SHOWN)) for source, task in tasks}
    assert heading(open_page(page.url)) == heading(page)


def test_the_bank_is_shown_as_it_was_saved_with_each_lessons_uses_and_gain(show, tmp_path):
    names = ["Gone.", "Harmful.", "New.", "Helpful."]
    memory = [{"step": step, "source": "lake", "lesson": lesson} for step, lesson in enumerate(names, 1)]
    run = write_run(tmp_path / "run", steps(4), memory=memory, settings={"algorithm.memory": "bank"})
    entries = [("Harmful.", 1, -0.5), ("New.", 0, 0.0), ("Helpful.", 8, 2.0)]
    lessons = [{"source": "lake", "lesson": lesson, "uses": uses, "gain": gain} for lesson, uses, gain in entries]
    state = {"format": 2, "step": 4, "memory": {"format": 1, "lessons": lessons}, "files": {}}
    for step, text in [(4, json.dumps(state)), (5, "{")]:
        (run / f"checkpoints/step-{step:06d}").mkdir(parents=True)
        (run / f"checkpoints/step-{step:06d}/state.json").write_text(text)
    page = show(run)
    assert [item.splitlines() for item in page.locator("#lessons li").all_inner_texts()] == [
        ["8 uses, gain +0.25", "since step 4", "Helpful."],
        ["not used yet", "since step 3", "New."],
        ["1 use, gain -0.5", "since step 2", "Harmful."],
    ]
    assert "step 4 the bank had 3 lessons" in page.inner_text("#memory-sample")


@pytest.mark.parametrize("device", ["desk", "phone"])
def test_an_overlay_lists_its_seeds_keeps_its_legend_in_view_and_saves_a_chart(show, tmp_path, device):
    def run(name, success, **settings):
        return write_run(tmp_path / name, steps(5, {"loss/first": 0.3, "success/first": success}), settings=settings)

    page = show(run("a", 0.2), run("b", 0.4, seed=1), run("<c&>", 0.9, **{"algorithm.name": "rl"}), device=device)
    seeds = [row.split()[:6] for row in page.locator("#summary .seed").all_inner_texts()]
    assert seeds == [["a", "seed", "0", "Not", "finished", "20%"], ["b", "seed", "1", "Not", "finished", "40%"]]
    page.locator("#cost figure").last.scroll_into_view_if_needed()
    assert 0 <= page.locator("#groups").bounding_box()["y"] < 100

    with page.expect_download() as download:
        page.get_by_label("Save Loss as SVG").click()
    assert download.value.suggested_filename == "loss-total.svg"
    text = download.value.path().read_text()
    saved = ElementTree.fromstring(text)
    assert [node.text for node in saved.findall("{*}text")] == ["Loss: total", "a, b", "<c&>"]
    keys = [node.get("fill") for node in saved.findall("{*}rect")[1:]]
    assert [node.get("stroke") for node in saved.findall(".//{*}polyline")] == keys[::-1]
    assert "var(" not in text


def test_a_run_of_the_first_release_has_a_page(show):
    page = show(needs.ROOT / "tests" / "fixtures" / "format-1" / "run")
    assert page.inner_text("#state").startswith("Finished.")
    assert page.locator(".stage h3").all_inner_texts() == ["First attempt", "Feedback", "Reflection", "Retry"]


def test_the_page_that_a_real_run_with_kl_and_memory_leaves_reads_on_a_phone(open_page, settings_for, tmp_path):
    (tmp_path / "lucky.py").write_text(
        "import itertools, erl\n"
        "rewards = itertools.cycle([0.0, 0.0, 1.0])\n"
        "class Lucky(erl.Env):\n"
        "    def reset(self, task): return erl.Start('echo', 'sun')\n"
        "    def step(self, text): return erl.Step('over', next(rewards), True, metrics={'tidy': 0.25})\n"
    )
    changes = [f"env.name={tmp_path}/lucky.py:Lucky", "train.steps=4", "eval.every=2"]
    changes += ["algorithm.kl=0.1", "algorithm.memory=true"]
    run = erl.train(erl.load_config(None, settings_for(*changes)))
    page = open_page((run / "report.html").as_uri(), "phone")
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    assert page.inner_text("#state") == "Finished. It ran all of its 4 steps."
    chart(page, "KL to the reference").locator(".plot").focus()
    step, value = readout(page, "KL to the reference")
    kl = read_metrics(run)[-1]["kl"]
    assert kl > 0
    assert (step, float(value.split()[0])) == ("step 4", pytest.approx(kl, rel=0.01))
    chart(page, "tidy").locator(".plot").focus()
    assert readout(page, "tidy") == ["step 4", "0.25 training", "0.25 evaluation"]
    assert page.locator("#lessons .text").first.text_content() == read_memory(run)[-1]["lesson"]
    page.select_option("#episode-from", label="evaluation")
    assert page.locator("#episode-step option").all_inner_texts() == ["any", "0", "2", "4"]
