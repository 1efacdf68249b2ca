# A harder task than paper/hotpotqa: searches are lines of text, and the reflector is asked for a short lesson.
# Values marked "ours" are not those of Shi et al. (arXiv 2602.13949).
# The paper searches Wikipedia: set env.options.corpus or env.options.url (docs/environments.md). With neither, the
# search covers only the paragraphs of the task files, which is easier.
model:
  name: Qwen/Qwen3-4B-Instruct-2507
env:
  name: hotpotqa
  max_turns: 5
  options:
    search: dense
    encoder: intfloat/e5-base-v2
    passages: 5
rollout:
  group_size: 4
  temperature: 0.7
  max_turn_tokens: 1024  # ours
  max_reflection_tokens: 1024  # ours
  max_context_tokens: 16384  # ours
algorithm:
  name: erl
  estimator: grpo
  kl: 0.001
  clip_low: 0.2
  clip_high: 0.28
  distill_when: rewarded
train:
  steps: 200  # ours
  tasks_per_step: 64
  learning_rate: 1.0e-6
eval:
  every: 10  # ours
  tasks: 1024  # ours: a fixed sample of the dev set, as large as the paper's test set
  samples: 4
  temperature: 0.7
  top_p: 0.8
  top_k: 20
