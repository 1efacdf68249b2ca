"""We delete only what we made. Each folder of weights has a listing of the files that we put in it."""

from __future__ import annotations

import contextlib
import itertools
import logging
import os
import zlib
from collections.abc import Collection
from pathlib import Path

from erl.system.progress import report_progress

log = logging.getLogger(__name__)

Listing = dict[str, dict[str, int]]  # a size and a checksum, by each file's path within the folder

WEIGHTS = (".safetensors", ".safetensors.index.json")


def file_names(folder: Path) -> list[str]:
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if not path.is_dir())


def checksum(path: Path) -> dict[str, int]:
    crc = 0
    with path.open("rb") as file:
        while block := file.read(1 << 22):
            crc = zlib.crc32(block, crc)
        return {"bytes": file.tell(), "crc32": crc}


def is_as_written(folder: Path, name: str, listing: Listing) -> bool:
    if name not in listing or not (folder / name).is_file():
        return False
    report_progress("checking the weights")
    return checksum(folder / name) == listing[name]


def make_room(folder: Path, ours: Listing, coming: Collection[str]) -> None:
    """Delete our files, so that those `coming` can take their place. The user's stay where they are.

    If one of theirs is in the way, or is weights that a loader might read with ours, the whole folder is set aside.
    """
    if not os.path.lexists(folder):
        return
    if folder.is_symlink() or not folder.is_dir() or _is_contested(folder, ours, coming):
        aside = set_aside(folder, "kept")
        log.warning(f"{folder} is not as erl wrote it, so it is not overwritten. Moved it to {aside.name}.")
    else:
        remove_ours(folder, ours)


def _is_contested(folder: Path, ours: Listing, coming: Collection[str]) -> bool:
    def is_needed(name: str) -> bool:
        return name in ours or name in coming or (name.endswith(WEIGHTS) and "/" not in name)

    return any(is_needed(name) and not is_as_written(folder, name, ours) for name in file_names(folder))


def remove_ours(folder: Path, ours: Collection[str]) -> None:
    """Delete these files in their order, and each folder that this leaves empty."""
    present = set(file_names(folder))  # a listing is read from disk, and must not reach outside its folder
    for name in ours:
        if name in present:
            (folder / name).unlink()
            with contextlib.suppress(OSError):
                (folder / name).parent.rmdir()
    with contextlib.suppress(OSError):
        folder.rmdir()


def set_aside(path: Path, reason: str) -> Path:
    """Rename it to NAME.reason, or NAME.reason-2 and so on if that is taken."""
    suffixes = itertools.chain([reason], (f"{reason}-{number}" for number in itertools.count(2)))
    names = (path.with_name(f"{path.name}.{suffix}") for suffix in suffixes)
    return path.rename(next(name for name in names if not os.path.lexists(name)))
