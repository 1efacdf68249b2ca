# A harder task than paper/frozenlake: no hints, no count of the moves left, and a short lesson in place of a rulebook.
model: {name: Qwen/Qwen3-4B-Instruct-2507}
env:
  name: frozenlake
  max_turns: 8
  options: {reasoning: true}  # the prompt's words are ours; like the paper's, it gives no rules
algorithm:
  name: erl
  estimator: grpo
  kl: 0.001
  clip_low: 0.2
  clip_high: 0.28
  distill_when: rewarded
rollout:
  group_size: 4
  temperature: 0.7
  max_turn_tokens: 1024  # ours
  max_reflection_tokens: 1024  # ours
  max_context_tokens: 12288  # ours
train:
  tasks_per_step: 64
  learning_rate: 1.0e-6
  steps: 150  # ours
eval: {every: 10, samples: 4, temperature: 0.7, top_p: 0.8, top_k: 20}  # `every` is ours
