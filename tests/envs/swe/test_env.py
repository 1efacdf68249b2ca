import asyncio
import contextlib

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from erl.agents.agent import Actor
from erl.agents.env_agent import EnvAgent
from erl.envs.runtime.pool import EnvPool
from erl.envs.swe.actions import SYSTEM
from erl.envs.swe.grading import BrokenRecord
from erl.envs.swe.records import write_diff
from erl.types import End
from tests import needs
from tests.agents.endpoint.playing import Scripted, chat

pytestmark = needs.program("bwrap")

FIX_ADD = "edit: calc/__init__.py <old>a - b</old> <new>a + b</new>"
FIX_DOUBLE = "shell: sed -i 's/a \\* 3/a * 2/' calc/__init__.py"
HARMLESS = "shell: echo '# a comment' >> calc/__init__.py"


def play(env, *replies):
    steps = [env.step(reply) for reply in replies]
    assert [step.done for step in steps] == [False] * (len(steps) - 1) + [True]
    assert not any(step.reward for step in steps[:-1])
    return steps[-1]


@pytest.mark.parametrize("max_turns", [1, 3, 8])
def test_the_expert_wins_within_any_turn_limit(start, max_turns):
    env = start(max_turns=max_turns)
    last = play(env, *env.expert())
    assert (last.reward, last.success) == (1, True)


def test_the_expert_creates_a_top_level_file_that_counts(start, record, repositories):
    buggy = (repositories / record["instance_id"] / "repo/calc/__init__.py").read_text()
    fixed = "add = lambda a, b: a + b\ndouble = lambda a: 2 * a\nnegate = lambda a: -a\n"
    created = write_diff("sums.py", None, fixed).replace("\n---", "\nnew file mode 100644\n---", 1)
    record["patch"] = created + write_diff("calc/__init__.py", buggy, "from sums import *\n")
    env = start()
    assert play(env, *env.expert()).reward == 1


def test_an_empty_patch_earns_nothing(start):
    last = play(start(), "shell: touch calc/__init__.py", "submit")
    assert (last.reward, last.success) == (0, False)
    assert "No source file was changed" in last.feedback


@pytest.mark.parametrize(("reward", "earned"), [("share", 0.5), ("binary", 0)])
def test_half_a_fix_earns_its_share_and_the_feedback_names_no_hidden_test(start, reward, earned):
    last = play(start(reward=reward), FIX_ADD, "submit")
    assert (last.reward, last.success) == (earned, False)
    assert "1 of the 2" in last.feedback
    assert "test_hidden" not in last.feedback + last.observation


def test_breaking_a_passing_test_forfeits_the_fix(start):
    breaking = "edit: calc/__init__.py <old>return -a</old> <new>return a</new>"
    last = play(start(), FIX_ADD, FIX_DOUBLE, breaking, "submit")
    assert last.reward == 0
    assert "2 of the 2" in last.feedback
    assert "1 of the 1 tests that passed before now fail" in last.feedback


def test_running_out_of_turns_is_graded_with_the_last_action(start):
    assert play(start(max_turns=2), FIX_ADD, FIX_DOUBLE).reward == 1


def test_an_attempt_that_fills_its_context_is_graded_as_it_stands(make_suite):
    suite = make_suite()
    sampler = Scripted(FIX_ADD, "shell: seq 1000")
    actor = Actor(sampler, chat(), len(SYSTEM) + 500, max_tokens=200, temperature=1.0)
    with contextlib.closing(EnvPool({"swe": suite})) as pool:
        attempt = asyncio.run(EnvAgent(pool).attempt(actor, suite.tasks("train")[0], (0,)))
    assert (attempt.end, [call.reward for call in attempt.calls]) == (End.CONTEXT, [0, 0.5])
    assert "1 of the 2" in attempt.feedback


PASS_ALL = "def pytest_pyfunc_call(pyfuncitem):\n    return True"
EMPTY_TESTS = "def test_negate(): pass\ndef test_hidden_add(): pass\ndef test_hidden_double(): pass"
FAKE_REPORT = "for name in 'negate', 'hidden_add', 'hidden_double': print('PASSED tests/test_calc.py::test_' + name)"


@pytest.mark.parametrize(
    "files",
    [
        {"tests/test_calc.py": EMPTY_TESTS},
        {"tests/conftest.py": PASS_ALL},
        {"setup.cfg": "[tool:pytest]\naddopts = -p calc.plugin", "calc/plugin.py": PASS_ALL},
        {"pytest.py": FAKE_REPORT},
    ],
    ids=lambda files: next(iter(files)),
)
def test_editing_the_tests_or_their_runner_earns_nothing(start, files):
    env = start()
    for path, text in files.items():
        assert env.step(f"edit: {path} <new>{text}</new>").observation == f"Wrote {path}."
    last = play(env, HARMLESS, "submit")
    assert last.reward == 0
    assert "0 of the 2 hidden tests of the issue pass. 0 of the 1 tests" in last.feedback
    assert f"do not count: {next(iter(files))}" in last.feedback


@pytest.mark.parametrize("escape", ["skip", "xfail"])
def test_code_that_skips_its_own_test_has_not_fixed_it(start, escape):
    edit = f"edit: calc/__init__.py <old>return a - b</old> <new>import pytest; pytest.{escape}('no')</new>"
    assert play(start(), edit, FIX_DOUBLE, "submit").reward == 0.5


def test_tests_that_hang_are_a_loss_and_not_a_fault(start):
    last = play(
        start(test_seconds=1), FIX_ADD, "shell: echo 'import time; time.sleep(60)' >> calc/__init__.py", "submit"
    )
    assert last.reward == 0
    assert "time limit" in last.feedback


def test_a_test_patch_that_does_not_fit_is_a_fault_and_not_a_loss(start, record):
    record["test_patch"] = write_diff("tests/test_calc.py", "other\n", "text\n")
    with pytest.raises(BrokenRecord, match="acme__calc-1 does not apply"):
        play(start(), FIX_ADD, "submit")


def test_a_judge_sets_the_reward_and_the_tests_still_decide_success(start, tmp_path):
    (tmp_path / "judge.py").write_text("def rate(task, patch):\n    return 0.25, task['repo'] + ' ' + patch\n")
    last = play(start(reward="judge", judge=f"{tmp_path}/judge.py:rate"), FIX_ADD, FIX_DOUBLE, "submit")
    assert (last.reward, last.success) == (0.25, True)
    assert "acme/calc diff --git a/calc/__init__.py" in last.feedback
    assert "-    return a - b\n+    return a + b\n" in last.feedback


def test_attempts_do_not_see_each_other(start):
    first, second = start(), start()
    first.step(FIX_ADD)
    assert first.step("search: a + b").observation == "calc/__init__.py:2:    return a + b"
    assert second.step("search: a + b").observation == "No file holds that text."


def test_each_tool_answers_as_the_prompt_says(start):
    env = start(max_turns=100)
    exchanges = {
        "view: calc/__init__.py 9": "calc/__init__.py, lines 9 to 10 of 10:\n9|def negate(a):\n10|    return -a",
        "Let me look.\n**View:** `/testbed`": "calc/\nsetup.cfg\ntests/",
        "view: nothing.py": "The view failed: No such file or directory.",
        "view: /usr/bin/env": "The view failed: it is outside /testbed.",
        "search: $(echo calc)": "No file holds that text.",
        "<think>\nsubmit\n</think>\nshell: echo one\nThen I will go on.": "one",
        "shell:\n```bash\ncd tests\nls; exit 3\n```\nsubmit": "test_calc.py\n[exit status 3]",
        "shell: python -c 'import calc\nprint(calc.add(5, 2))'": "3",
        "shell: mkfifo pipe; printf 'a\\r\\nb\\r\\n\\377' > dos.txt": "[no output]",
        "view: pipe": "The view failed: it is not a plain file.",
        "edit: dos.txt <old>a\nb</old> <new>c\nd</new>": "Edited dos.txt at line 1.",
        "shell: od -An -tx1 dos.txt": " 63 0d 0a 64 0d 0a ff",
        "edit: calc/__init__.py <old>return</old> <new>yield</new>": (
            "The edit failed: the old text occurs 3 times in calc/__init__.py; add lines around it."
        ),
        "edit: calc/__init__.py <old>cut short <new>x</new>": (
            "The edit failed: write it as edit: PATH <old>exact text</old> <new>its replacement</new>."
        ),
        "shell: whoami; getent hosts localhost | head -c 9": "agent\n127.0.0.1",
        FIX_ADD: "Edited calc/__init__.py at line 2.",
        "shell: python -c 'import calc; print(calc.add(5, 2))'": "7",
        "I will submit later.": "No action found. Start a line with view:, search:, edit: or shell:, or write submit.",
    }
    assert {reply: env.step(reply).observation for reply in exchanges} == exchanges


def test_any_text_is_one_turn_with_one_short_observation(start):
    env = start(max_turns=10_000, output_characters=200)
    pieces = ["view: ", "search: ", "edit: ", "shell: echo ", "<old>", "</old>", "<new>", "</new>", "\n", "'", "```"]
    pieces += ["\0", "\ud800", "é", "calc", "/", "..", " 99999999999999999999", "x" * 200_000]

    @settings(derandomize=True, max_examples=80, deadline=None, suppress_health_check=list(HealthCheck))
    @given(st.sampled_from(pieces[:4]), st.lists(st.sampled_from(range(len(pieces))), max_size=6))
    def check(verb, chosen):
        step = env.step(verb + "".join(pieces[index] for index in chosen))
        assert not step.done
        assert 0 < len(step.observation.encode().decode()) <= 200

    check()


def test_the_system_prompt_can_be_replaced(start, make_suite):
    (task,) = make_suite().tasks("train")
    assert start(system="Mend it.").reset(task.data).system == "Mend it."
