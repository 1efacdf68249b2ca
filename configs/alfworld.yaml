# ALFWorld on a CPU: few turns and short replies. guide/alfworld has the published settings.
# The games come from `erl-data download alfworld`, from $ALFWORLD_DATA, or from env.train and env.eval.
model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
env: {name: alfworld, max_turns: 10}
rollout: {group_size: 4, max_turn_tokens: 16, max_reflection_tokens: 48, max_context_tokens: 2048}
train: {steps: 20, tasks_per_step: 2, learning_rate: 1.0e-5, micro_batch_tokens: 2048}
eval: {every: 10, samples: 1, tasks: 12}
