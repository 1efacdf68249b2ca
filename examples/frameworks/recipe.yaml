# A few ERL steps of a small model, on a CPU. Run from the repository's root, after examples/sql/make_data.py.
model: {name: ibm-granite/granite-4.0-350m, lora_rank: 8}
env:
  name: agent
  options: {function: "examples/frameworks/on_pydantic_ai.py:solve"}
  train: data/sql/train.jsonl
  max_turns: 4
rollout: {group_size: 2, max_turn_tokens: 96, max_reflection_tokens: 48, max_context_tokens: 4096}
sampler: {cache_gb: 0.5}
train: {steps: 2, tasks_per_step: 2, micro_batch_tokens: 1024, gradient_checkpointing: true}  # for a laptop's memory
eval: {every: 0}
run: {dir: runs/frameworks}
