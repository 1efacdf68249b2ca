"""With no GPU, what can run on a CPU does. `make test-gpu` refuses that, and with REHEARSE=1 has a stand-in card."""

import os

import pytest
import torch


def pytest_collection_finish(session):
    if os.environ.get("ERL_GPU_TESTS") and not torch.cuda.is_available():
        raise pytest.UsageError("torch sees no GPU. To rehearse on a stand-in card: make test-gpu REHEARSE=1")


def pytest_terminal_summary(terminalreporter):
    skipped = terminalreporter.stats.get("skipped", [])
    skipped = [report for report in skipped if "needs the stand-in" not in report.longrepr[2]]
    if skipped and os.environ.get("ERL_GPU_TESTS"):
        terminalreporter.section("NOT TESTED", sep="!", red=True, bold=True)
        for report in skipped:
            terminalreporter.line(f"{report.nodeid}: {report.longrepr[2]}")
