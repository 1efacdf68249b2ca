"""The addresses of servers that a config names."""

from urllib.parse import urlsplit

from erl.errors import InputError


def is_local(url: str) -> bool:
    """Whether the server is on this machine, where a proxy cannot reach it."""
    return urlsplit(url).hostname in ("localhost", "127.0.0.1", "::1")


def check_url(url: str, key: str, example: str, schemes: tuple[str, ...] = ("http", "https")) -> None:
    try:
        address = urlsplit(url)
        valid = address.scheme in schemes and address.hostname and address.port != 0 and url.isprintable()
    except ValueError:
        valid = False
    if not valid:
        raise InputError(f"{key} must look like {example}.")
    if address.username or address.password or address.query:
        raise InputError(f"{key} is written to the run folder, so it must hold no password or key.")
