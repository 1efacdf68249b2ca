# HotpotQA as in Shi et al., "Experiential Reinforcement Learning" (arXiv 2602.13949), and in their code.
# The words of the prompts are ours, as are the lengths and the number of steps.
# The paper searches Wikipedia: set env.options.corpus or env.options.url (docs/environments.md).
base: paper/hotpotqa-hard
env: {options: {actions: tools}}
algorithm: {lesson: replace, prompts: research}
train: {minibatches: 2, updates_per_step: 2}
eval: {every: 5}
