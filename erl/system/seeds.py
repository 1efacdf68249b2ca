"""Seeds that are the same in every process and on every rank."""

import hashlib


def stable_seed(*parts: int | str) -> int:
    """A 63-bit hash of the parts that does not depend on PYTHONHASHSEED."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()) >> 1
