"""The one place that builds a run's parts, for training, evaluating and checking.

A sampler's backend is imported only when it is used.
"""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Generic

import torch

from erl.agents.agent import Actor, Agent, Lesson
from erl.agents.catalog import open_agents
from erl.chat.chat import Chat
from erl.chat.loading import load_chat
from erl.collection.collector import Collector
from erl.collection.demonstrations import DemonstrationGroups, check_lengths, gather_demonstrations
from erl.collection.feed import Feed, FeedState
from erl.collection.groups import TaskGroups
from erl.collection.schedule import TASK_ORDERS, Schedule
from erl.config.schema import Config, Served
from erl.envs.runtime.pool import EnvPool
from erl.evaluation.scores import Played, play
from erl.experience.episode import Experience
from erl.experience.lessons import ModelReflector, Reflector, ServedReflector
from erl.experience.memory import open_memory
from erl.experience.revisions import LoggedExperience
from erl.experience.served import ServedModel
from erl.learning.learner import Learner, Setup
from erl.logs.agent import LogAgent
from erl.models.loading import arithmetic_dtype, load_tokenizer
from erl.models.locate import check_trainable, lineage, read_model_config
from erl.models.matchers import Grammars
from erl.models.weights.export import Exporter
from erl.models.weights.starting_weights import starting_weights
from erl.planning.from_checkpoints import Lessons
from erl.planning.memory.plan import Plan
from erl.planning.preflight import AnyInputs, Inputs, TrainingInputs
from erl.runs.checkpoints import Checkpoint
from erl.sampling.pausable import PausableSampler
from erl.sampling.protocol import Sampler
from erl.sft.demonstrations import Demonstration
from erl.system.processes.ranks import Ranks
from erl.system.progress import report_progress
from erl.training.process import have_loaded
from erl.training.step.guards import Guards
from erl.training.step.trainer import Trainer
from erl.training.step.update_guard import UpdateGuard
from erl.types import Task


@dataclass(frozen=True)
class Parts(Generic[AnyInputs]):
    """What plays tasks. A run of SFT that evaluates nothing has no sampler."""

    inputs: AnyInputs
    ranks: Ranks
    should_stop: Callable[[], bool]  # whether a signal has asked for that
    chat: Chat
    pool: EnvPool
    agent: Agent
    sampler: Sampler | None
    policy: PausableSampler | None  # the sampler, as episodes use it
    frozen: PausableSampler | None  # the starting model, where it reflects or revises
    collector: Collector

    @property
    def actor(self) -> Actor:
        assert self.policy is not None
        return Actor.for_training(self.policy, self.chat, self.inputs.plan.context, self.inputs.config.rollout)

    @property
    def experience(self) -> Experience:
        return Experience(self.actor, self.agent, self.inputs.prompts, self.inputs.config, self._reflector())

    @property
    def groups(self) -> TaskGroups:
        config = self.inputs.config
        experience = self.experience
        if not config.env.logged:
            return TaskGroups(experience)
        served = config.algorithm.served_reviser if config.revises else None
        logged = LoggedExperience(
            **vars(experience),
            logs=_log_agents(self.inputs, self.pool)[config.env.logged[0]],
            reviser=self._frozen(self.actor),
            served_reviser=self._served(served, self.actor).revise if served else None,
        )
        return TaskGroups(experience, logged)

    def _reflector(self) -> Reflector | None:
        config = self.inputs.config
        actor = self.actor.for_reflection(config.rollout)
        if self.inputs.plan.job.has_frozen_reflector:
            return ModelReflector(self._frozen(actor), is_policy=False)
        served = config.algorithm.served_reflector if config.algorithm.name == "erl" else None
        return ServedReflector(self._served(served, actor), actor) if served else None

    def _frozen(self, actor: Actor) -> Actor:
        """Where nothing is trained, the policy stays the starting model."""
        return dataclasses.replace(actor, sampler=self.frozen or actor.sampler)

    def _served(self, served: Served, actor: Actor) -> ServedModel:
        model = ServedModel(served, actor)
        report_progress(f"asking the {served.role}'s server")
        self.ranks.on_first(model.check)
        return model

    def play_evaluation(self, lessons: Lessons | None = None) -> Played:
        """First attempts at every evaluation task, with the weights that the sampler has. They read any `lessons`."""
        inputs = self.inputs
        shown = {task: Lesson(text, inputs.prompts.with_lesson) for task, text in (lessons or {}).items()}
        return play(self.actor, self.agent, self.collector, inputs.eval_tasks, inputs.config, shown)


@contextlib.contextmanager
def open_parts(
    inputs: AnyInputs,
    ranks: Ranks,
    *,
    should_stop: Callable[[], bool] = lambda: False,
    sampler: Sampler | None = None,
) -> Iterator[Parts[AnyInputs]]:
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
            sampler = stack.enter_context(open_sampler(inputs.model, config, inputs.plan, ranks))
        policy = None if sampler is None else PausableSampler(sampler)
        frozen = None
        if inputs.plan.reflector_cache_tokens:
            report_progress("loading the starting model")
            frozen = PausableSampler(stack.enter_context(open_frozen(inputs.model, config, inputs.plan, ranks)))
        agent = stack.enter_context(open_agents(pool, _log_agents(inputs, pool)))
        samples_elsewhere = inputs.plan.backend == "server" and frozen is None  # than on the learner's devices
        collector = Collector(
            ranks,
            [each for each in (policy, frozen) if each is not None],
            concurrency=config.env.concurrency,
            should_stop=should_stop,
            overlaps=not inputs.plan.job.evaluating and config.rollout.max_staleness > 0 and samples_elsewhere,
        )
        if inputs.plan.job.evaluating:
            have_loaded(inputs.plan)
        with collector:
            yield Parts(inputs, ranks, should_stop, chat, pool, agent, sampler, policy, frozen, collector)


@contextlib.contextmanager
def open_trainer(parts: Parts[TrainingInputs], checkpoint: Checkpoint | None) -> Iterator[Trainer]:
    """The trainer at the start of the run, or as `checkpoint` left it."""
    inputs = parts.inputs
    config = inputs.config
    plan = inputs.plan
    feed_state = checkpoint.feed if checkpoint else None
    with _open_feed(parts, feed_state) as feed, _open_learner(parts, checkpoint) as learner:
        have_loaded(plan)
        yield Trainer(
            config=config,
            context=plan.context,
            ranks=parts.ranks,
            feed=feed,
            learner=learner,
            sampler=parts.sampler,
            guards=Guards(float32=arithmetic_dtype(config.model, parts.ranks.device) == torch.float32),
            update_guard=UpdateGuard(config, checkpoint.folder if checkpoint else None),
            memory=open_memory(config.algorithm, checkpoint.memory if checkpoint else None),
            done=checkpoint.step if checkpoint else 0,
        )


def _open_learner(parts: Parts, checkpoint: Checkpoint | None) -> contextlib.AbstractContextManager[Learner | None]:
    config = parts.inputs.config
    plan = parts.inputs.plan
    job = plan.job
    if not job.learns:
        return contextlib.nullcontext()
    trains_on_vllm = plan.backend != "transformers" and not config.algorithm.supervised
    vllm_context = plan.context if trains_on_vllm else None
    setup = Setup(plan.zero_stage, plan.recomputed_layers, job.has_reference, job.has_critic, vllm_context=vllm_context)
    report_progress("loading the model")
    folder = checkpoint.folder if checkpoint else None
    return contextlib.closing(Learner(parts.inputs.model, config, parts.ranks, setup, folder))


def _log_agents(inputs: Inputs, pool: EnvPool) -> dict[str, LogAgent]:
    config = inputs.config
    agent = LogAgent(pool, None if config.algorithm.lesson == "replace" else inputs.prompts.for_revision)
    return {name: agent for name, source in config.env.sources.items() if source.name == "logs"}


def _open_pool(inputs: Inputs) -> EnvPool:
    """The environments, ready for every task that the run may play."""
    for name, source in inputs.sources.items():
        source.suite.prepare(inputs.tasks_of(name))
    suites = {name: source.suite for name, source in inputs.sources.items()}
    return EnvPool(suites, serial=inputs.config.sampler.deterministic, context=inputs.plan.context)


@contextlib.contextmanager
def _open_feed(parts: Parts[TrainingInputs], state: FeedState) -> Iterator[Feed[Task] | Feed[Demonstration]]:
    inputs = parts.inputs
    config = inputs.config
    per_step = config.train.tasks_per_step
    if not config.algorithm.supervised:
        weights = {name: source.weight for name, source in config.env.sources.items()}
        tasks = TASK_ORDERS[config.train.task_order](inputs.rl_tasks, weights, per_step, config.seed)
        yield Feed(tasks, parts.groups, parts.collector, config, state)
        return
    # SFT's collectors have no sampler, which is asleep between evaluations.
    with Collector(parts.ranks, concurrency=config.env.concurrency, should_stop=parts.should_stop) as collector:
        demonstrations = inputs.chats or gather_demonstrations(inputs.expert_tasks, parts.pool, collector)
    check_lengths(demonstrations, parts.chat, inputs.plan.context)
    schedule = Schedule({"sft": demonstrations}, {}, per_step, config.seed)
    with Collector(parts.ranks) as collector:  # encoding is quick, so a stop lets the step finish
        yield Feed(schedule, DemonstrationGroups(parts.chat, inputs.plan.context), collector, config)


@contextlib.contextmanager
def open_sampler(path: str, config: Config, plan: Plan, ranks: Ranks) -> Iterator[Sampler]:
    """For training it is asleep until it gets the learner's weights. Otherwise it has those at `path`."""
    if plan.job.learns:
        check_trainable(path)
    if plan.backend == "transformers":
        sampler = _transformers(path, config, ranks, plan.cache_tokens)
    elif plan.backend == "vllm":
        sampler = _vllm(path, config, plan, ranks)
    else:
        sampler = _server(path, config, plan, ranks)
    with contextlib.closing(sampler):
        if plan.job.learns:
            sampler.sleep()
        elif _needs_weights(path, plan):
            start = starting_weights(path, config.model, arithmetic_dtype(config.model, ranks.device), whole=False)
            sampler.load_weights(Exporter(start.model, path, config.model).tensors(start.state()), version=0)
        yield sampler


def open_frozen(path: str, config: Config, plan: Plan, ranks: Ranks) -> contextlib.closing[Sampler]:
    """The starting model's, through transformers whatever the policy's sampler is: vLLM takes one engine a process."""
    return contextlib.closing(_transformers(path, config, ranks, plan.reflector_cache_tokens))


def _needs_weights(path: str, plan: Plan) -> bool:
    """A server may be serving any weights, and vLLM has read only the base of an adapter."""
    return plan.backend == "server" or (plan.backend == "vllm" and len(lineage(path)) > 1)


def _transformers(path: str, config: Config, ranks: Ranks, cache_tokens: int) -> Sampler:
    from erl.sampling.local.sampler import TransformersSampler

    dtype = arithmetic_dtype(config.model, ranks.device)
    model = starting_weights(path, config.model, dtype, whole=True).model
    grammars = Grammars(lambda: load_tokenizer(path, config.model))
    sampler = config.sampler
    return TransformersSampler(model, ranks.device, dtype, cache_tokens, sampler.fused, grammars, sampler.drafts)


def _vllm(path: str, config: Config, plan: Plan, ranks: Ranks) -> Sampler:
    from erl.sampling.vllm.engine import VllmSampler, start_engine

    dtype = arithmetic_dtype(config.model, ranks.device)
    engine = start_engine(path, config, ranks, dtype, plan.context, training=plan.job.learns, share=plan.sampler_share)
    return VllmSampler(engine)


def _server(path: str, config: Config, plan: Plan, ranks: Ranks) -> Sampler:
    from erl.sampling.vllm.client import Needs
    from erl.sampling.vllm.server import ServerSampler

    dtype = arithmetic_dtype(config.model, ranks.device)
    weights_dir = Path(config.sampler.weights_dir or config.run.dir)
    model_type = read_model_config(path).get("model_type", "")
    origins = [] if plan.job.learns and not config.model.lora_rank else [path, config.model.name]
    needs = Needs(plan.context, model_type, plan.job.shape.has_experts, origins)
    return ServerSampler(config.sampler, weights_dir, ranks, dtype, needs)
