"""Fetches data sets, with pooch, and turns them into the files that the environments read.

Work is done beside the downloads, and a file gets its final name only once it is whole.
"""

from __future__ import annotations

import bz2
import contextlib
import functools
import json
import logging
import os
import shutil
import sqlite3
import stat
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import urlsplit

from erl.errors import InputError, RunError
from erl.system.addresses import is_local, is_url
from erl.system.files import cache_folder
from erl.system.progress import report_progress
from erl.tasks.files import Row, stream_rows

log = logging.getLogger(__name__)

DOWNLOADED = {"train": "hotpot_train_v1.1.json", "eval": "hotpot_dev_distractor_v1.json"}
BANKING77 = {"train": "train.csv", "eval": "test.csv"}
GEOQUERY = {"questions": "geography.json", "database": "geography-db.added-in-2020.sqlite"}
WIKIPEDIA = "wikipedia.jsonl"
MAX_BYTES = 16 << 30  # of one download, and of what it unpacks to

_ABSTRACTS = "enwiki-20171001-pages-meta-current-withlinks-abstracts.tar.bz2"
_HOTPOTQA = "{hub}/datasets/hotpotqa/hotpot_qa/resolve/1908d6afbbead072334abe2965f91bd2709910ab/distractor"
_ALFWORLD = "https://github.com/alfworld/alfworld/releases/download"
_BANKING77 = "https://raw.githubusercontent.com/PolyAI-LDN/task-specific-datasets/master/banking_data"
_TEXT2SQL = "https://raw.githubusercontent.com/jkkummerfeld/text2sql-data/master/data"
_TIMEOUT = 60.0  # seconds without a byte
_CHUNK = 1 << 18


@dataclass(frozen=True)
class Part:
    """What is fetched, or skipped, as one."""

    name: str  # of the file that a mirror serves
    checksums: dict[str, str]  # by address
    result: str  # the file whose presence means done
    finish: Callable[[list[Path], Path], None]  # makes the result from the downloads


def default_folder(name: str) -> Path:
    if name == "alfworld":
        return Path(os.environ.get("ALFWORLD_DATA") or cache_folder() / "alfworld").expanduser()
    return cache_folder() / name.removesuffix("-wikipedia")


def download(name: str, folder: Path, mirror: str | None = None) -> None:
    """Put a data set in `folder`, skipping what is there. A `mirror` serves each part's file from one address."""
    if mirror is not None and not is_url(mirror):
        raise InputError("--mirror must look like https://HOST/FOLDER.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for part in DATA_SETS[name]:
            if (folder / part.result).exists():
                log.info(f"{part.name} is already in {folder}.")
                continue
            with tempfile.TemporaryDirectory(prefix=".partial-", dir=folder) as scratch:
                fetched = [_fetch(url, checksum, Path(scratch)) for url, checksum in _sources(part, mirror).items()]
                with _as_damage(part.name):
                    part.finish(fetched, folder / part.result)
    except OSError as error:
        raise InputError(f"Cannot write to {folder}: {error.strerror or error}. Name another folder.") from error


def _sources(part: Part, mirror: str | None) -> dict[str, str | None]:
    """Checksums by address. A mirror's file may be a subset or packed anew, so only its form is checked."""
    if mirror is not None:
        return {f"{mirror.rstrip('/')}/{part.name}": None}
    from huggingface_hub.constants import ENDPOINT

    return {url.format(hub=ENDPOINT): checksum for url, checksum in part.checksums.items()}


def _fetch(url: str, checksum: str | None, folder: Path) -> Path:
    import pooch
    import requests

    name = url.rpartition("/")[2]
    host = urlsplit(url).hostname
    log.info(f"Downloading {name} from {host}")
    pooch.get_logger().setLevel(logging.WARNING)  # it would print the address, with any password in it
    proxies = {"no_proxy": host} if is_local(url) else {}
    downloader = pooch.HTTPDownloader(_Meter(name), chunk_size=_CHUNK, timeout=_TIMEOUT, proxies=proxies)
    try:
        return Path(pooch.retrieve(url, checksum, name, folder, downloader=downloader))
    except requests.RequestException as error:
        if error.response is not None:
            raise _unavailable(name, f"status {error.response.status_code}") from error
        raise _unavailable(name, f"{type(error).__name__} from {host}") from error
    except ValueError as error:
        raise _unavailable(name, f"what came does not have the checksum {checksum}") from error


class _Meter:
    """A progress bar as pooch drives one. It also stops a download that has no end."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._done = 0
        self.total = 0

    def update(self, size: int) -> None:
        self._done += size
        report_progress(f"downloading {self._name} (MB)", self._done >> 20, self.total >> 20)
        if max(self._done - _CHUNK, self.total) > MAX_BYTES:  # the last chunk is counted as a full one
            raise _unavailable(self._name, f"it is over {MAX_BYTES:,} bytes")

    def reset(self) -> None:
        self._done = 0

    def close(self) -> None:
        pass


def _unavailable(file_name: str, reason: str) -> RunError:
    return RunError(f"Cannot download {file_name} ({reason}). Try again, or name another source with --mirror.")


@contextlib.contextmanager
def _as_damage(file_name: str) -> Iterator[None]:
    try:
        yield
    except (InputError, zipfile.BadZipFile, tarfile.TarError, zlib.error, EOFError, ValueError, KeyError) as error:
        raise _unavailable(file_name, f"what came is not that file: {error}") from error


def _gather_questions(fetched: list[Path], result: Path) -> None:
    """HotpotQA as its makers published it: one JSON list. A mirror serves that file, and the Hub parquet shards."""
    gathered = fetched[0].with_name(result.name)
    if not gathered.exists():
        with gathered.open("w", encoding="utf-8") as file:
            rows = (row for shard in fetched for row in stream_rows(shard))
            for number, row in enumerate(rows):
                file.write((",\n" if number else "[") + json.dumps(_official_layout(row)))
            file.write("]\n")
    for row in stream_rows(gathered, ("question", "query")):  # a server may answer with a web page and status 200
        row.need("question", "query")
    gathered.rename(result)


def _official_layout(row: Row) -> dict[str, Any]:
    """The Hub keeps a list for each field where the makers kept pairs."""
    values = dict(row.values)
    facts = values["supporting_facts"]
    context = values["context"]
    values["_id"] = values.pop("id")
    values["supporting_facts"] = list(zip(facts["title"], facts["sent_id"], strict=True))
    values["context"] = list(zip(context["title"], context["sentences"], strict=True))
    return values


def _keep_table(column: str, fetched: list[Path], result: Path) -> None:
    (table,) = fetched
    for row in stream_rows(table, (column,)):
        row.need(column)
    table.rename(result)


def _keep_database(fetched: list[Path], result: Path) -> None:
    (database,) = fetched
    try:
        with contextlib.closing(sqlite3.connect(database)) as connection:
            if not connection.execute("SELECT 1 FROM sqlite_master").fetchall():
                raise ValueError("it has no tables")
    except sqlite3.Error as error:
        raise ValueError(error) from error
    database.rename(result)


def _unzip(fetched: list[Path], marker: Path) -> None:
    """Unpack beside `marker`. Files that exist are kept."""
    (packed,) = fetched
    folder = marker.parent
    staging = packed.with_name("unpacked")
    unpacked = []
    with zipfile.ZipFile(packed) as archive:
        members = [member for member in archive.infolist() if not member.is_dir()]
        _check_members(members, packed)
        log.info(f"Unpacking {len(members):,} files")
        for member in members:
            unpacked.append(Path(archive.extract(member, staging)))
            report_progress(f"unpacking {packed.name}", len(unpacked), len(members))
    for file in unpacked:
        target = folder / file.relative_to(staging)
        if not os.path.lexists(target):
            target.parent.mkdir(parents=True, exist_ok=True)
            file.rename(target)
    marker.touch()


def _check_members(members: list[zipfile.ZipInfo], packed: Path) -> None:
    for member in members:
        name = PurePosixPath(member.filename.replace("\\", "/"))
        if name.is_absolute() or ".." in name.parts or stat.S_ISLNK(member.external_attr >> 16):
            raise ValueError(f"{member.filename!r} is a link, or lies outside the folder")
    size = sum(member.file_size for member in members)
    if size > MAX_BYTES:
        raise ValueError(f"it unpacks to {size:,} bytes")
    if size > shutil.disk_usage(packed).free:
        raise OSError(f"{packed.name} needs {size >> 20:,} MiB of free space")


def _gather_abstracts(fetched: list[Path], result: Path) -> None:
    """The archive holds thousands of compressed JSON Lines files. No name in it is ever used as a path."""
    (packed,) = fetched
    log.info(f"Gathering the passages into {result.name}")
    gathered = packed.with_name(result.name)
    size = 0
    with tarfile.open(packed, "r|bz2") as archive, gathered.open("w", encoding="utf-8") as file:
        for member in archive:
            part = archive.extractfile(member) if member.isfile() and member.name.endswith(".bz2") else None
            if part is None:
                continue
            report_progress("gathering the passages (MB)", size >> 20)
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


def _questions(split: str, shards: dict[str, str]) -> Part:
    checksums = {f"{_HOTPOTQA}/{shard}.parquet": checksum for shard, checksum in shards.items()}
    return Part(DOWNLOADED[split], checksums, DOWNLOADED[split], _gather_questions)


def _games(release: str, name: str, checksum: str) -> Part:
    return Part(name, {f"{_ALFWORLD}/{release}/{name}": checksum}, f".{name}.unpacked", _unzip)


def _messages(split: str, checksum: str) -> Part:
    name = BANKING77[split]
    return Part(name, {f"{_BANKING77}/{name}": checksum}, name, functools.partial(_keep_table, "category"))


def _geoquery(part: str, checksum: str, keep: Callable[[list[Path], Path], None]) -> Part:
    name = GEOQUERY[part]
    return Part(name, {f"{_TEXT2SQL}/{name}": checksum}, name, keep)


DATA_SETS = {
    "hotpotqa": [
        _questions(
            "train",
            {
                "train-00000-of-00002": "76d3bb3048a7cc73c1958107c0c5872a00d7e7d00c105b81e92f6769e7822e68",
                "train-00001-of-00002": "713661628434fbb19fff7392e2e321e4ed107e3c7c7784d0690946e5f722763f",
            },
        ),
        _questions(
            "eval", {"validation-00000-of-00001": "c20b638ca82b21d04fe12e14ff417ad05153d4d215a65de54497fca4e972f7c6"}
        ),
    ],
    "hotpotqa-wikipedia": [
        Part(
            _ABSTRACTS,
            {f"https://nlp.stanford.edu/projects/hotpotqa/{_ABSTRACTS}": "md5:01edf64cd120ecc03a2745352779514c"},
            WIKIPEDIA,
            _gather_abstracts,
        )
    ],
    "alfworld": [
        _games("0.2.2", "json_2.1.1_json.zip", "25171f16e20ad7b048c47275c45b0babf3aa1cbab29cec97387922350a9844bc"),
        _games("0.2.2", "json_2.1.1_pddl.zip", "913942ebed06659ea0da2f8122512d98bc6add30d84961ca803132d8fbcad585"),
        _games("0.4.0", "json_2.1.2_tw-pddl.zip", "eea90499df27b9cb3147d1d1927264146d38194b575e25f70a82875545742dcb"),
    ],
    "banking77": [
        _messages("train", "b06e26ac675513959a63135f11b94ea7786ed02da65db93a5650d8838cbc664b"),
        _messages("eval", "d12d6e3bc4c3103966ae786dc435913c0c563dfa328f5a3646d0e62cfeeb474d"),
    ],
    "geoquery": [
        _geoquery(
            "questions",
            "b20ad8ed357029c9efa49aa64434729f624591850f66b1137cabcc0e45273c1b",
            functools.partial(_keep_table, "sentences"),
        ),
        _geoquery("database", "98955372123cd9a8e761b00c2c67fbf221f1b8699927add538b53154c702dd3c", _keep_database),
    ],
}
