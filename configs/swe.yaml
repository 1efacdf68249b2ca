# Fixing repositories in a bubblewrap sandbox, sized for a CPU. Set env.train to a file of SWE-Gym records: the three
# whose repositories can be rebuilt from PyPI are used. A model this small fixes none of them; this shows the loop.
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
env:
  name: swe
  max_turns: 3
  options:
    command_seconds: 20
    output_characters: 600
    issue_characters: 800
rollout:
  group_size: 2
  max_turn_tokens: 48
  max_reflection_tokens: 64
  max_context_tokens: 4096
train:
  steps: 4
  tasks_per_step: 2
  learning_rate: 1.0e-5
  micro_batch_tokens: 2048
eval:
  every: 4
  samples: 1
  tasks: 3
