"""Prints docs/configuration.md from the schema. `make docs` writes it, and a test holds it current."""

import dataclasses
import importlib
import json
import typing

from erl.config.fields import describe
from erl.config.schema import Config
from erl.envs.catalog import BUILT_IN

INTRODUCTION = """\
# Configuration

<!-- Generated from erl/config/schema.py by `make docs`. -->

A run is described by settings such as `train.steps`, each with a default. This page lists them all.
A command takes a recipe or a YAML file, then `key=value` overrides, whose values are YAML. An unknown key or an
impossible value is refused before a model loads. `erl-train ... --dry-run` prints the result.

```yaml
# mine.yaml, for: erl-train mine.yaml train.steps=20 'rollout={group_size: 8, temperature: 1}'
base: paper/sokoban            # a recipe, or a file beside this one
model: {name: allenai/Olmo-3-7B-Instruct}
run: {dir: "runs/olmo-${seed}"}  # OmegaConf interpolation
```

- With no recipe, `demo` is used, unless the overrides name an environment, a model or data: then they apply
  to the defaults below. Task files and `erl-eval` then need `env.name`, and SFT on chats evaluates nothing without it.
- Relative paths are taken from the current folder.
- `run.dir` defaults to `runs/RECIPE`, or `runs/run` with none. It ends in `-rl` or `-sft` when an override
  changes `algorithm.name`.
- Changing `env.name` drops the recipe's `env.options`.
- A run [resumes](run-folder.md#stopping-and-resuming) with the settings that it stored, for every key that the
  overrides and your files leave unsaid. Keys marked * may change, and so may all of `eval` and `run`."""


def table(title, instance, prefix):
    print(f"\n## {title}\n\n| key | default | takes | meaning |\n|---|---|---|---|")
    rows(instance, prefix)


def rows(instance, prefix):
    hints = typing.get_type_hints(type(instance))
    for field in dataclasses.fields(instance):
        value = getattr(instance, field.name)
        if dataclasses.is_dataclass(value):
            if prefix:
                rows(value, f"{prefix}{field.name}.")
            continue
        bounds = [f"{kind.replace('_', ' ')} {bound}" for kind, bound in field.metadata["bounds"].items()]
        default = value if isinstance(value, str) and value else json.dumps(value)
        cells = [f"`{prefix}{field.name}`{' *' * field.metadata['free']}", f"`{default}`"]
        cells += [", ".join([describe(hints[field.name]), *bounds]), field.metadata["doc"]]
        print(f"| {' | '.join(cell.replace('|', '&#124;') for cell in cells)} |")


def main():
    print(INTRODUCTION)
    table("Top level", config := Config(), "")
    for field in dataclasses.fields(config):
        if dataclasses.is_dataclass(section := getattr(config, field.name)):
            table(f"`{field.name}`", section, f"{field.name}.")
    for name, place in BUILT_IN.items():
        module, _, suite = place.partition(":")
        table(f"`env.options` of `{name}`", getattr(importlib.import_module(module), suite).options_type(), "")


if __name__ == "__main__":
    main()
