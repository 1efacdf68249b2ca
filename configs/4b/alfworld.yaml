# NOT YET RUN. ALFWorld with the settings that did best on Paint, and retries that begin at the mistake. No hints.
model: {name: Qwen/Qwen3-4B-Instruct-2507}
env:
  name: alfworld
  max_turns: 36
  options: {train_split: train, eval_split: valid_unseen, admissible: true}
algorithm: {retry_per: task, retries: 3, memory: bank, retry_from: mistake}
rollout: {group_size: 2, temperature: 0.7, max_turn_tokens: 32, max_reflection_tokens: 512, max_context_tokens: 16384}
train: {steps: 150, tasks_per_step: 64, learning_rate: 1.0e-6}
eval: {every: 10, samples: 1}
