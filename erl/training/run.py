"""A whole run: resume, step, evaluate, save, export."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
from collections.abc import Callable

import torch

from erl.envs.runtime.pool import EnvPool
from erl.errors import RunError
from erl.evaluation.scores import play, summarise
from erl.experience.collect import Collector, Stopped
from erl.experience.loop import Experience
from erl.experience.schedule import Schedule
from erl.learning.learner import Learner, Setup
from erl.models.loading import arithmetic_dtype
from erl.planning.preflight import Inputs, sft_stage
from erl.rollout.agent import Agent
from erl.rollout.chat import Chat
from erl.sampling.protocol import Sampler
from erl.system.ranks import Ranks
from erl.training.feeds import DemonstrationFeed, ExperienceFeed, Feed, check_lengths, gather_demonstrations
from erl.training.guards import Guards
from erl.training.interrupts import stop_requests
from erl.training.metrics import Metrics, Stopwatch
from erl.training.parts import load_chat, open_sampler
from erl.training.recorder import Recorder
from erl.training.trainer import Trainer

log = logging.getLogger(__name__)


def run(inputs: Inputs, ranks: Ranks, sampler: Sampler | None = None) -> None:
    """Bring the run in `run.dir` to its last step. A `sampler` that is passed in is used, and left open."""
    config, plan = inputs.config, inputs.plan
    with contextlib.ExitStack() as stack:
        recorder = stack.enter_context(contextlib.closing(Recorder(inputs, ranks)))
        checkpoint, last = recorder.rewind()
        if checkpoint is not None and _finished(inputs, last) and recorder.exported_step() == checkpoint.step:
            log.info(f"{recorder.path} has finished its {checkpoint.step} steps. Raise train.steps to go on.")
            return
        if config.sft.steps:
            run(stage := sft_stage(inputs), ranks)
            inputs = dataclasses.replace(inputs, model=f"{stage.config.run.dir}/model")
        if checkpoint is not None:
            log.info(f"Resuming {recorder.path} after step {checkpoint.step}.")

        chat, pool = load_chat(inputs.model, config.model), stack.enter_context(contextlib.closing(open_pool(inputs)))
        if sampler is None and (config.algorithm.name != "sft" or inputs.eval_tasks):
            sampler = stack.enter_context(open_sampler(inputs.model, config, plan, ranks, training=True))
        setup = Setup(plan.zero_stage, plan.gradient_checkpointing, plan.reference, plan.critic)
        learner = Learner(inputs.model, config, ranks, setup, checkpoint.folder if checkpoint else None)
        stack.callback(learner.close)
        recorder.bind_model(learner.origin, resuming=checkpoint is not None)

        agent = Agent.for_training(sampler, chat, pool, plan.context, config.rollout) if sampler else None
        stack.enter_context(recorder.showing(checkpoint.step + 1 if checkpoint else 1))
        collector = Collector(sampler, ranks, on_progress=recorder.phase)
        demonstrations = _demonstrations(inputs, chat, pool, dataclasses.replace(collector, sampler=None))
        should_stop = stack.enter_context(stop_requests())
        feed = demonstrations or _experience(inputs, agent, dataclasses.replace(collector, should_stop=should_stop))
        guards = Guards(float32=arithmetic_dtype(config.model, ranks.device) == torch.float32)
        trainer = Trainer(config, plan.context, ranks, feed, learner, sampler, guards, on_phase=recorder.phase)
        if checkpoint is not None:
            trainer.done, trainer.memory = checkpoint.step, checkpoint.memory

        def evaluate() -> Metrics:
            assert agent is not None
            with (clock := Stopwatch(ranks.device))("eval"):
                trainer.sync()
                played = play(agent, dataclasses.replace(collector, should_stop=should_stop), inputs.eval_tasks, config)
            return summarise(played, config) | clock.times

        _loop(inputs, trainer, recorder, evaluate, should_stop, last)
        recorder.export(learner, chat.tokenizer, trainer.done)


def open_pool(inputs: Inputs) -> EnvPool:
    """The environments, ready for every task that the run may play."""
    for name, source in inputs.sources.items():
        demonstrated = [
            task for task in inputs.expert_tasks if task.source == name and inputs.config.algorithm.name == "sft"
        ]
        source.suite.prepare([*inputs.rl_tasks.get(name, ()), *demonstrated, *inputs.eval_tasks.get(name, ())])
    suites = {name: source.suite for name, source in inputs.sources.items()}
    return EnvPool(suites, serial=inputs.config.sampler.deterministic)


def _loop(
    inputs: Inputs,
    trainer: Trainer,
    recorder: Recorder,
    evaluate: Callable[[], Metrics],
    should_stop: Callable[[], bool],
    metrics: Metrics,
) -> None:
    """`metrics` are those of the step that the run resumes after, if any."""
    config, saved = inputs.config, trainer.done
    every, save_every = config.eval.every if inputs.eval_tasks else 0, config.run.checkpoint_every

    def due() -> bool:
        return bool(every) and (trainer.done % every == 0 or trainer.done == config.train.steps)

    try:
        if due() and not trainer.done:
            recorder.record({"step": 0} | evaluate())
        elif due() and "eval/success" not in metrics:  # a signal cut it short
            recorder.amend(metrics := metrics | evaluate())
        while not _finished(inputs, metrics):
            if trainer.ranks.any(should_stop()):
                raise Stopped
            result = trainer.step()
            metrics = result.metrics
            try:
                if due():
                    metrics = metrics | evaluate()
            finally:  # the step happened, whatever became of its evaluation
                recorder.record(metrics, result)
            if _finished(inputs, metrics) or (save_every and trainer.done % save_every == 0):
                recorder.save(trainer.learner, saved := trainer.done, trainer.memory)
    except Stopped:
        if saved < trainer.done:
            recorder.save(trainer.learner, trainer.done, trainer.memory)
        state = f"Saved step {trainer.done} and stopped" if trainer.done else "Stopped before the first step ended"
        raise RunError(f"{state}, as a signal asked. The same command resumes.") from None


def _finished(inputs: Inputs, metrics: Metrics) -> bool:
    goal = inputs.config.eval.stop_at
    return metrics.get("step", 0) >= inputs.config.train.steps or bool(goal and metrics.get("eval/success", 0) >= goal)


def _experience(inputs: Inputs, agent: Agent | None, collector: Collector) -> Feed:
    assert agent is not None
    config = inputs.config
    weights = {name: source.weight for name, source in config.env.sources.items()}
    schedule = Schedule(inputs.rl_tasks, weights, config.train.tasks_per_step, config.seed)
    return ExperienceFeed(Experience(agent, inputs.prompts, config), schedule, collector)


def _demonstrations(inputs: Inputs, chat: Chat, pool: EnvPool, collector: Collector) -> Feed | None:
    config = inputs.config
    if config.algorithm.name != "sft":
        return None
    demonstrations = inputs.chats or gather_demonstrations(inputs.expert_tasks, pool, collector)
    check_lengths(demonstrations, chat, inputs.plan.context)
    schedule = Schedule({"sft": demonstrations}, {}, config.train.tasks_per_step, config.seed)
    return DemonstrationFeed(schedule.at, chat, inputs.plan.context)
