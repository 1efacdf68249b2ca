# The paper's baseline for paper/frozenlake: no retry, and ten rollouts a task to match its cost.
base: paper/frozenlake
algorithm: {name: rl}
rollout: {group_size: 10}
