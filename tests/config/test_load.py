import dataclasses

import pytest

import erl
from erl.config.checks import config_warnings
from erl.config.deepspeed import deepspeed_settings, user_settings
from erl.config.load import read_stored_config, recipe_names, to_yaml
from erl.envs.catalog import open_suites
from erl.models.locate import locate_model
from tests import made


@pytest.mark.parametrize("name", recipe_names())
def test_every_recipe_loads_without_a_warning_and_is_stored_as_it_is(name, tmp_path):
    config = erl.load_config(name)
    open_suites(config.env, config.seed)
    assert not list(config_warnings(config))
    (tmp_path / "config.yaml").write_text(to_yaml(config))
    assert read_stored_config(tmp_path / "config.yaml") == erl.load_config(tmp_path / "config.yaml") == config


def test_the_promised_recipes_exist():
    promised = {"demo", "frozenlake", "sokoban", "hotpotqa", "alfworld", "textworld", "swe"}
    promised |= {f"paper/{task}{kind}" for task in ("frozenlake", "sokoban", "hotpotqa") for kind in ("", "-grpo")}
    assert promised | {f"guide/{task}" for task in ("textworld", "alfworld", "swe")} <= set(recipe_names())


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.lerning_rate=1", "Did you mean train.learning_rate?"),
        ("trian.steps=1", "Did you mean train?"),
        ("group_size=2", "Did you mean rollout.group_size?"),
        ("train.steps=0", "train.steps must be at least 1"),
        ("train.steps=2.5", "train.steps must be a whole number"),
        ("train.steps=true", "train.steps must be a whole number"),
        ("train.learning_rate=.nan", "train.learning_rate must be a number"),
        ("train.zero_stage=4", "train.zero_stage must be auto or none or 0"),
        ("train=3", "train must be a mapping"),
        ("rollout.temperature=0", "rollout.temperature must be above 0"),
        ("rollout.top_p=0.9", "softmax(logits / temperature)"),
        ("rollout.repetition_penalty=1.1", "softmax(logits / temperature)"),
        ("algorithm.estimator=dpo", "algorithm.estimator must be grpo or"),
        ("seed=${nowhere}", "seed"),
        ("run.trackers=[mlflow]", "run.trackers"),
        ("steps", "Expected key=value"),
        ("seed=[1", "must be YAML"),
        ("algorithm.prompts=absent.txt", "algorithm.prompts: no such file"),
        ("sampler.url=http://me:secret@127.0.0.1:1", "VLLM_API_KEY"),
        ("algorithm.repair=min", "nothing to repair"),
        ("algorithm={name: rl, weights: {first: 0}}", "nothing would be trained"),
        ("sft={steps: 1, demonstrations: 10, budget: 100}", "leaves no task"),
        ("train={updates_per_step: 3, minibatches: 2}", "multiple of"),
    ],
)
def test_a_wrong_setting_is_refused_by_name(override, message):
    with pytest.raises(erl.InputError) as refusal:
        made.config(override)
    assert message in str(refusal.value)


def test_groups_of_one_are_refused_where_nothing_could_be_learned_and_warned_of_elsewhere():
    with pytest.raises(erl.InputError, match="every advantage is 0"):
        made.config("algorithm.name=rl", "rollout.group_size=1")
    assert "no other episode" in next(config_warnings(made.config("rollout.group_size=1")))
    assert not list(config_warnings(made.config("rollout.group_size=1", "algorithm.estimator=ppo")))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seed: 1\n  train: 2\n", "line 2"),
        ("- 1\n", "expected a mapping"),
        ("seed: 1\nseed: 2\n", "duplicate"),
        ("base: mine.yaml", "back to itself"),
    ],
)
def test_a_bad_file_is_named(text, message, tmp_path):
    (tmp_path / "mine.yaml").write_text(text)
    with pytest.raises(erl.InputError, match=f"mine.yaml.*{message}"):
        erl.load_config(tmp_path / "mine.yaml")


def test_a_file_builds_on_a_recipe_and_overrides_come_last(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.yaml").write_text("base: demo\ntrain: {steps: 7, learning_rate: 1e-4}\n")
    config = erl.load_config("mine.yaml", {"train.steps": 9})
    assert (config.env.name, config.train.steps, config.train.learning_rate) == ("paint", 9, 1e-4)
    assert config.run.dir == str(tmp_path / "runs" / "mine")


def test_no_recipe_is_the_demo_unless_an_environment_is_named():
    assert erl.load_config().model.name == "demo"
    assert erl.load_config(None, ["env.name=sokoban"]).rollout.max_turn_tokens == 256
    assert erl.load_config("demo", ["algorithm.name=rl"]).run.dir.endswith("runs/demo-rl")
    assert erl.load_config("demo", ["env.name=sokoban"]).env.options == {}


@pytest.mark.parametrize("own", ["model.name=mine/model", "env.train=a.csv", "env.eval=a.csv", "sft.data=a.csv"])
def test_a_model_or_data_of_ones_own_gets_the_demos_settings_only_by_name(own, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.csv").touch()
    settings = [own, "sft={steps: 1, demonstrations: 1}"]
    config = erl.load_config(None, settings)
    assert config == erl.load_config(None, [*settings, "env.name=frozenlake"])
    assert erl.load_config("demo", settings).train.learning_rate == 1e-3
    for job in (erl.evaluate, erl.train) if own.startswith("env.") else (erl.evaluate,):
        with pytest.raises(erl.InputError, match=r"Set env\.name, or name a recipe"):
            job(config)


def test_a_users_deepspeed_file_is_laid_over_ours_but_cannot_change_the_gradient(tmp_path):
    (tmp_path / "ds.json").write_text(
        '{"bf16": {"enabled": true}, "train_batch_size": "auto", "gradient_accumulation_steps": 8,'
        ' "zero_optimization": {"stage": 2, "overlap_comm": true, "reduce_bucket_size": "auto"}}'
    )
    train = made.config(f"train.deepspeed_config={tmp_path}/ds.json").train
    settings = deepspeed_settings(train, 2, 1000, 1000)
    assert (
        settings["gradient_accumulation_steps"],
        "bf16" in settings,
        settings["zero_optimization"]["overlap_comm"],
    ) == (1, False, True)
    assert len(user_settings(train)[1]) == 2
    with pytest.raises(erl.InputError, match=r"train\.zero_stage is 3"):
        user_settings(dataclasses.replace(train, zero_stage=3))


@pytest.mark.parametrize(("stage", "problem"), [('"2"', 'not "2"'), ("null", "not null")])
def test_a_wrong_stage_in_a_deepspeed_file_is_named(stage, problem, tmp_path):
    (tmp_path / "ds.json").write_text(f'{{"zero_optimization": {{"stage": {stage}}}}}')
    with pytest.raises(erl.InputError, match=f"ds.json: zero_optimization.stage .*{problem}"):
        user_settings(made.config(f"train.deepspeed_config={tmp_path}/ds.json").train)


def test_the_files_that_swe_names_are_found_from_any_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config = erl.load_config("swe", {"env.options.judge": "judge.py:score", "env.options.repositories": "clones"})
    assert config.env.options["judge"] == f"{tmp_path}/judge.py:score"
    assert config.env.options["repositories"] == f"{tmp_path}/clones"


def test_criteria_that_speak_of_a_file_are_not_taken_for_code(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    judged = {"function": "judge", "criteria": "It explains main.py: the entry point."}
    rewards = {"clear": judged, "short": {"function": "mine.py:short"}}
    config = erl.load_config(None, {"env.name": "table", "env.options.rewards": rewards})
    assert config.env.options["rewards"] == {"clear": judged, "short": {"function": f"{tmp_path}/mine.py:short"}}


def test_a_folder_named_demo_does_not_hide_the_demos_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "demo" / "model").mkdir(parents=True)
    (tmp_path / "demo" / "run.json").write_text("{}")
    assert locate_model(erl.load_config().model.name) == "demo"
    assert locate_model(erl.load_config(None, ["model.name=./demo"]).model.name) == str(tmp_path / "demo" / "model")


@pytest.mark.parametrize("depth", [40, 5000])
def test_deep_nesting_gives_a_message(depth, tmp_path):
    nested = "[" * depth + "]" * depth
    (tmp_path / "deep.yaml").write_text(f"env: {{options: {{a: {nested}}}}}")
    for arguments in ((tmp_path / "deep.yaml",), ("demo", [f"env.options.a={nested}"])):
        with pytest.raises(erl.InputError, match="nested too deeply"):
            erl.load_config(*arguments)
