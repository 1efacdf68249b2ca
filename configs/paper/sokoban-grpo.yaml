# The paper's baseline for paper/sokoban: no retry, and ten rollouts a task to match its cost.
base: paper/sokoban
algorithm: {name: rl}
rollout: {group_size: 10}
