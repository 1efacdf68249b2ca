# SWE-Gym as in "A Practitioner's Guide to Multi-turn Agentic RL" (arXiv 2510.01132), in the official images.
# The guide's released script for this task uses GRPO and Qwen3-8B, not PPO. Set env.train and env.eval.
# Its comparison of reward sources is env.options.reward=binary, share or judge.
model:
  name: Qwen/Qwen3-8B
  template_options:
    enable_thinking: false  # ours
env:
  name: swe
  max_turns: 40
  timeout: 900  # ours, as are the limits below
  options:
    reward: share
    container: "docker run --rm -i --network none --memory 8g --pids-limit 512 {swe_gym_image}"
    test_seconds: 600
    output_characters: 3000
rollout:
  group_size: 4
  temperature: 0.7
  max_turn_tokens: 1024  # ours
  max_context_tokens: 32768  # ours, so that 40 turns fit; the script has 12,288
algorithm:
  name: rl
  estimator: grpo
  kl: 0.001
train:
  steps: 90  # 30 passes over the script's 123 tasks
  tasks_per_step: 32
  learning_rate: 1.0e-6
eval:
  every: 5
  samples: 1
  temperature: 0.7
run:
  checkpoint_every: 15
