# ERL on one hidden Paint rule, with a tiny model that is first taught to reflect. No download, no GPU.
model: {name: demo, dtype: float32}
env: {name: paint, max_turns: 6, options: {length: 6}}
rollout: {group_size: 4, temperature: 1.0, max_turn_tokens: 1, max_reflection_tokens: 8, max_context_tokens: 128}
sampler: {backend: transformers}
algorithm: {kl: 0, memory: false, prompts: bare}
train: {steps: 1500, tasks_per_step: 8, learning_rate: 1.0e-3, zero_stage: none}
eval: {every: 10, samples: 1, stop_at: 0.9}
run: {checkpoint_every: 100}
