"""Writing so that a crash or a full disk leaves the old state or the new, and the cache that is written so."""

from __future__ import annotations

import contextlib
import os
import shutil
from collections.abc import Callable
from pathlib import Path

from erl.errors import InputError

PARTIAL = ".erl.partial"  # ends the name of all that is half-written, and of nothing that a user would make


def write_atomically(path: Path, content: str | bytes) -> None:
    partial = path.with_name(f"{path.name}.{os.getpid()}{PARTIAL}")  # another process may be writing it too
    try:
        partial.write_bytes(content.encode() if isinstance(content, str) else content)
        flush(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def begin_folder(final: Path) -> Path:
    """An empty folder to fill, and then to pass to `publish_folder`."""
    partial = final.with_name(final.name + PARTIAL)
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    return partial


def publish_folder(partial: Path, final: Path) -> None:
    """Give a filled folder its name. If `final` exists, the files join those that it holds."""
    for path in (*partial.iterdir(), partial):
        flush(path)
    _move(partial, final)
    flush(final)
    flush(final.parent)


def _move(source: Path, target: Path) -> None:
    if source.is_dir() and target.is_dir():
        for path in sorted(source.iterdir()):
            _move(path, target / path.name)
        source.rmdir()
    else:
        source.rename(target)


def flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def require_utf8(key: str, path: str) -> None:
    """Neither YAML nor the libraries that read and write weights take any other name."""
    try:
        path.encode()
    except UnicodeEncodeError:
        raise InputError(
            f"{key}: {path} is not UTF-8 to Python. Rename it, or if its name is UTF-8, set PYTHONUTF8=1."
        ) from None


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "erl"
    return Path(os.environ.get("ERL_CACHE") or default).expanduser().absolute()


def build_once(folder: Path, build: Callable[[Path], None]) -> Path:
    """Have `build` fill an empty folder that then becomes `folder`, unless it exists. Safe among processes."""
    from filelock import FileLock

    with contextlib.ExitStack() as stack:
        try:
            if folder.exists():
                return folder
            folder.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(folder.with_name(f".{folder.name}.lock")))
            if folder.exists():
                return folder
            partial = begin_folder(folder)
        except OSError as error:
            raise InputError(
                f"Cannot write {folder} in the cache: {error.strerror}. Set ERL_CACHE to another folder."
            ) from error
        build(partial)
        publish_folder(partial, folder)
    return folder
