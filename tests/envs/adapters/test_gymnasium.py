import pytest

from erl.envs.replies import CutOff
from erl.errors import InputError
from tests import needs
from tests.envs.playing import load, play

pytestmark = needs.package("gymnasium")

CODE = """
import gymnasium

class Echo(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Text(20)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.word = options["word"] if options else str(self.np_random.integers(10**9))
        return self.word, {}

    def step(self, action):
        won = action == self.word
        return action, 0.5 * won, won, False, {"is_success": won, "feedback": "Repeat it."}
"""
LAKE = {
    "id": "FrozenLake-v1",
    "kwargs": {"render_mode": "ansi", "is_slippery": False, "desc": ["SF", "HG"]},
    "actions": ["left", "down", "right", "up"],
}


@pytest.fixture
def echo(tmp_path):
    (tmp_path / "echo.py").write_text(CODE)
    return {"id": f"{tmp_path}/echo.py:Echo"}


def test_a_text_environment_takes_its_options_from_a_task_file(tmp_path, echo):
    (tmp_path / "a.csv").write_text("seed,word\n1,plum\n")
    start, miss, hit = play(load(name="gymnasium", train=tmp_path / "a.csv", options=echo), "x" * 99, " plum\n")
    assert (start.observation, miss.observation, miss.feedback) == ("plum", "x" * 20, "Repeat it.")
    assert (hit.reward, hit.done, hit.success) == (0.5, True, True)


def test_a_task_starts_the_same_each_time_and_the_splits_share_no_seed(echo):
    source = load(name="gymnasium", options=echo)
    assert play(source) == play(source) != play(source, task=1)
    assert len({task.data["seed"] for task in source.train + source.eval}) == 1100


def test_discrete_actions_go_by_name_and_the_drawing_marks_the_player():
    start, idle, moved, won = play(load(name="gymnasium", options=LAKE), "upwards?", "Not down, so RIGHT.", "`down`")
    assert start.observation == "[S]F\nHG"
    assert idle.observation.startswith("That was not an action")
    assert "S[F]" in moved.observation
    assert (won.reward, won.done) == (1, True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "Set env.options.id"),
        ({"id": "Absent-v0"}, "cannot make Absent-v0"),
        ({"id": "Pendulum-v1"}, "must be Text or Discrete"),
        (LAKE | {"actions": ["left"]}, "4 different names"),
    ],
)
def test_an_unusable_environment_is_refused_when_tasks_load(options, message):
    with pytest.raises(InputError, match=message):
        load(name="gymnasium", options=options)


def test_a_sentence_that_was_cut_off_is_no_action():
    replies = [CutOff("I could go down, but right would be bad because"), CutOff("right")]
    _, unfinished, bare = play(load(name="gymnasium", options=LAKE), *replies)
    assert unfinished.observation.startswith("That was not an action.")
    assert "S[F]" in bare.observation
