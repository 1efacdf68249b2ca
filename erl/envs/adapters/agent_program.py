"""What a user's agent is given, and how it can end."""

from __future__ import annotations

import os
from dataclasses import dataclass, field

HOST = "127.0.0.1"
MAX_CHARACTERS = 50_000  # of each text that an agent returns


@dataclass(frozen=True)
class Llm:
    """How to reach the policy during one attempt."""

    base_url: str
    api_key: str = field(repr=False)
    model: str


@dataclass(frozen=True)
class Crash:
    """The agent raised, or exited with a failure."""

    kind: str  # the exception's class, or the status
    reason: str


def bypass_proxies() -> None:
    """HTTP clients send even loopback requests to the proxy that the environment names, unless told not to."""
    hosts = os.environ.get("no_proxy") or os.environ.get("NO_PROXY") or ""
    if hosts != "*" and HOST not in hosts.split(","):
        hosts = f"{hosts},{HOST}".lstrip(",")
    os.environ.update(no_proxy=hosts, NO_PROXY=hosts)
