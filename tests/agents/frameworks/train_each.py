"""Trains with each of the settings that standard input lists, in one process, since imports are most of the time."""

import json
import sys
import traceback
from pathlib import Path

import erl

for settings in json.load(sys.stdin):
    try:
        erl.train(erl.load_config(None, settings))
    except Exception:
        Path(f"{settings['run.dir']}.error").write_text(traceback.format_exc())
