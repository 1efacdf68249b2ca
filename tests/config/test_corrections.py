import shutil

import pytest

import erl
from erl.config.load import to_yaml
from erl.experience.prompts import Prompts
from tests import made

PAPER = ["paper/frozenlake", "paper/sokoban", "paper/hotpotqa"]


def begin(config, folder):
    folder.mkdir()
    (folder / "run.json").write_text("{}")
    (folder / "config.yaml").write_text(to_yaml(config))


@pytest.mark.parametrize("baseline", ["", "-grpo"])
@pytest.mark.parametrize("recipe", PAPER)
def test_a_run_keeps_the_form_of_the_recipe_that_began_it(recipe, baseline, tmp_path):
    folder = tmp_path / "run"
    changes = ["seed=3", f"run.dir={folder}"]
    corrected = erl.load_config(recipe + baseline, changes)
    earlier = erl.load_config(
        f"{recipe}-hard", changes + ["algorithm.name=rl", "rollout.group_size=10"] * len(baseline)
    )
    assert corrected.env != earlier.env
    for config in (earlier, corrected):
        begin(config, folder)
        assert erl.load_config(recipe + baseline, changes) == config
        assert erl.load_config(recipe + baseline, [*changes, "seed=4"]).env == corrected.env
        shutil.rmtree(folder)


@pytest.mark.parametrize("recipe", PAPER)
@pytest.mark.parametrize(
    "change",
    ["algorithm.reflection=transcript", "algorithm={memory: bank, retries: 2}", "algorithm.retry_from=mistake"],
)
def test_the_rulebook_is_appended_where_a_command_rules_out_replacing(recipe, change):
    assert erl.load_config(recipe).algorithm.lesson == "replace"
    assert erl.load_config(recipe, [change]).algorithm.lesson == "append"
    with pytest.raises(erl.InputError, match=r"algorithm\.lesson"):
        erl.load_config(recipe, [change, "algorithm.lesson=replace"])


def test_hotpotqa_has_two_minibatches_unless_a_command_rules_them_out():
    assert erl.load_config("paper/hotpotqa").train.minibatches == 2
    assert erl.load_config("paper/hotpotqa", ["train.updates_per_step=3"]).train.minibatches == 1


@pytest.mark.parametrize(("recipe", "form"), [("paper/sokoban", "```Up```"), ("paper/hotpotqa", "answer: ")])
def test_a_prompt_that_replaces_the_system_prompt_keeps_the_form_of_a_reply(recipe, form):
    prompts = Prompts(erl.load_config(recipe).algorithm)
    message = prompts.reflection(made.attempt(0), "an earlier one", keep=1000)
    assert "<prompt>" in message
    assert "an earlier one" in message
    assert "world" not in message
    retry = prompts.with_lesson("the first system prompt", prompts.lesson_in("Well. <prompt>Mine.</prompt>"))
    assert retry.startswith("Mine.\n")
    assert form in retry
    appending = Prompts(erl.load_config(recipe, ["algorithm.lesson=append"]).algorithm)
    assert "<prompt>" not in appending.reflection(made.attempt(0), "", keep=1000)
