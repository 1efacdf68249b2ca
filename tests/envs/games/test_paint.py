from tests.envs.game_tasks import suite_of


def test_there_is_a_system_prompt_only_on_request():
    for options, system in [({}, ""), ({"system": "Paint."}, "Paint.")]:
        suite = suite_of("paint", **options)
        assert suite.make().reset({"colours": ["red"]}).system == system


def test_each_wrong_stroke_is_blamed():
    suite = suite_of("paint", length=3)
    env = suite.make()
    env.reset({"colours": ["red", "blue", "red"]})
    red, _, _ = env.expert()
    assert [env.step(reply).mistake for reply in (red, red, "no brush")] == [None, 2, 3]
