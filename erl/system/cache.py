"""Where downloads, generated games, indexes and the demo's model are kept between runs."""

import contextlib
import fcntl
import os
from collections.abc import Callable, Iterator
from pathlib import Path

from erl.system.files import begin_folder, publish_folder


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "erl"
    return Path(os.environ.get("ERL_CACHE") or default).expanduser().absolute()


def build_once(folder: Path, build: Callable[[Path], None]) -> Path:
    """Have `build` fill an empty folder that then becomes `folder`, unless it exists. Safe among processes."""
    if not folder.exists():
        with _locked(folder.with_name(f".{folder.name}.lock")):
            if not folder.exists():
                partial = begin_folder(folder)
                build(partial)
                publish_folder(partial)
    return folder


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[None]:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield
