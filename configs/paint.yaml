# The demo's task and model, with the settings that learn it at the least cost: a chain of retries for each task, and a bank of lessons.
model: {name: demo, dtype: float32}
env: {name: paint, max_turns: 6, options: {length: 6}}
rollout: {group_size: 2, temperature: 1.0, max_turn_tokens: 1, max_reflection_tokens: 8, max_context_tokens: 128}
sampler: {backend: transformers}
algorithm: {retry_per: task, retries: 3, memory: bank, kl: 0, prompts: bare}
train: {steps: 400, tasks_per_step: 4, learning_rate: 2.0e-3, zero_stage: none}
eval: {every: 4, samples: 1, stop_at: 0.9}
run: {checkpoint_every: 100}
