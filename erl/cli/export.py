"""erl-export"""

from __future__ import annotations

import argparse
import contextlib
import os
import shlex
import shutil
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from erl.chat.serving import Serving
from erl.cli.command import add_step_option, command_parser, run_command
from erl.errors import InputError
from erl.migrations import model_is_outdated
from erl.system.files import PARTIAL, begin_folder, publish_folder, require_utf8
from erl.system.processes.signals import interruptible
from erl.system.progress import report_progress
from erl.system.text import printable


def main(argv: Sequence[str] | None = None) -> int:
    description = "Write a run's newest weights as a plain Hugging Face folder. The run may be going on."
    parser = command_parser("erl-export", description)
    parser.add_argument("run", type=Path, metavar="RUN", help="a run folder")
    parser.add_argument("out", type=Path, metavar="OUT", help="a new or empty folder")
    parser.add_argument(
        "overrides", nargs="*", metavar="key=value", help="model.* keys, if the starting model has moved"
    )
    add_step_option(parser)
    arguments = parser.parse_intermixed_args(argv)
    return run_command(lambda: _export(arguments))


def _export(arguments: argparse.Namespace) -> None:
    from erl.planning.from_checkpoints import plan_export
    from erl.runs.history import check_run
    from erl.runs.weights import choose_weights, copy_export

    run = arguments.run.expanduser()
    out = arguments.out.expanduser()
    _check_arguments(out, arguments.overrides)
    # A copy needs neither torch nor the starting model.
    anew = bool(arguments.overrides) or model_is_outdated(check_run(run))
    weights = choose_weights(run, arguments.step, checkpoint_first=anew)
    export = plan_export(weights, arguments.overrides) if weights.is_checkpoint else None
    if export is None and arguments.overrides:
        raise InputError(
            f"Step {weights.step} is kept only as {weights.folder}, which is copied as it is. Set no keys."
        )
    with interruptible(), _filling(out) as folder:
        if export is None:
            report_progress("copying the model")
            copy_export(weights.folder, folder)
        else:
            report_progress("loading PyTorch")
            from erl.jobs import export_checkpoint

            export_checkpoint(export, folder)
    print(printable(f"Wrote the model of step {weights.step} to {shlex.quote(str(out))}"))
    for line in _serving(out, run).advice(out):
        print(printable(line))


def _serving(out: Path, run: Path) -> Serving:
    """An earlier release's model folder does not say how it is served, so its template is asked."""
    serving = Serving.read(out)
    if serving is not None:
        return serving
    from erl.chat.loading import load_chat
    from erl.config.load import read_stored_config
    from erl.config.schema import ModelConfig
    from erl.runs.history import CONFIG

    options = read_stored_config(run / CONFIG).model.template_options
    return load_chat(str(out), ModelConfig(template_options=options)).serving()


def _check_arguments(out: Path, overrides: Sequence[str]) -> None:
    require_utf8("OUT", str(out))
    if os.path.lexists(out) and not (out.is_dir() and all(name.endswith(PARTIAL) for name in os.listdir(out))):
        raise InputError(f"{out} is not an empty folder, so it is left alone. Name another.")
    for override in overrides:
        if not override.startswith("model."):
            raise InputError(f"erl-export takes RUN, OUT and keys under model, not {override!r}.")


@contextlib.contextmanager
def _filling(out: Path) -> Iterator[Path]:
    """A folder whose files become those of `out` once all are written. It lies inside, as `out` may be a mount."""
    existed = out.exists()
    try:
        partial = begin_folder(out / "model")
    except OSError as error:
        raise InputError(f"Cannot write to {out}: {error.strerror}.") from error
    try:
        yield partial
        publish_folder(partial, out)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
        if not existed and not os.listdir(out):
            out.rmdir()


if __name__ == "__main__":
    sys.exit(main())
