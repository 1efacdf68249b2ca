# The SQL agent with the tiny model, on a CPU. Run from the repository's root, after make_data.py and make_tiny_model.py.
model: {name: data/sql/tiny, dtype: float32}
env:
  name: agent
  options: {function: "examples/sql/agent.py:solve"}
  train: data/sql/train.jsonl
  eval: data/sql/eval.jsonl
  max_turns: 3
sft: {data: data/sql/chats.jsonl, steps: 120, batch_size: 24, learning_rate: 3.0e-3}
algorithm: {name: rl, kl: 0}  # a tiny model can neither write a lesson nor read one
rollout: {group_size: 8, temperature: 1.0, max_turn_tokens: 48, max_context_tokens: 256}
train: {steps: 100, tasks_per_step: 6, learning_rate: 1.0e-3}
eval: {every: 4, samples: 2, stop_at: 0.82}
run: {dir: runs/sql}
