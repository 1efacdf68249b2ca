# ALFWorld on a CPU, to a model that wins games: SFT from the planner, then retries from the mistake with the planner's hint.
# examples/alfworld.sh runs it. The games come from `erl-data download alfworld`, $ALFWORLD_DATA, or env.train and env.eval.
model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
env:
  name: alfworld
  max_turns: 12
  options: {terse: true, planner: explorer, hints: true, system: Do the household task. Reply with one command.}
sft: {demonstrations: 120, steps: 70, batch_size: 4, learning_rate: 2.0e-4}
rollout: {group_size: 4, temperature: 0.7, max_turn_tokens: 16, max_context_tokens: 1024}
algorithm: {reflection: feedback, retry_from: mistake, retry_per: task, retries: 2, kl: 0, memory: false}
# Few retries succeed. Trained on those alone, at 6e-5, the model forgot in five steps what SFT had taught it.
train: {steps: 4, tasks_per_step: 6, learning_rate: 1.0e-5, schedule: linear, micro_batch_tokens: 2048}
eval: {every: 0, samples: 1, temperature: 0}
