"""Turns downloads into the files that the environments read. Work is done beside the downloads, then moved."""

from __future__ import annotations

import bz2
import json
import logging
import os
import shutil
import stat
import tarfile
import zipfile
from pathlib import Path, PurePosixPath
from typing import Any

from erl.system.progress import report_progress
from erl.tasks.files import Row, stream_rows

log = logging.getLogger(__name__)

MAX_BYTES = 16 << 30  # of one download, and of what it unpacks to


def gather_questions(fetched: list[Path], result: Path) -> None:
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


def keep_messages(fetched: list[Path], result: Path) -> None:
    (table,) = fetched
    for row in stream_rows(table, ("text", "category")):
        row.need("category")
    table.rename(result)


def unzip(fetched: list[Path], marker: Path) -> None:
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


def gather_abstracts(fetched: list[Path], result: Path) -> None:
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
