"""Writing so that a crash or a full disk leaves the old state or the new, and nothing between."""

import os
import shutil
from pathlib import Path

PARTIAL = ".partial"


def write_atomically(path: Path, text: str) -> None:
    partial = path.with_name(f"{path.name}.{os.getpid()}{PARTIAL}")  # another process may be writing it too
    try:
        partial.write_text(text, encoding="utf-8")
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


def publish_folder(partial: Path) -> None:
    final = partial.with_name(partial.name.removesuffix(PARTIAL))
    for path in (*partial.iterdir(), partial):
        flush(path)
    discard_folder(final)
    partial.rename(final)
    flush(final.parent)


def discard_folder(folder: Path) -> None:
    """Delete a folder that is never seen half gone under its own name."""
    if folder.exists():
        doomed = folder.with_name(f"{folder.name}.old{PARTIAL}")
        shutil.rmtree(doomed, ignore_errors=True)
        shutil.rmtree(folder.rename(doomed), ignore_errors=True)


def flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
