# TextWorld with the best PPO settings of Wang and Ammanabrolu, "A Practitioner's Guide to Multi-turn Agentic
# Reinforcement Learning" (arXiv 2510.01132). docs/configuration.md has its experiments.
model: {name: Qwen/Qwen2.5-1.5B-Instruct}
env:
  name: textworld
  max_turns: 12  # 24 for quests of length 8
  options:
    games: [w2-o3-q4]
    reward: win
    train_tasks: 5000  # ours
    eval_tasks: 100  # ours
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
  max_context_tokens: 4096  # ours
train:
  learning_rate: 1.0e-6
  tasks_per_step: 64  # ours
  steps: 150  # ours
eval: {every: 10, samples: 1}  # ours
