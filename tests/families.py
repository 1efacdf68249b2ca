"""The families that tests/test_families.py trains. The table in docs/models.md is made from this list."""

from dataclasses import dataclass, field

WAYS = ("full", "lora", "zero3", "vllm")
ALL_LAYERS = ("model.lora_targets=[layers]",)
DELTA_NET_HEADS = {"linear_key_head_dim": 64, "linear_value_head_dim": 64}  # vLLM's kernel takes no narrower ones
LLAMA_3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 5e5,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}


@dataclass(frozen=True)
class Family:
    name: str
    kind: str  # of tests/tiny.py
    sampled: tuple[str, ...] = ()  # the ways that every run of the tests takes
    sizes: dict = field(default_factory=dict)
    lora: tuple[str, ...] = ()  # overrides
    lora_note: str = ""
    torchvision: bool = False  # vLLM imports it for this family
    vllm_dtype: str = "float32"
    no_vllm: str = ""  # why a CPU cannot try it

    @property
    def ways(self):
        return [way for way in WAYS if way != "vllm" or not self.no_vllm]


FAMILIES = [
    Family("Llama-3", "llama", sizes={"rope_parameters": LLAMA_3_ROPE}),
    Family("Qwen3", "qwen3"),
    Family("Qwen3-MoE", "qwen3_moe", ("lora",), lora_note="with experts"),
    Family("Qwen3.5", "qwen3_5", ("full",), DELTA_NET_HEADS, torchvision=True, vllm_dtype="bfloat16"),
    Family(
        "Qwen3.5-MoE",
        "qwen3_5_moe",
        ("full", "lora", "zero3"),
        DELTA_NET_HEADS,
        lora=ALL_LAYERS,
        lora_note="experts by name",
        torchvision=True,
        vllm_dtype="bfloat16",
    ),
    Family("Olmo-3", "olmo3", ("vllm",)),
    Family("Gemma-3", "gemma3", ("full",), torchvision=True),
    Family("Gemma-4", "gemma4", ("full", "lora", "zero3"), torchvision=True),
    Family("gpt-oss", "gpt_oss", ("lora", "vllm"), lora=ALL_LAYERS, lora_note="experts by name"),
    Family("GLM-4-MoE", "glm4_moe", ("full", "vllm"), lora_note="with experts"),
    Family(
        "Nemotron-H",
        "nemotron_h",
        sizes={"layers_block_type": ["linear_attention", "mlp", "full_attention", "mlp"]},
        lora_note="not on `out_proj`",
    ),
    Family(
        "Nemotron-H with experts",
        "nemotron_h",
        ("full", "lora"),
        lora=ALL_LAYERS,
        lora_note="experts by name, not on `out_proj`",
        no_vllm="vLLM has no CPU kernel for experts without a gate",
    ),
    Family("Granite-4.0", "granitemoehybrid", ("full", "lora")),
    Family("Mistral", "mistral"),
    Family("Mistral-3", "mistral3", ("full",), torchvision=True),
    Family("Phi-2", "phi", ("vllm",)),
    Family("Phi-3 and Phi-4", "phi3"),
]
