# NOT YET RUN. paper/sokoban with the settings that did best on Paint: a chain for each task, and a bank of lessons.
base: paper/sokoban
algorithm: {lesson: append, distill_when: better, retry_per: task, retries: 3, memory: bank}
rollout: {group_size: 2, max_reflection_tokens: 1024}
