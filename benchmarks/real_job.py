"""A real job for the speed benchmark: GRPO on GeoQuery's SQL, with an adapter and replies of their own length."""

import statistics

import erl
from erl.chat.loading import load_chat
from erl.collection.schedule import Schedule
from erl.config.schema import ModelConfig
from erl.envs.catalog import load_sources
from erl.envs.sql.suite import Question
from erl.models.locate import read_model_config
from erl.models.shape import Shape

MODEL = "ibm-granite/granite-4.0-350m"
TASKS = 8


def overrides(folder, tasks, steps):
    """Not the recipe's, which may be tuned. The rate is too low to change the replies, so the job stays the same."""
    return [
        f"model={{name: {MODEL}, lora_rank: 16}}",
        "env={name: sql, options: {distinct: true}}",
        *([f"env.train={folder}"] if folder else []),
        "rollout={group_size: 4, temperature: 0.8, max_turn_tokens: 48}",
        "algorithm={name: rl, kl: 0}",
        f"train={{steps: {steps}, tasks_per_step: {tasks}, learning_rate: 1.0e-9, ranks: 1}}",
        "eval.every=0",
    ]


def prompt(system, question):
    return [{"role": "system", "content": system}, {"role": "user", "content": question}]


def floor(folder, operations, numbers_read):
    """Mean seconds of a run's steps but the first, if only matrix products took time. Both rates are for a second.

    Each distinct token is computed once. A pass of decoding takes the longer of its arithmetic and of reading the
    weights. Frozen weights need no gradient, so the backward pass costs what the forward one does.
    """
    run = erl.Run(folder)
    chat = load_chat(MODEL, ModelConfig())
    shape = Shape.of(read_model_config(MODEL))
    body = shape.layers * shape.layer
    whole = body + shape.embedding

    def of_step(metrics):
        attempts = [episode["first"] for episode in run.episodes(metrics["step"])]
        rows = [(chat.render(prompt(each["system"], each["observation"])), each["turns"][0]) for each in attempts]
        seconds = 2 * body * len({ids[: end + 1] for ids, _ in rows for end in range(len(ids))}) / operations
        for drawn in range(1, max(len(turn["token_ids"]) for _, turn in rows)):
            running = {(ids, *turn["token_ids"][:drawn]) for ids, turn in rows if drawn < len(turn["token_ids"])}
            seconds += whole * max(1 / numbers_read, 2 * len(running) / operations)
        trained = body * metrics["tokens/distinct"] + shape.embedding * metrics["tokens/trained"]
        return seconds + 4 * trained / operations

    return statistics.mean(map(of_step, run.metrics[1:]))


class Job:
    """For another trainer: the prompts that erl's steps take, in their order, and the same reward."""

    def __init__(self, folder, tasks, steps):
        self.config = erl.load_config(None, overrides(folder, tasks, steps))
        ((name, source),) = load_sources(self.config.env, self.config.seed, evaluation=False).items()
        schedule = Schedule({name: source.train}, {}, tasks, self.config.seed)
        self._tasks = [task for step in range(steps) for task in schedule.at(step + 1)]
        self._env = Question(source.suite._database, source.suite.options)  # without a worker's cap on memory
        starts = [self._env.reset(task.data) for task in self._tasks]
        self.prompts = [prompt(start.system, start.observation) for start in starts]

    def reward(self, number, reply):
        self._env.reset(self._tasks[number].data)
        return self._env.step(reply).reward
