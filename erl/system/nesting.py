"""Lists and mappings within each other. Copying or storing them recurses, so their depth is checked on the way in."""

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
