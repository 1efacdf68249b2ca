"""`erl.planning.preflight`, under the name that the first release's manual gave it."""

from erl.planning.preflight import Inputs, read_for_evaluation, read_for_training, sft_stage

__all__ = ["Inputs", "read_for_evaluation", "read_for_training", "sft_stage"]
