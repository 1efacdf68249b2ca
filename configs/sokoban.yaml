# Sokoban on a CPU: small boards and one-word replies. paper/sokoban has the published settings.
# A model this small seldom names a move unless it is first shown some: add sft.steps=10 sft.demonstrations=100.
model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
env:
  name: sokoban
  max_turns: 4
  options: {max_side: 6, max_moves: 4, train_tasks: 250, eval_tasks: 24}
rollout: {group_size: 4, max_turn_tokens: 8, max_reflection_tokens: 48, max_context_tokens: 1024}
train: {steps: 40, tasks_per_step: 4, learning_rate: 1.0e-5, micro_batch_tokens: 2048}
eval: {every: 10, samples: 1}
