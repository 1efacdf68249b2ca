# The paper's GRPO baseline on HotpotQA: no retry, and ten rollouts a task.
base: paper/hotpotqa
algorithm:
  name: rl
rollout:
  group_size: 10
