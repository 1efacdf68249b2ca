# A real model learns SQL from questions on US geography and the database's feedback, on a CPU.
# Run `erl-data download geoquery` first. Tune with env.options.eval_split=dev, and keep the test questions for the result.
model: {name: ibm-granite/granite-4.0-350m, lora_rank: 16}
env:
  name: sql
  options:
    distinct: true  # GeoQuery's answers are sets: `river` repeats a river for each state that it crosses
    glossary: {major city: population > 150000, major river: length > 750, major lake: area > 750}
rollout: {group_size: 8, temperature: 1.0, max_turn_tokens: 48, max_reflection_tokens: 48, max_context_tokens: 1024}
algorithm:
  reflection: feedback
  retry_per: lost_task
  retry_from: end
  memory: false
  kl: 0
  length_penalty: 0.2  # or a few early wins amid prose can teach it to ramble until it is cut off
  divide_by_std: false
train:
  steps: 56
  tasks_per_step: 12
  task_order: adaptive
  learning_rate: 1.0e-4
  warmup_steps: 4
  schedule: linear
  micro_batch_tokens: 2048
eval: {every: 56, samples: 1, temperature: 0}
