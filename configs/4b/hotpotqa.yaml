# NOT YET RUN. paper/hotpotqa with a chain for each task, as on Paint. No bank: a question's lesson says little of the next.
base: paper/hotpotqa
algorithm: {lesson: append, distill_when: better, retry_per: task, retries: 3, leak_guard: true}
rollout: {group_size: 2}
