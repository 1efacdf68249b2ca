"""Builds a game's suite and plays it without a pool."""

import contextlib

from erl.config.load import load_config
from erl.envs.catalog import open_suites


def suite_of(name, seed=0, train=None, eval=None, **options):
    overrides = {"env.name": name, "env.train": train, "env.eval": eval, "env.options": options}
    return open_suites(load_config(None, overrides).env, seed)[name]


def play(suite, data, replies=None):
    """The start and the steps that the replies give; by default the expert's."""
    with contextlib.closing(suite.make()) as env:
        start = env.reset(data)
        return start, [env.step(text) for text in (env.expert() if replies is None else replies)]
