# ALFWorld as in Wang and Ammanabrolu, "A Practitioner's Guide to Multi-turn Agentic Reinforcement Learning"
# (arXiv 2510.01132): SFT on 300 demonstrations, then PPO. docs/configuration.md has its experiments.
model: {name: Qwen/Qwen2.5-1.5B-Instruct}
env:
  name: alfworld
  max_turns: 36  # ours, within the usual 24 to 50
  options: {train_split: train, eval_split: valid_unseen}
sft:
  demonstrations: 300
  steps: 40  # ours: about two passes
algorithm:
  name: rl
  estimator: ppo
  kl: 0.01
  gamma: 1.0
  critic: {learning_rate: 1.0e-5, lam: 1.0}
rollout:
  temperature: 0.7
  group_size: 4  # ours, so that a group estimator is one override away
  max_turn_tokens: 32  # ours
  max_context_tokens: 6144  # ours
train:
  learning_rate: 1.0e-6
  tasks_per_step: 64  # ours
  steps: 150  # ours
eval: {every: 10, samples: 1}  # ours
