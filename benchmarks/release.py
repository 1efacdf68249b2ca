"""Runs a workload through the first release, to compare with."""

import os
import shutil
import subprocess
from pathlib import Path

from workload import train

ROOT = Path(__file__).resolve().parent.parent
RELEASE = "e5a289d"


def unpack_release(folder):
    archive = folder.with_suffix(".tar")
    subprocess.run(["git", "-C", ROOT, "archive", "--output", archive, RELEASE], check=True)
    shutil.unpack_archive(archive, folder)
    return folder


def step_of(tree, run, settings):
    """Through the code of that source tree, and its own copy of the workload's environment."""
    os.environ["PYTHONPATH"] = str(tree)
    return train(run, *settings, f"env.name={tree}/benchmarks/workload.py:Fixed", "sampler.backend=transformers")
