"""Task files on the Hugging Face Hub, named as hf://datasets/OWNER/NAME[@REVISION]/FILE."""

from __future__ import annotations

import functools
import glob
import io
import re
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from erl.errors import InputError
from erl.system.given import GivenRows, is_lost
from erl.system.progress import report_progress
from erl.tasks.listed import Listed

_ADDRESS = re.compile(
    r"hf://datasets/(?P<repository>[^/@]+/[^/@]+)(?:@(?P<revision>refs/(?:convert|pr)/\w+|[^/]+))?/(?P<files>[^/].*)"
)


def local_path(given: str) -> Path:
    """The file or pattern on this machine. What lies on the Hub is first fetched into the Hub's own cache."""
    if isinstance(given, GivenRows):
        return Listed.of(given)
    if is_lost(given):
        raise InputError(f"{given} stands for a program's rows, which a run folder does not hold. Name a file.")
    return _fetched(given) if given.startswith("hf://") else Path(given).expanduser()


@functools.cache
def _fetched(address: str) -> Path:
    import huggingface_hub

    parts = _ADDRESS.fullmatch(address)
    if parts is None or ".." in parts["files"].split("/"):
        raise InputError(f"{address} must look like hf://datasets/OWNER/NAME/FILE, or OWNER/NAME@REVISION/FILE.")
    report_progress(f"fetching {parts['repository']}")
    try:
        snapshot = huggingface_hub.snapshot_download(
            parts["repository"],
            repo_type="dataset",
            revision=unquote(parts["revision"] or "main"),
            allow_patterns=parts["files"],
            tqdm_class=_reporting_bar(parts["repository"]),
        )
    except Exception as error:  # the Hub's client passes on the errors of whichever HTTP library it uses
        cause = " ".join(str(error).split())[:300]
        raise InputError(f"Cannot fetch {address}: {cause} Check the name. Gated data needs HF_TOKEN.") from error
    path = Path(snapshot) / parts["files"]
    if not glob.glob(str(path)):
        raise InputError(f"{address}: the data set has no such file. Name one, or a pattern such as train-*.parquet.")
    return path


def _reporting_bar(repository: str) -> Any:
    """The Hub's client would draw bars of its own over our progress line."""
    from tqdm import tqdm

    class ReportingBar(tqdm):
        def __init__(self, *arguments: Any, **options: Any) -> None:
            options.pop("name", None)  # known to the Hub's own bars only
            super().__init__(*arguments, **options | {"file": io.StringIO(), "disable": False})

        def display(self, *arguments: Any, **options: Any) -> None:
            if self.unit == "B":
                report_progress(f"fetching {repository} (MB)", int(self.n) >> 20, int(self.total or 0) >> 20)

    return ReportingBar
