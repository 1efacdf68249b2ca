"""A recipe or file, and overrides, become a checked Config."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from erl.config.changes import differences
from erl.config.checks import check_config, is_allowed
from erl.config.corrections import CONCESSIONS, EARLIER_FORMS
from erl.config.fields import UnknownKey, build, leaves
from erl.config.paths import with_absolute_paths
from erl.config.schema import Config
from erl.errors import InputError, suggest
from erl.system.nesting import deeper_than
from erl.system.secrets import note_secrets_in, without_secrets
from erl.system.text import read_text

Tree = dict[str, Any]

_PACKAGE = Path(__file__).resolve().parent.parent
RECIPES = _PACKAGE / "recipes" if (_PACKAGE / "recipes").is_dir() else _PACKAGE.parent / "configs"  # wheel or checkout

_MAX_DEPTH = 32
_TOO_DEEP = f"lists and mappings are nested too deeply. The limit is {_MAX_DEPTH} levels."
_NOT_IN_TRAINING = ("top_p", "top_k", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty")


def load_config(
    recipe: str | os.PathLike[str] | None = None, overrides: Iterable[str] | Mapping[str, Any] | None = None
) -> Config:
    """The config of a recipe or YAML file, with overrides: `key=value` strings, or a mapping of dotted keys.

    With no recipe it is `demo`, unless the overrides name an environment; then they apply to the defaults.
    Relative paths are taken from the current folder, and made absolute.
    """
    changes = _parse_overrides(overrides or ())
    if recipe is None and not {"name", "mix"} & set(_section(changes, "env")):
        recipe = "demo"
    base, name = ({}, "run") if recipe is None else _read_recipe(os.fspath(recipe))
    algorithm = _section(changes, "algorithm").get("name")
    if algorithm not in (None, _section(base, "algorithm").get("name", "erl")):
        name += f"-{algorithm}"  # a baseline does not land in the folder of the run that it is compared with

    def configured(recipe_tree: Tree) -> Config:
        tree = _merge(_merge({"run": {"dir": f"runs/{name}"}}, recipe_tree), changes)
        return with_absolute_paths(_build(_resolve(tree)))

    config = configured(base)
    earlier = base if recipe is None else _read_recipe(os.fspath(recipe), forms=EARLIER_FORMS)[0]
    if earlier != base:
        conceding = [configured(_deep_merge(base, concession)) for concession in CONCESSIONS]
        config = _began_its_run(configured(earlier)) or next(filter(is_allowed, [config, *conceding]), config)
    check_config(config)
    return config


def _began_its_run(config: Config) -> Config | None:
    """`config`, if `run.dir` holds a run with its settings."""
    stored = Path(config.run.dir) / "config.yaml"
    is_run = stored.is_file() and stored.with_name("run.json").is_file()
    return config if is_run and not differences(read_stored_config(stored), config) else None


def recipe_names() -> list[str]:
    return sorted(str(path.relative_to(RECIPES).with_suffix("")) for path in RECIPES.rglob("*.yaml"))


def to_yaml(config: Config) -> str:
    """Text that `read_stored_config` reads back as the same config, credentials aside."""
    return OmegaConf.to_yaml(OmegaConf.create(without_secrets(dataclasses.asdict(config), marked=True)))


def read_stored_config(path: Path, overrides: Iterable[str] = ()) -> Config:
    """A run folder's config. Nothing in it is interpolated, and the files that it names need not exist any more."""
    return with_absolute_paths(_build(_merge(read_yaml(path), _resolve(_parse_overrides(overrides)))))


def _resolve(tree: Tree) -> Any:
    if deeper_than(tree, _MAX_DEPTH):
        raise InputError(f"The config's {_TOO_DEEP}")
    try:
        return OmegaConf.to_container(OmegaConf.create(tree), resolve=True)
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


def _read_recipe(recipe: str, within: tuple[Path, ...] = (), forms: Mapping[str, str] = {}) -> tuple[Tree, str]:
    """A recipe's keys, over those of the recipe that its `base` key names; and its name. `forms` stand in for some."""
    if recipe in recipe_names():
        path, name = RECIPES / f"{forms.get(recipe, recipe)}.yaml", recipe
    else:
        path = (within[-1].parent if within else Path()) / Path(recipe).expanduser()
        name = path.stem
        if not path.is_file():
            raise InputError(f"{recipe} is neither a recipe nor a file. {suggest(recipe, recipe_names())}")
    if path.resolve() in within:
        raise InputError(f"{path}: its `base` leads back to itself.")
    tree = read_yaml(path)
    if (base := tree.pop("base", None)) is not None:
        tree = _merge(_read_recipe(str(base), (*within, path.resolve()), forms)[0], tree)
    return tree, name


def read_yaml(path: Path) -> Tree:
    """A YAML file that holds a mapping."""
    try:
        text = read_text(path)
        if _nests_too_deeply(text):
            raise InputError(f"{path}: {_TOO_DEEP}")
        if not isinstance(yaml.compose(text), yaml.MappingNode):
            raise InputError(f"{path}: expected a mapping of keys to values.")
        tree: Any = OmegaConf.to_container(OmegaConf.create(text))
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        advice = ". Use plain spaces, not tabs or no-break spaces." if {"\t", "\xa0"} & set(text) else ""
        raise InputError(f"{path}, line {line}: {error.problem}{advice}") from error
    except (yaml.YAMLError, OmegaConfBaseException) as error:
        raise InputError(f"{path}: {str(error).splitlines()[0]}") from error
    except RecursionError:  # through aliases
        raise InputError(f"{path}: {_TOO_DEEP}") from None
    return tree


def _nests_too_deeply(text: str) -> bool:
    """From the parser's events, which need no recursion."""
    depth = 0
    for event in yaml.parse(text):
        if isinstance(event, yaml.CollectionStartEvent):
            depth += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            depth -= 1
        if depth > _MAX_DEPTH:
            return True
    return False


def _parse_overrides(overrides: Iterable[str] | Mapping[str, Any]) -> Tree:
    tree: Tree = {}
    if isinstance(overrides, Mapping):
        for key, value in overrides.items():
            for part in reversed(key.split(".")):
                value = {part: os.fspath(value) if isinstance(value, os.PathLike) else value}
            tree = _deep_merge(tree, value)
        return tree
    for override in [overrides] if isinstance(overrides, str) else overrides:
        if "=" not in override.strip("=") and not override.endswith("="):
            raise InputError(f"Expected key=value, not {override!r}.")
        key, _, value = override.partition("=")
        try:
            if _nests_too_deeply(value):
                raise InputError(f"{key:.80}: {_TOO_DEEP}")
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
    if (
        "name" in old and new.get("name", old["name"]) != old["name"]
    ):  # one environment's options mean nothing to another
        base = {**base, "env": {key: value for key, value in old.items() if key != "options"}}
    return _deep_merge(base, changes)


def _deep_merge(base: Any, changes: Any) -> Any:
    if isinstance(base, dict) and isinstance(changes, dict):
        return base | {key: _deep_merge(base.get(key), value) for key, value in changes.items()}
    return changes
