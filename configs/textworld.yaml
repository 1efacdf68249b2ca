# TextWorld on a CPU: short quests and short replies. guide/textworld has the published settings.
# A game is compiled when it is first played, which takes a few seconds, and then kept in the cache.
model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
env:
  name: textworld
  max_turns: 4
  options: {games: [w2-o3-q2], train_tasks: 200, eval_tasks: 16}
rollout: {group_size: 4, max_turn_tokens: 16, max_reflection_tokens: 48, max_context_tokens: 1024}
train: {steps: 20, tasks_per_step: 4, learning_rate: 1.0e-5, micro_batch_tokens: 2048}
eval: {every: 10, samples: 1}
