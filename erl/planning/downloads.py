"""Fetches data sets from their makers. A file gets its final name only once it is whole."""

from __future__ import annotations

import bz2
import contextlib
import json
import logging
import os
import shutil
import stat
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path, PurePosixPath
from urllib.parse import urlsplit

from erl.envs.hotpotqa.files import DOWNLOADED, question_data, question_rows
from erl.errors import InputError, RunError
from erl.system.cache import cache_folder

log = logging.getLogger(__name__)

_ALFWORLD = "https://github.com/alfworld/alfworld/releases/download"
ADDRESSES = {
    "hotpotqa": [f"http://curtis.ml.cmu.edu/datasets/hotpot/{name}" for name in DOWNLOADED.values()],
    "hotpotqa-wikipedia": [
        "https://nlp.stanford.edu/projects/hotpotqa/enwiki-20171001-pages-meta-current-withlinks-abstracts.tar.bz2"
    ],
    "alfworld": [
        f"{_ALFWORLD}/0.2.2/json_2.1.1_json.zip",
        f"{_ALFWORLD}/0.2.2/json_2.1.1_pddl.zip",
        f"{_ALFWORLD}/0.4.0/json_2.1.2_tw-pddl.zip",
    ],
}
WIKIPEDIA = "wikipedia.jsonl"
MAX_BYTES = 16 << 30  # of one download, and of what it unpacks to
_TIMEOUT = 60.0  # seconds without a byte


def default_folder(name: str) -> Path:
    if name == "alfworld":
        return Path(os.environ.get("ALFWORLD_DATA") or cache_folder() / "alfworld").expanduser()
    return cache_folder() / "hotpotqa"


def download(name: str, folder: Path, mirror: str | None = None) -> None:
    """Put a data set in `folder`, skipping what is there. A `mirror` serves the same file names from one address."""
    if mirror is not None and not mirror.startswith(("http://", "https://")):
        raise InputError("--mirror must look like https://HOST/FOLDER.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for address in ADDRESSES[name]:
            file_name = address.rpartition("/")[2]
            result_name, finish = _plan(file_name)
            if (folder / result_name).exists():
                log.info(f"{file_name} is already in {folder}.")
                continue
            with tempfile.TemporaryDirectory(prefix=".partial-", dir=folder) as scratch:
                fetched = Path(scratch) / file_name
                _fetch(f"{mirror.rstrip('/')}/{file_name}" if mirror else address, fetched)
                with _as_damage(file_name):
                    finish(fetched, folder / result_name)
    except OSError as error:
        raise InputError(f"Cannot write to {folder}: {error.strerror or error}. Name another folder.") from error


def _plan(file_name: str) -> tuple[str, Callable[[Path, Path], None]]:
    """The file whose presence means done, and what makes it from the download."""
    if file_name.endswith(".zip"):
        return f".{file_name}.unpacked", _unzip
    return (WIKIPEDIA, _gather_abstracts) if file_name.endswith(".tar.bz2") else (file_name, _keep_questions)


def _fetch(url: str, target: Path) -> None:
    import httpx
    from rich.console import Console
    from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn, TransferSpeedColumn

    columns = (BarColumn(), DownloadColumn(), TransferSpeedColumn(), TimeRemainingColumn())
    try:
        address = urlsplit(url)
        log.info(f"Downloading {target.name} from {address.hostname}")
        local = address.hostname in ("localhost", "127.0.0.1", "::1")  # a proxy cannot reach these
        with httpx.stream("GET", url, follow_redirects=True, timeout=_TIMEOUT, trust_env=not local) as reply:
            if not reply.is_success:
                raise _unavailable(target.name, f"status {reply.status_code}")
            with Progress(*columns, console=Console(stderr=True)) as progress, target.open("wb") as file:
                bar = progress.add_task("", total=int(reply.headers.get("content-length", 0)) or None)
                for block in reply.iter_bytes(1 << 18):
                    file.write(block)
                    progress.update(bar, completed=reply.num_bytes_downloaded)
                    if file.tell() > MAX_BYTES:
                        raise _unavailable(target.name, f"it is over {MAX_BYTES:,} bytes")
    except (httpx.InvalidURL, ValueError) as error:
        raise InputError(f"--mirror must look like https://HOST/FOLDER: {error}") from error
    except httpx.HTTPError as error:
        raise _unavailable(target.name, f"{type(error).__name__}: {error}") from error


def _unavailable(file_name: str, reason: str) -> RunError:
    return RunError(f"Cannot download {file_name} ({reason}). Try again, or name another source with --mirror.")


@contextlib.contextmanager
def _as_damage(file_name: str) -> Iterator[None]:
    try:
        yield
    except (InputError, zipfile.BadZipFile, tarfile.TarError, zlib.error, EOFError, ValueError, KeyError) as error:
        raise _unavailable(file_name, f"what came is not that file: {error}") from error


def _keep_questions(fetched: Path, result: Path) -> None:
    for row in question_rows(fetched):  # a server may answer with a web page and status 200
        question_data(row)
    fetched.rename(result)


def _unzip(fetched: Path, marker: Path) -> None:
    """Unpack beside `marker`. Files that exist are kept."""
    folder, staging = marker.parent, fetched.with_name("unpacked")
    with zipfile.ZipFile(fetched) as archive:
        members = [member for member in archive.infolist() if not member.is_dir()]
        for member in members:
            name = PurePosixPath(member.filename.replace("\\", "/"))
            if name.is_absolute() or ".." in name.parts or stat.S_ISLNK(member.external_attr >> 16):
                raise ValueError(f"{member.filename!r} is a link, or lies outside the folder")
        size = sum(member.file_size for member in members)
        if size > MAX_BYTES:
            raise ValueError(f"it unpacks to {size:,} bytes")
        if size > shutil.disk_usage(folder).free:
            raise OSError(f"{fetched.name} needs {size >> 20:,} MiB of free space")
        log.info(f"Unpacking {len(members):,} files")
        unpacked = [Path(archive.extract(member, staging)) for member in members]
    for file in unpacked:
        if not os.path.lexists(target := folder / file.relative_to(staging)):
            target.parent.mkdir(parents=True, exist_ok=True)
            file.rename(target)
    marker.touch()


def _gather_abstracts(fetched: Path, result: Path) -> None:
    """The archive holds thousands of compressed JSON Lines files. No name in it is ever used as a path."""
    log.info(f"Gathering the passages into {result.name}")
    gathered = fetched.with_name(result.name)
    with tarfile.open(fetched, "r|bz2") as archive, gathered.open("w", encoding="utf-8") as file:
        size = 0
        for member in archive:
            if not (member.isfile() and member.name.endswith(".bz2") and (part := archive.extractfile(member))):
                continue
            with bz2.open(part) as lines:
                while line := lines.readline(1 << 24):
                    page = json.loads(line)
                    if text := "".join(page["text"]).strip():
                        size += file.write(json.dumps({"title": page["title"], "text": text}) + "\n")
                    if size > MAX_BYTES:
                        raise ValueError(f"it unpacks to over {MAX_BYTES:,} bytes")
    if not size:
        raise ValueError("it holds no passages")
    gathered.rename(result)
