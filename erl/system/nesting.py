"""Lists and mappings within each other. Copying or storing them recurses, so their depth is checked on the way in."""

from collections.abc import Callable, Mapping
from typing import Any


def deeper_than(value: Any, limit: int) -> bool:
    """Whether more than `limit` lists and mappings lie one inside the other."""
    level = [value]
    for _ in range(limit + 1):
        containers = [item for item in level if isinstance(item, dict | list | tuple)]
        if not containers:
            return False
        level = [inner for item in containers for inner in (item.values() if isinstance(item, dict) else item)]
    return True


def map_text(change: Callable[[str], str], data: Any) -> Any:
    """Plain data with every text changed, at any depth and in keys too."""
    if isinstance(data, str):
        changed = change(data)
        return data if changed == data else changed  # an enum stays one
    if isinstance(data, Mapping):
        return {map_text(change, key): map_text(change, item) for key, item in data.items()}
    if isinstance(data, list | tuple) and not set(map(type, data)) <= {int, float}:  # ids are many
        return type(data)(map_text(change, item) for item in data)
    return data
