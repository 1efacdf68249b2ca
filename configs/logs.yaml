# One pass over an agent's logs, on a CPU: erl-train logs env.train=FILE. docs/logs.md says how to fit it to your own.
model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
env: {name: logs}
rollout: {group_size: 1, temperature: 0.1, max_turn_tokens: 24, max_context_tokens: 2048}
algorithm: {reflection: feedback, prompts: brief, memory: false}
train:
  tasks_per_step: 32  # revisions are cheaper in large batches, and a single pass learns more from small ones
  minibatches: 4
  updates_per_step: 4
  learning_rate: 2.0e-4
  schedule: linear
  warmup_steps: 2
  micro_batch_tokens: 2048
eval: {every: 25, samples: 1, tasks: 200, temperature: 0}
run: {checkpoint_every: 25}
