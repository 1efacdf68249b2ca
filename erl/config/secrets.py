"""Keeps credentials out of what is stored or shown of a config."""

import os
import re
from typing import Any

from erl.errors import InputError

HIDDEN = "(hidden)"

_SECRET_NAME = re.compile(r"(^|[._-])(api_?key|(access|secret)_key|(?<!os_)token|secret|password|authorization)$", re.I)
_URL_CREDENTIALS = re.compile(r"(?<=://)[^/\s]*@")


def without_secrets(value: Any, name: str = "") -> Any:
    """Plain data with credentials hidden: those under a telling name, in a URL, or from a variable such as HF_TOKEN."""
    if isinstance(value, dict):
        return {key: without_secrets(item, str(key)) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [without_secrets(item, name) for item in value]
    if not isinstance(value, str):
        return value
    for variable in os.environ:
        if _SECRET_NAME.search(variable) and len(secret := os.environ[variable]) >= 12:
            value = value.replace(secret, HIDDEN)
    return HIDDEN if _SECRET_NAME.search(name) else _URL_CREDENTIALS.sub("", value)


def refuse_hidden(value: Any, key: str) -> None:
    """A stored config has a word in place of each credential, and nothing may be handed that word as if it were one."""
    if isinstance(value, dict):
        for name, item in value.items():
            refuse_hidden(item, f"{key}.{name}")
    elif isinstance(value, list | tuple):
        for item in value:
            refuse_hidden(item, key)
    elif isinstance(value, str) and HIDDEN in value:
        raise InputError(
            f"{key} holds {HIDDEN}, which a run folder stores in place of a credential. Give it again: {key}=..."
        )
