"""The addresses of servers that a config names."""

import ipaddress
from urllib.parse import urlsplit

from erl.errors import InputError

_WEB = ("http", "https")


def is_local(url: str) -> bool:
    """Whether the server is on this machine, where a proxy cannot reach it."""
    host = (urlsplit(url).hostname or "").removesuffix(".")
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost" or host.endswith(".localhost")
    address = getattr(address, "ipv4_mapped", None) or address
    return address.is_loopback or address.is_unspecified  # servers print 0.0.0.0 as their address


def is_url(url: str, schemes: tuple[str, ...] = _WEB) -> bool:
    try:
        address = urlsplit(url)
        return address.scheme in schemes and bool(address.hostname) and address.port != 0 and url.isprintable()
    except ValueError:
        return False


def check_url(url: str, key: str, example: str, schemes: tuple[str, ...] = _WEB, way_out: str = "") -> None:
    """`way_out` says where a key belongs instead."""
    if not is_url(url, schemes):
        raise InputError(f"{key} must look like {example}.")
    address = urlsplit(url)
    if address.username or address.password or address.query:
        raise InputError(f"{key} is written to the run folder, so it must hold no password or key. {way_out}".strip())
