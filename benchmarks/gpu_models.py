"""Models of Qwen3's shapes with random weights, and a tokenizer of made-up words: nothing is downloaded."""

import itertools
import string

import torch
import transformers
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

_QWEN3 = {
    "vocab_size": 151_936,
    "head_dim": 128,
    "num_key_value_heads": 8,
    "max_position_embeddings": 40_960,
    "tie_word_embeddings": True,
}
SHAPES = {
    "Qwen3-4B": _QWEN3
    | {"num_hidden_layers": 36, "hidden_size": 2560, "intermediate_size": 9728, "num_attention_heads": 32},
    "Qwen3-1.7B": _QWEN3
    | {"num_hidden_layers": 28, "hidden_size": 2048, "intermediate_size": 6144, "num_attention_heads": 16},
    "tiny": _QWEN3
    | {"num_hidden_layers": 2, "hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    | {"vocab_size": 1024, "head_dim": 32, "num_key_value_heads": 1},
}


def save_random_model(folder, sizes):
    """In bfloat16, as the makers publish theirs."""
    config = transformers.Qwen3Config(**sizes, eos_token_id=0, pad_token_id=0, architectures=["Qwen3ForCausalLM"])
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.config.save_pretrained(folder)
    weights = {name: parameter.detach().cpu() for name, parameter in model.named_parameters()}
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    _tokenizer(config.vocab_size).save_pretrained(folder)
    del model
    torch.cuda.empty_cache()


def _tokenizer(size):
    """Each token is a space and four letters, spelled as a byte-level tokenizer spells them."""
    words = ("Ġ" + "".join(letters) for letters in itertools.product(string.ascii_lowercase, repeat=4))
    tokens = ["<end>", "<unk>", *itertools.islice(words, size - 2)]
    core = Tokenizer(models.WordLevel({token: index for index, token in enumerate(tokens)}, unk_token="<unk>"))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<end>", pad_token="<end>")
