"""Where downloads, generated games, indexes and the demo's model are kept between runs."""

import contextlib
import os
from collections.abc import Callable
from pathlib import Path

from erl.errors import InputError
from erl.system.files import begin_folder, publish_folder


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
