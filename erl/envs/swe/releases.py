"""Three SWE-Gym tasks whose repositories can be rebuilt from source releases on PyPI, with no container engine."""

from __future__ import annotations

import hashlib
import logging
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from erl.errors import RunError
from erl.system.files import build_once, cache_folder
from erl.system.progress import report_progress

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Release:
    version: str  # of moto: the last before the fix
    sha256: str


RELEASES = {
    "getmoto__moto-5876": Release("4.1.1", "6c45755e541a85e5382f809c75255d0b6335de334e7e8eb717f8fdc755830a8c"),
    "getmoto__moto-6920": Release("4.2.6", "ce0a55d7e756c59a5a4392c7097aa5ca53e00aa2dd3f7000093356be15e7aef9"),
    "getmoto__moto-7365": Release("5.0.1", "62b9798aef9028432194cebb7a671f4064257bb3be662d9c1b83b94411b694bb"),
}
# boto3 wants keys even for a mock, and would look for them at a metadata service.
SETUP = (
    "export AWS_ACCESS_KEY_ID=testing AWS_SECRET_ACCESS_KEY=testing AWS_DEFAULT_REGION=us-east-1 "
    "AWS_EC2_METADATA_DISABLED=true"
)
_REQUIREMENTS = (
    "boto3==1.34.44",
    "botocore==1.34.44",
    "cryptography==42.0.4",
    "docker==7.0.0",
    "freezegun==1.4.0",
    "jinja2==3.1.3",
    "py-partiql-parser==0.5.1",
    "pytest==7.4.4",
    "python-dateutil==2.8.2",
    "python-jose==3.3.0",
    "pyyaml==6.0.2",
    "requests==2.31.0",
    "responses==0.25.0",
    "setuptools==69.1.0",
    "sure==2.0.1",
    "werkzeug==3.0.1",
    "wheel==0.42.0",
    "xmltodict==0.13.0",
)
_FORMAT = 1  # raise it with any change to what is built


def rebuild(instance_id: str) -> Path:
    """The folder with the task's `repo` and `venv`. The first call downloads and builds them in the cache."""
    python = hashlib.sha256(f"{sys.base_prefix} {sys.version}".encode()).hexdigest()[:8]
    root = cache_folder() / "swe" / f"v{_FORMAT}-{python}"
    # A virtual environment cannot be moved, so it is built in place, and an empty folder marks it as whole.
    build_once(root / "venv-built", lambda _: _build_venv(root / "venv"))
    return build_once(root / instance_id, lambda folder: _build_task(folder, RELEASES[instance_id], root / "venv"))


def _build_venv(venv: Path) -> None:
    log.info(f"Installing the test dependencies of moto in {venv}")
    report_progress("installing moto's test dependencies")
    _run(sys.executable, "-m", "venv", "--clear", venv)
    _run(venv / "bin" / "python", "-m", "pip", "install", *_REQUIREMENTS)


def _build_task(folder: Path, release: Release, venv: Path) -> None:
    log.info(f"Fetching the source of moto {release.version}")
    report_progress(f"building moto {release.version}")
    python = venv / "bin" / "python"
    name = f"moto-{release.version}"
    # pip runs the release's setup.py, so it checks the hash first.
    wanted = folder / "requirement.txt"
    wanted.write_text(f"moto=={release.version} --hash=sha256:{release.sha256}\n")
    flags = ["--no-deps", "--no-binary=moto", "--no-build-isolation"]
    _run(python, "-m", "pip", "download", *flags, "--dest", folder, "--requirement", wanted)
    _run("tar", "-xf", folder / f"{name}.tar.gz", "-C", folder, "--no-same-owner", "--no-same-permissions")
    (folder / f"{name}.tar.gz").unlink()
    wanted.unlink()
    (folder / name).rename(folder / "repo")
    (folder / "venv").symlink_to("../venv")
    _run(python, "-m", "compileall", "-q", "-d", "/testbed/moto", folder / "repo" / "moto")


def _run(*words: str | Path) -> None:
    # Readable by all, as the sandbox of a root user runs as nobody.
    done = subprocess.run(words, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, umask=0o022)
    if done.returncode:
        raise RunError(f"Rebuilding a SWE task failed at `{' '.join(map(str, words[1:4]))}`:\n{done.stdout[-1500:]}")
