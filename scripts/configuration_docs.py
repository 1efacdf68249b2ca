"""Prints docs/configuration.md from the schema. `make docs` writes it, and a test holds it current."""

import dataclasses
import importlib
import json
import typing
from pathlib import Path

from erl.config.fields import describe
from erl.config.schema import Config
from erl.envs.catalog import BUILT_IN

INTRODUCTION = Path(__file__).with_name("configuration_page.md")


def table(title, instance, prefix):
    print(f"\n### {title}\n\n| key | default | takes | meaning |\n|---|---|---|---|")
    rows(instance, prefix)


def rows(instance, prefix):
    hints = typing.get_type_hints(type(instance))
    for field in dataclasses.fields(instance):
        value = getattr(instance, field.name)
        if dataclasses.is_dataclass(value):
            if not isinstance(instance, Config):  # whose sections get tables of their own
                rows(value, f"{prefix}{field.name}.")
            continue
        bounds = [f"{kind.replace('_', ' ')} {bound}" for kind, bound in field.metadata["bounds"].items()]
        default = value if isinstance(value, str) and value else json.dumps(value)
        cells = [f"`{prefix}{field.name}`{' *' * field.metadata['free']}", f"`{default}`"]
        cells += [", ".join([describe(hints[field.name]), *bounds]), field.metadata["doc"]]
        print(f"| {' | '.join(cell.replace('|', '&#124;') for cell in cells)} |")


def main():
    print(INTRODUCTION.read_text(), end="")
    table("Top level", config := Config(), "")
    for field in dataclasses.fields(config):
        if dataclasses.is_dataclass(section := getattr(config, field.name)):
            table(f"`{field.name}`", section, f"{field.name}.")
    for name, place in BUILT_IN.items():
        module, _, suite = place.partition(":")
        table(f"`env.options` of `{name}`", getattr(importlib.import_module(module), suite).options_type(), "")


if __name__ == "__main__":
    main()
