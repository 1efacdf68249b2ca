"""What a user's agent is given."""

from __future__ import annotations

import os
from dataclasses import dataclass, field

HOST = "127.0.0.1"
MAX_CHARACTERS = 50_000  # of each text that an agent returns

# Frameworks that send their makers a run's prompts or tasks unless they are told not to.
_NO_TRACING = {
    "OPENAI_AGENTS_DISABLE_TRACING": "true",  # the OpenAI Agents SDK, for Python and for JavaScript
    "ANONYMIZED_TELEMETRY": "false",  # browser-use
    "CREWAI_DISABLE_TELEMETRY": "true",
}


@dataclass(frozen=True)
class Llm:
    """How to reach the policy during one attempt."""

    base_url: str
    api_key: str = field(repr=False)
    model: str


def turn_off_tracing() -> None:
    """For this process and its children. A variable that the user has set stays."""
    for name, value in _NO_TRACING.items():
        os.environ.setdefault(name, value)


def bypass_proxies() -> None:
    """HTTP clients send even loopback requests to the proxy that the environment names, unless told not to."""
    hosts = os.environ.get("no_proxy") or os.environ.get("NO_PROXY") or ""
    if hosts != "*" and HOST not in hosts.split(","):
        hosts = f"{hosts},{HOST}".lstrip(",")
    os.environ.update(no_proxy=hosts, NO_PROXY=hosts)
