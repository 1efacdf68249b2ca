"""The model folders of a run: model/, adapter/ and best/. run.json has the step and the listing of each."""

from __future__ import annotations

import re
import shutil
from collections.abc import Collection
from pathlib import Path

from erl.runs.ownership import WEIGHTS, Listing, checksum, file_names, is_as_written
from erl.runs.reading import Record, check_run

MODEL = "model"
ADAPTER = "adapter"
BEST = "best"

_RELEASED_WEIGHTS = re.compile(r"(adapter_)?model(-\d{5})?\.safetensors(\.index\.json)?")


def whole_export(run: Path, facts: Record, name: str) -> Record | None:
    """Its entry in run.json, if every file is there and the weights are those that were written."""
    folder = run / name
    if _is_unlisted(facts, name):
        return {"step": facts["exported_step"]} if folder.is_dir() else None
    entry = facts.get("exports", {}).get(name)
    if entry is None or entry["step"] is None:
        return None
    if not all((folder / file).is_file() for file in entry["files"]):
        return None
    weights = [file for file in entry["files"] if file.endswith(WEIGHTS)]
    return entry if all(is_as_written(folder, file, entry["files"]) for file in weights) else None


def our_files(run: Path, facts: Record, name: str, coming: Collection[str]) -> Listing:
    """What we wrote there last time. `coming` is what we are about to write."""
    if not _is_unlisted(facts, name):
        return facts.get("exports", {}).get(name, {}).get("files", {})
    files = [file for file in file_names(run / name) if file in coming or _RELEASED_WEIGHTS.fullmatch(file)]
    return {file: checksum(run / name / file) for file in files}


def copy_export(source: Path, target: Path) -> None:
    """Without what the user has added to it, where that is known."""
    entry = check_run(source.parent).get("exports", {}).get(source.name)
    for file in file_names(source):
        if entry is None or file in entry["files"]:
            (target / file).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source / file, target / file)


def _is_unlisted(facts: Record, name: str) -> bool:
    """The first release wrote model/ and adapter/, and no listing."""
    return name != BEST and "exported_step" in facts and name not in facts.get("exports", {})
