# A search agent on HotpotQA, sized for a CPU. Run `erl-data download hotpotqa` first, or set env.train.
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
env:
  name: hotpotqa
  max_turns: 5
  options:
    passage_words: 60
rollout:
  group_size: 4
  max_turn_tokens: 24
  max_reflection_tokens: 48
  max_context_tokens: 4096
train:
  steps: 20
  tasks_per_step: 2
  learning_rate: 1.0e-5
  micro_batch_tokens: 2048
eval:
  every: 10
  samples: 1
  tasks: 16
