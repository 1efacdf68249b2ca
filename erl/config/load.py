"""A recipe or file, and overrides, become a checked Config."""

from __future__ import annotations

import dataclasses
import functools
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException, UnsupportedValueType

from erl.config.changes import Tree, changed_keys, with_stored
from erl.config.checks import check_config
from erl.config.fields import UnknownKey, build, leaves
from erl.config.objects import as_setting, map_given, with_given, with_objects_for_classes
from erl.config.paths import with_absolute_paths
from erl.config.schema import DEMO_MODEL, Command, Config
from erl.errors import InputError, suggest
from erl.migrations import SETTINGS_BEFORE_THEIR_KEYS
from erl.system.given import is_lost
from erl.system.nesting import deeper_than
from erl.system.secrets import note_secrets_in, without_secrets
from erl.system.text import read_text

_PACKAGE = Path(__file__).resolve().parent.parent
RECIPES = _PACKAGE / "recipes" if (_PACKAGE / "recipes").is_dir() else _PACKAGE.parent / "configs"  # wheel or checkout

_MAX_DEPTH = 32
_TOO_DEEP = f"lists and mappings are nested too deeply. The limit is {_MAX_DEPTH} levels."
_NOT_IN_TRAINING = ("top_p", "top_k", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty")


class _Layer(NamedTuple):
    name: str
    keys: Tree
    is_recipe: bool  # and not a file of the user's


def load_config(
    recipe: str | os.PathLike[str] | None = None, overrides: Iterable[str] | Mapping[str, Any] | None = None
) -> Config:
    """The config of a recipe or YAML file, with overrides: `key=value` strings, or a mapping of dotted keys.

    With no recipe it is `demo`, unless the overrides name an environment, a model or data; then they apply to the
    defaults. Relative paths are taken from the current folder, and made absolute.

    A mapping may hold a list of dicts or a `datasets.Dataset` for a task file, and any callable for a `file.py:name`.
    """
    changes = _parse_overrides(overrides or ())
    has_env = recipe is not None or bool({"name", "mix"} & set(_section(changes, "env")))
    lacks_env = not has_env and _brings_model_or_data(changes)
    algorithm = _section(changes, "algorithm").get("name")
    if recipe is not None:
        layers = _read_layers(os.fspath(recipe))
    elif has_env or lacks_env:
        only_chats = lacks_env and algorithm == "sft" and "data" in _section(changes, "sft")  # nothing to evaluate on
        layers = [_Layer("run", {"eval": {"every": 0}} if only_chats else {}, is_recipe=True)]
    else:
        layers = _read_layers("demo")
    base = functools.reduce(_merge, [layer.keys for layer in layers])
    said = functools.reduce(_merge, [*(layer.keys for layer in layers if not layer.is_recipe), changes])
    named = [layer.name for layer in layers if layer.is_recipe and recipe is not None]
    # A baseline does not land in the folder of the run that it is compared with.
    suffix = "" if algorithm in (None, _section(base, "algorithm").get("name", "erl")) else f"-{algorithm}"

    def configured(folder: str) -> Config:
        tree = functools.reduce(_merge, [{"run": {"dir": f"runs/{folder}{suffix}"}}, base, changes])
        tree["env"] = with_objects_for_classes(tree.get("env"))
        config = with_absolute_paths(_build(_resolve(tree)))
        unsaid = _without(dataclasses.asdict(config), said)
        return dataclasses.replace(config, command=Command(named[-1] if named else None, unsaid, lacks_env))

    config = configured(layers[-1].name)
    if lacks_env and _fits_its_run(configured("demo")):  # where version 0.1 put such a run
        config = configured("demo")
    try:
        check_config(config)
    except InputError:
        if not _fits_its_run(config):  # else it is checked once it has the run's settings
            raise
    return config


def _brings_model_or_data(changes: Tree) -> bool:
    env = _section(changes, "env")
    has_data = env.get("train") or env.get("eval") or _section(changes, "sft").get("data")
    return bool(has_data) or _section(changes, "model").get("name", DEMO_MODEL) != DEMO_MODEL


def _fits_its_run(config: Config) -> bool:
    """Whether `run.dir` holds a run from which the command says nothing different."""
    path = Path(config.run.dir) / "config.yaml"
    if not (path.is_file() and path.with_name("run.json").is_file()):
        return False
    stored = read_stored_config(path)
    return not changed_keys(stored, with_stored(config, stored))


def _without(tree: Tree, said: Tree) -> Tree:
    rest = {}
    for key, value in tree.items():
        if key not in said:
            rest[key] = value
        elif isinstance(value, dict) and isinstance(said[key], dict):
            rest[key] = _without(value, said[key])
    return rest


def recipe_names() -> list[str]:
    return sorted(str(path.relative_to(RECIPES).with_suffix("")) for path in RECIPES.rglob("*.yaml"))


def to_yaml(config: Config) -> str:
    """Text that `read_stored_config` reads back as the same config, credentials aside."""
    settings = map_given(str, dataclasses.asdict(config))
    return OmegaConf.to_yaml(OmegaConf.create(without_secrets(settings, marked=True)))


def read_stored_config(path: Path, overrides: Iterable[str] = ()) -> Config:
    """A run folder's config. Nothing in it is interpolated, and the files that it names need not exist any more."""
    stored = _deep_merge(SETTINGS_BEFORE_THEIR_KEYS, read_yaml(path))
    return with_absolute_paths(_build(_merge(stored, _resolve(_parse_overrides(overrides)))))


def _resolve(tree: Tree) -> Any:
    if deeper_than(tree, _MAX_DEPTH):
        raise InputError(f"The config's {_TOO_DEEP}")
    try:
        return with_given(OmegaConf.to_container(OmegaConf.create(map_given(str, tree)), resolve=True), tree)
    except UnsupportedValueType as error:
        raise InputError(
            f"{error.full_key} cannot hold an object of the class {type(error.value).__name__}. A setting is plain "
            "data, a class or a function. To hand an object to your code, bind it with functools.partial."
        ) from error
    except OmegaConfBaseException as error:
        raise InputError(f"{error.full_key}: {str(error).splitlines()[0]}") from error


def _build(tree: Any) -> Config:
    note_secrets_in(tree)
    try:
        return build(Config, tree)
    except UnknownKey as error:
        section, _, name = error.key.rpartition(".")
        if section in ("rollout", "sampler") and name in _NOT_IN_TRAINING:
            raise InputError(
                f"{error.key} is not offered: training must draw from exactly softmax(logits / temperature), the "
                "distribution that the learner scores, or the gradient is biased. eval.top_p and eval.top_k exist."
            ) from None
        if elsewhere := [key for key, _, _ in leaves(Config()) if key.endswith(f".{name}")]:
            raise InputError(f"Unknown key {error.key}. Did you mean {' or '.join(elsewhere)}?") from None
        raise


def _read_layers(recipe: str, within: tuple[Path, ...] = ()) -> list[_Layer]:
    """A recipe or file, after those that its `base` key leads to."""
    is_recipe = recipe in recipe_names()
    if is_recipe:
        path = RECIPES / f"{recipe}.yaml"
    else:
        path = (within[-1].parent if within else Path()) / Path(recipe).expanduser()
        if not path.is_file():
            raise InputError(f"{recipe} is neither a recipe nor a file. {suggest(recipe, recipe_names())}")
    if path.resolve() in within:
        raise InputError(f"{path}: its `base` leads back to itself.")
    keys = read_yaml(path)
    base = keys.pop("base", None)
    beneath = [] if base is None else _read_layers(str(base), (*within, path.resolve()))
    return [*beneath, _Layer(recipe if is_recipe else path.stem, keys, is_recipe)]


def read_yaml(path: Path) -> Tree:
    """A YAML file that holds a mapping."""
    try:
        text = read_text(path)
        if not isinstance(yaml.compose(text), yaml.MappingNode):
            raise InputError(f"{path}: expected a mapping of keys to values.")
        tree: Any = OmegaConf.to_container(OmegaConf.create(text))
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        advice = ". Use plain spaces, not tabs or no-break spaces." if {"\t", "\xa0"} & set(text) else ""
        raise InputError(f"{path}, line {line}: {error.problem}{advice}") from error
    except (yaml.YAMLError, OmegaConfBaseException) as error:
        raise InputError(f"{path}: {str(error).splitlines()[0]}") from error
    except RecursionError:
        raise InputError(f"{path}: {_TOO_DEEP}") from None
    if deeper_than(tree, _MAX_DEPTH):
        raise InputError(f"{path}: {_TOO_DEEP}")
    return tree


def _parse_overrides(overrides: Iterable[str] | Mapping[str, Any]) -> Tree:
    tree: Tree = {}
    if isinstance(overrides, Mapping):
        for key, value in overrides.items():
            value = as_setting(value, key, _MAX_DEPTH)
            for part in reversed(key.split(".")):
                value = {part: value}
            tree = _deep_merge(tree, value)
        return tree
    for override in [overrides] if isinstance(overrides, str) else overrides:
        if "=" not in override.strip("=") and not override.endswith("="):
            raise InputError(f"Expected key=value, not {override!r}.")
        key, _, value = override.partition("=")
        try:
            yaml.compose(value)  # this raises RecursionError where OmegaConf's parser, in C, would overflow its stack
            change: Any = OmegaConf.to_container(OmegaConf.from_dotlist([override]))
        except (yaml.YAMLError, OmegaConfBaseException) as error:
            raise InputError(f"Cannot read {override!r}: the value must be YAML. Quote it if it is text.") from error
        except RecursionError:
            raise InputError(f"{key:.80}: {_TOO_DEEP}") from None
        tree = _deep_merge(tree, change)
    return tree


def _section(tree: Tree, name: str) -> Tree:
    section = tree.get(name)
    return section if isinstance(section, dict) else {}


def _merge(base: Tree, changes: Tree) -> Tree:
    old, new = _section(base, "env"), _section(changes, "env")
    is_another = "name" in old and new.get("name", old["name"]) != old["name"] and not is_lost(old["name"])
    if is_another:  # one environment's options mean nothing to another
        base = {**base, "env": {key: value for key, value in old.items() if key != "options"}}
    return _deep_merge(base, changes)


def _deep_merge(base: Any, changes: Any) -> Any:
    if isinstance(base, dict) and isinstance(changes, dict):
        return base | {key: _deep_merge(base.get(key), value) for key, value in changes.items()}
    return changes
