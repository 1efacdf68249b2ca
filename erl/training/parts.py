"""The one place that builds a run's parts, for training, evaluating and checking."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch

from erl.agents.actor import Actor
from erl.agents.agent import Agent
from erl.agents.catalog import Agents
from erl.chat.chat import Chat
from erl.chat.loading import load_chat
from erl.collection.carrier import Carrier
from erl.collection.carrying_feed import CarryingFeed
from erl.collection.collector import DEFAULT_CONCURRENCY, Collector
from erl.collection.draws import FeedState, untrained_in
from erl.collection.feed import ExperienceFeed
from erl.collection.feeds import DemonstrationFeed, Feed, check_lengths, gather_demonstrations
from erl.collection.schedule import Schedule
from erl.envs.runtime.pool import EnvPool
from erl.evaluation.scores import Played, play
from erl.evaluation.with_lessons import AgentWithLessons
from erl.experience.episode import Experience
from erl.experience.memory import open_memory
from erl.experience.reflectors import ModelReflector, Reflector
from erl.experience.served_reflector import ServedReflector
from erl.learning.learner import Learner, Setup
from erl.models.loading import arithmetic_dtype
from erl.planning.preflight import Inputs
from erl.planning.remembered_lessons import Lessons
from erl.runs.checkpoints import Checkpoint
from erl.sampling.protocol import Sampler
from erl.system.processes.ranks import Ranks
from erl.system.progress import report_progress
from erl.training.samplers import open_sampler
from erl.training.step.guards import Guards
from erl.training.step.trainer import Trainer


@dataclass(frozen=True)
class Parts:
    """What plays tasks. A run of SFT that evaluates nothing has no sampler."""

    inputs: Inputs
    ranks: Ranks
    should_stop: Callable[[], bool]  # whether a signal has asked for that
    chat: Chat
    pool: EnvPool
    agent: Agent
    sampler: Sampler | None
    frozen: Sampler | None  # the starting model, for `algorithm.reflector=frozen`
    carrier: Carrier | None = None  # under `rollout.max_staleness`, in the collector's place

    @property
    def actor(self) -> Actor:
        assert self.sampler is not None
        return Actor.for_training(self.sampler, self.chat, self.inputs.plan.context, self.inputs.config.rollout)

    @property
    def collector(self) -> Collector:
        sessions = [part.session for part in (self.sampler, self.frozen, self.agent) if part is not None]
        concurrency = self.inputs.config.env.concurrency or DEFAULT_CONCURRENCY
        return Collector(self.ranks, sessions, concurrency, self.should_stop)

    @property
    def experience(self) -> Experience:
        return Experience(self.actor, self.agent, self.inputs.prompts, self.inputs.config, self._reflector())

    def _reflector(self) -> Reflector | None:
        config = self.inputs.config
        actor = self.actor.for_reflection(config.rollout)
        if self.frozen is not None:
            return ModelReflector(dataclasses.replace(actor, sampler=self.frozen), is_policy=False)
        if config.algorithm.name != "erl" or not config.algorithm.reflector_is_served:
            return None
        served = ServedReflector(config.algorithm, actor)
        report_progress("asking the reflector's server")
        self.ranks.on_first(served.check)
        return served

    def with_lessons(self, lessons: Lessons) -> Parts:
        """Whose first attempts read them."""
        return dataclasses.replace(self, agent=AgentWithLessons(self.agent, lessons, self.inputs.prompts))

    def play_evaluation(self) -> Played:
        """First attempts at every evaluation task, with the weights that the sampler has."""
        return play(self.actor, self.agent, self.carrier or self.collector, self.inputs.eval_tasks, self.inputs.config)


@contextlib.contextmanager
def open_parts(
    inputs: Inputs,
    ranks: Ranks,
    *,
    training: bool,
    should_stop: Callable[[], bool] = lambda: False,
    sampler: Sampler | None = None,
) -> Iterator[Parts]:
    """A `sampler` that is passed in is used, and left open."""
    config = inputs.config
    report_progress("loading the tokenizer")
    chat = load_chat(inputs.model, config.model)
    with contextlib.ExitStack() as stack:
        report_progress("preparing the tasks")
        pool = stack.enter_context(contextlib.closing(_open_pool(inputs)))
        samples = bool(inputs.eval_tasks) or not config.algorithm.supervised
        if sampler is None and samples:
            report_progress("starting the sampler")
            learns = training and not config.algorithm.lessons_only
            sampler = stack.enter_context(open_sampler(inputs.model, config, inputs.plan, ranks, training=learns))
        frozen = None
        if training and inputs.plan.reflector_cache_tokens:
            report_progress("loading the reflector")
            frozen = stack.enter_context(_open_frozen(inputs, ranks))
        parts = Parts(inputs, ranks, should_stop, chat, pool, Agents.of(pool), sampler, frozen)
        if training and config.rollout.max_staleness and not config.algorithm.supervised:
            parts = stack.enter_context(_carrying(parts))
        yield parts


@contextlib.contextmanager
def _carrying(parts: Parts) -> Iterator[Parts]:
    """Sampling goes on during the update only if none of it is on the learner's devices."""
    assert parts.sampler is not None
    overlaps = parts.inputs.plan.backend == "server" and parts.frozen is None
    carrier = Carrier(parts.ranks, parts.agent.session, parts.collector.concurrency, parts.should_stop, overlaps)
    with contextlib.closing(carrier):
        frozen = None if parts.frozen is None else carrier.gate(parts.frozen)
        yield dataclasses.replace(parts, sampler=carrier.gate(parts.sampler), frozen=frozen, carrier=carrier)


@contextlib.contextmanager
def open_trainer(parts: Parts, checkpoint: Checkpoint | None) -> Iterator[Trainer]:
    """The trainer at the start of the run, or as `checkpoint` left it."""
    inputs = parts.inputs
    config = inputs.config
    plan = inputs.plan
    feed_state = checkpoint.feed if checkpoint else None
    feed = _demonstration_feed(parts) if config.algorithm.supervised else _experience_feed(parts, feed_state)
    with _open_learner(parts, checkpoint) as learner:
        yield Trainer(
            config=config,
            context=plan.context,
            ranks=parts.ranks,
            feed=feed,
            learner=learner,
            sampler=parts.sampler,
            guards=Guards(float32=arithmetic_dtype(config.model, parts.ranks.device) == torch.float32),
            memory=open_memory(config.algorithm, checkpoint.memory if checkpoint else None),
            done=checkpoint.step if checkpoint else 0,
        )


def _open_learner(parts: Parts, checkpoint: Checkpoint | None) -> contextlib.AbstractContextManager[Learner | None]:
    config = parts.inputs.config
    plan = parts.inputs.plan
    if config.algorithm.lessons_only:
        return contextlib.nullcontext()
    trains_on_vllm = plan.backend != "transformers" and not config.algorithm.supervised
    vllm_context = plan.context if trains_on_vllm else None
    setup = Setup(plan.zero_stage, plan.recomputed_layers, plan.reference, plan.critic, vllm_context=vllm_context)
    report_progress("loading the model")
    folder = checkpoint.folder if checkpoint else None
    return contextlib.closing(Learner(parts.inputs.model, config, parts.ranks, setup, folder))


def _open_frozen(inputs: Inputs, ranks: Ranks) -> contextlib.AbstractContextManager[Sampler]:
    """Through transformers whatever the policy's sampler is: vLLM takes one engine a process."""
    plan = dataclasses.replace(inputs.plan, backend="transformers", cache_tokens=inputs.plan.reflector_cache_tokens)
    return open_sampler(inputs.model, inputs.config, plan, ranks, training=False)


def _open_pool(inputs: Inputs) -> EnvPool:
    """The environments, ready for every task that the run may play."""
    demonstrated = inputs.expert_tasks if inputs.config.algorithm.supervised else []
    for name, source in inputs.sources.items():
        tasks = [
            *inputs.rl_tasks.get(name, ()),
            *(task for task in demonstrated if task.source == name),
            *inputs.eval_tasks.get(name, ()),
        ]
        source.suite.prepare(tasks)
    suites = {name: source.suite for name, source in inputs.sources.items()}
    return EnvPool(suites, serial=inputs.config.sampler.deterministic, context=inputs.plan.context)


def _experience_feed(parts: Parts, state: FeedState) -> Feed:
    config = parts.inputs.config
    weights = {name: source.weight for name, source in config.env.sources.items()}
    schedule = Schedule(parts.inputs.rl_tasks, weights, config.train.tasks_per_step, config.seed)
    untrained = untrained_in(state, schedule.per_step)
    if parts.carrier is not None:
        return CarryingFeed(parts.experience, schedule, parts.carrier, untrained)
    return ExperienceFeed(parts.experience, schedule, parts.collector, untrained)


def _demonstration_feed(parts: Parts) -> Feed:
    inputs = parts.inputs
    demonstrations = inputs.chats
    if not demonstrations:
        without_sampler = dataclasses.replace(parts.collector, sessions=())
        demonstrations = gather_demonstrations(inputs.expert_tasks, parts.pool, without_sampler)
    check_lengths(demonstrations, parts.chat, inputs.plan.context)
    schedule = Schedule({"sft": demonstrations}, {}, inputs.config.train.tasks_per_step, inputs.config.seed)
    return DemonstrationFeed(schedule.at, parts.chat, inputs.plan.context)
