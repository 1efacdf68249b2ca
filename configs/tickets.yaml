# A real model learns BANKING77's 77 queues from a help desk's feedback. Run `erl-data download banking77` first, or set env.train.
# The messages are by Casanueva, Temčinas, Gerz, Henderson and Vulić (PolyAI), under CC BY 4.0.
model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
env: {name: tickets, max_turns: 1}
rollout: {group_size: 2, temperature: 0.7, max_turn_tokens: 16, max_context_tokens: 1024}
algorithm: {reflection: feedback, kl: 0, memory: false}
train: {steps: 120, tasks_per_step: 16, learning_rate: 2.0e-4, schedule: linear, warmup_steps: 3, micro_batch_tokens: 2048}
eval: {every: 10, samples: 1, tasks: 100, temperature: 0}
