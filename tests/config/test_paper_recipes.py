import pytest

import erl
from erl.config.load import recipe_names
from erl.experience.prompts import Prompts
from tests import made


def test_only_the_papers_recipes_distil_every_rewarded_retry():
    for name in recipe_names():
        assert erl.load_config(name).algorithm.distill_when == ("rewarded" if name.startswith("paper/") else "better")


@pytest.mark.parametrize(
    "change",
    ["algorithm.reflection=transcript", "algorithm={memory: bank, retries: 2}", "algorithm.retry_from=mistake"],
)
def test_a_change_that_rules_out_replacing_the_prompt_is_refused_with_the_way_out(change):
    with pytest.raises(erl.InputError, match=r"algorithm\.lesson=append"):
        erl.load_config("paper/sokoban", [change])
    erl.load_config("paper/sokoban", [change, "algorithm.lesson=append"])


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
