# FrozenLake as in Shi et al., "Experiential Reinforcement Learning" (arXiv 2602.13949), and in their code.
# The words of the prompts and hints are ours, as are the lengths and the number of steps.
base: paper/frozenlake-hard
env: {options: {hints: true, moves_left: true}}
algorithm: {lesson: replace, prompts: rulebook}
rollout: {max_reflection_tokens: 2048, max_context_tokens: 16384}
eval: {every: 5}
