from tests.envs.game_tasks import suite_of


def test_there_is_a_system_prompt_only_on_request():
    for options, system in [({}, ""), ({"system": "Paint."}, "Paint.")]:
        suite = suite_of("paint", **options)
        suite.prepare([])
        assert suite.make().reset({"colours": ["red"]}).system == system
