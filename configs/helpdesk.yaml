# A real model learns, from feedback alone, which of twelve privately named queues takes a message. No data download.
model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
env: {name: tickets, max_turns: 1, options: {generated: true}}
rollout: {group_size: 1, temperature: 0.7, max_turn_tokens: 12, max_context_tokens: 256}
algorithm: {reflection: feedback, retry_baseline: first, kl: 0, memory: false}
train: {steps: 40, tasks_per_step: 16, learning_rate: 1.0e-4, micro_batch_tokens: 2048}
eval: {every: 5, samples: 1, temperature: 0, stop_at: 0.8}
