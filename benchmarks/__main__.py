"""Runs one benchmark, from the checkout's root: python -m benchmarks NAME [ARGUMENT ...]. Each has its own --help."""

import argparse
import ast
import runpy
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent

# Those that the docs cite. The other files here are their parts.
NAMES = [
    "speed",
    "gpu",
    "waiting",
    "scaling",
    "memory",
    "large",
    "endpoint",
    "schema",
    "alfworld_start",
    "task_loading",
    "log_loading",
    "report",
    "stillness",
    "experts",
    "search_recall",
    "swe_rewards",
    "studies/geoquery",
    "studies/helpdesk",
    "studies/tickets",
    "studies/demo",
    "studies/paint",
    "studies/auto",
    "studies/logs",
    "studies/frozenlake",
    "studies/pretrained",
    "studies/density",
    "studies/guard",
    "studies/order",
]


def summary(name):
    """Read from its file, since importing a benchmark takes seconds."""
    return ast.get_docstring(ast.parse((HERE / f"{name}.py").read_text())).partition("\n")[0]


def run(name, arguments):
    """As a script, which imports the files beside it."""
    script = HERE / f"{name}.py"
    sys.path.insert(0, str(script.parent))
    sys.argv[1:] = arguments
    runpy.run_path(str(script), run_name="__main__")


def main():
    listing = "\n".join(f"{name:20}{summary(name)}" for name in NAMES)
    parser = argparse.ArgumentParser(
        "python -m benchmarks", description=__doc__, epilog=listing, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("name", nargs="?", choices=NAMES, metavar="NAME", help="one of those below")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, metavar="ARGUMENT", help="passed on to it")
    chosen = parser.parse_args()
    if chosen.name:
        run(chosen.name, chosen.arguments)
    else:
        parser.print_help()


if __name__ == "__main__":
    main()
