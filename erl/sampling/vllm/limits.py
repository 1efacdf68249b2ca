"""What vLLM's command line takes."""

_LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)


def max_lora_rank(rank: int) -> int | None:
    """The least `--max-lora-rank` that admits an adapter. None if there is none."""
    return next((bound for bound in _LORA_RANKS if bound >= rank), None)
