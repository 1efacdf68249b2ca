"""The demo's model. Imports no torch, so that a dry run can plan for it."""

from erl.envs.games.paint import BRUSHES, COLOURS, question, stroke

_STROKES = [stroke(brush, colour) for brush in BRUSHES for colour in COLOURS]
WORDS = (*BRUSHES, *_STROKES, *map(question, COLOURS), "nothing", "reflect", "go")

ARCHITECTURE = {
    "vocab_size": len(WORDS) + 2,  # with the unknown word and the end of a reply
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,  # vLLM's kernels need heads at least 32 wide
    "max_position_embeddings": 256,
    "initializer_range": 0.1,
    "tie_word_embeddings": False,
}
