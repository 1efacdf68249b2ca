"""Take the picture of the report that the docs show: python scripts/screenshot.py RUN... OUT.png"""

import argparse
import shutil
import tempfile
from pathlib import Path

from playwright.sync_api import sync_playwright

from erl.cli.command import run_command
from erl.report.page.writing import write_report

OFFLINE = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


def take(runs: list[Path], output: Path, whole: bool, dark: bool, width: int) -> None:
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        report = Path(folder) / "report.html"
        write_report(runs, report)
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=OFFLINE)
        page = browser.new_page(viewport={"width": width, "height": 800}, color_scheme="dark" if dark else "light")
        page.goto(report.as_uri())
        if not whole:
            page.add_style_tag(
                content="#environment, #health, #cost, #changes, #memory, #settings, footer { display: none }"
            )
        page.wait_for_selector("#learning svg")
        output.parent.mkdir(parents=True, exist_ok=True)
        page.screenshot(path=output, full_page=True)
        browser.close()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN")
    parser.add_argument("output", type=Path, metavar="OUT.png")
    parser.add_argument("--whole", action="store_true", help="every section, not only learning curves and episodes")
    parser.add_argument("--dark", action="store_true")
    parser.add_argument("--width", type=int, default=1200, help="in pixels")
    raise SystemExit(run_command(lambda: take(**vars(parser.parse_args()))))
