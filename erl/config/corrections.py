"""Recipes that have been corrected since a release. The commands and runs that used them still work."""

from __future__ import annotations

# Each one's earlier form, with which a run that it began goes on.
EARLIER_FORMS = {f"paper/{task}": f"paper/{task}-hard" for task in ("frozenlake", "sokoban", "hotpotqa")}

# What a correction set, and gives up where a command's own settings cannot go with it.
CONCESSIONS = (
    {"algorithm": {"lesson": "append"}},
    {"train": {"minibatches": 1}},
    {"algorithm": {"lesson": "append"}, "train": {"minibatches": 1}},
)
