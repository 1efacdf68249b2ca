"""Combinations of settings that are refused or warned of."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from pathlib import Path

from erl.config.schema import AlgorithmConfig, Config, ReflectorServerConfig, ReviserServerConfig
from erl.errors import InputError
from erl.system.addresses import check_url
from erl.system.given import is_unnamed

GROUP_ESTIMATORS = ("grpo", "rloo", "gigpo")


def check_config(config: Config) -> None:
    if config.algorithm.served_reflector:
        check_url(config.algorithm.reflector, "algorithm.reflector", "policy, frozen or http://HOST:PORT/v1")
    if config.algorithm.served_reviser:
        check_url(config.algorithm.reviser, "algorithm.reviser", "frozen or http://HOST:PORT/v1")
    if config.sampler.url is not None:
        check_url(config.sampler.url, "sampler.url", "http://HOST:PORT", way_out="Put the key in VLLM_API_KEY.")
    for problem in _problems(config):
        raise InputError(problem)


def _problems(config: Config) -> Iterator[str]:
    algorithm = config.algorithm
    train = config.train
    sft = config.sft
    sampler = config.sampler
    if config.env.logged:
        yield from _log_problems(config)
    only_compares = algorithm.name == "rl" and algorithm.estimator in ("grpo", "rloo") and not algorithm.weights.teacher
    if only_compares and config.rollout.group_size == 1:
        yield (
            f"algorithm.estimator={algorithm.estimator} compares the members of a group, so with "
            "rollout.group_size=1 every advantage is 0. Use a larger group, or ppo or reinforce_pp."
        )
    if not any(_weights_in_use(config)) and not algorithm.lessons_only:
        yield f"algorithm.weights turns off every term of algorithm.name={algorithm.name}, so nothing would be trained."
    if algorithm.repair != "none":
        if train.updates_per_step == 1:
            yield "algorithm.repair has nothing to repair with train.updates_per_step=1: every ratio is exactly 1."
        if algorithm.ratio != "sequence":
            yield "algorithm.repair changes each attempt's one importance weight: set algorithm.ratio=sequence."
        if algorithm.estimator not in ("grpo", "rloo"):
            yield "algorithm.repair needs advantages that sum to 0 in a group: use algorithm.estimator grpo or rloo."
        if algorithm.loss != "clipped":
            yield "algorithm.repair replaces the clipped loss's ratio, so it cannot go with another algorithm.loss."
    if algorithm.loss != "clipped" and algorithm.ratio == "sequence":
        yield "algorithm.ratio belongs to algorithm.loss=clipped. A loss of your own can use `tokens.rows`."
    if algorithm.supervised and (algorithm.entropy_bonus or algorithm.loss != "clipped"):
        yield "algorithm.loss and algorithm.entropy_bonus act on sampled tokens, and algorithm.name=sft has none."
    if algorithm.length_penalty and (algorithm.supervised or algorithm.lessons_only):
        yield "algorithm.length_penalty acts on RL's advantages, and this run has none."
    if algorithm.supervised and algorithm.weights.teacher:
        yield "algorithm.weights.teacher scores sampled tokens, and algorithm.name=sft has none. Use rl."
    if algorithm.teacher != "frozen" and not algorithm.weights.teacher:
        yield "algorithm.teacher does nothing while algorithm.weights.teacher is 0. Try 0.1."
    if algorithm.lessons_only:
        yield from _lessons_only_problems(config)
    if algorithm.name == "erl":
        yield from _experience_problems(algorithm)
    if algorithm.name == "erl" and algorithm.retry_from == "mistake":
        yield from _replay_problems(config)
    if algorithm.name == "erl" and algorithm.retry_from == "end":
        yield from next_turn_problems(config)
    if config.rollout.max_staleness:
        yield from _staleness_problems(config)
    if train.updates_per_step % train.minibatches:
        yield "train.updates_per_step must be a multiple of train.minibatches, or some tasks would count for more."
    if train.minibatches > train.tasks_per_step:
        yield "train.minibatches is more than train.tasks_per_step, and a task's group is never cut."
    if train.offload and train.zero_stage in ("none", 0):
        yield "train.offload needs train.zero_stage 1, 2, 3 or auto."
    if train.zero_stage == "none" and (train.deepspeed_config or train.ranks not in ("auto", 1)):
        yield "train.zero_stage=none runs one rank without DeepSpeed: drop train.ranks and train.deepspeed_config."
    if algorithm.supervised and sft.steps:
        yield "sft.steps puts SFT before rl or erl. With algorithm.name=sft, set train.steps."
    if not algorithm.supervised and not sft.steps and (sft.data or sft.demonstrations):
        yield "sft.data and sft.demonstrations do nothing without sft.steps or algorithm.name=sft."
    if sft.steps and not (sft.data or sft.demonstrations):
        yield "sft.steps needs sft.data, or sft.demonstrations: the number of tasks to set aside for the expert."
    if sft.budget and sft.data and not sft.demonstrations:
        yield "sft.budget needs sft.demonstrations, to know what the demonstrations cost."
    fewest_rl_tasks = 0 if algorithm.supervised else 1
    if sft.budget and sft.cost * (sft.demonstrations or 0) + fewest_rl_tasks > sft.budget:
        yield f"sft.demonstrations x sft.cost leaves no task of sft.budget={sft.budget}."
    if not any(source.weight for source in config.env.sources.values()):
        yield "Every weight under env is 0, so there is nothing to train on."
    if config.env.mix and (config.env.train or config.env.eval):
        yield "env.mix replaces env.train and env.eval: give each entry of the mixture its own."
    if sampler.url is not None and sampler.backend == "transformers":
        yield "sampler.url names a vLLM server, but sampler.backend is transformers."
    if sampler.url is not None and sampler.deterministic:
        yield "sampler.deterministic cannot hold with sampler.url: a server batches requests as they arrive."
    files = {
        "model.chat_template": config.model.chat_template,
        "algorithm.prompts": algorithm.prompts_file,
        "train.deepspeed_config": train.deepspeed_config,
        "sft.data": None if is_unnamed(sft.data) else sft.data,
    }
    yield from (f"{key}: no such file: {path}" for key, path in files.items() if path and not Path(path).is_file())


def _experience_problems(algorithm: AlgorithmConfig) -> Iterator[str]:
    if algorithm.reflection != "model" and algorithm.lesson == "replace":
        yield (
            "algorithm.lesson=replace needs a prompt written by the model: set algorithm.reflection=model, "
            "or algorithm.lesson=append."
        )
    if not algorithm.may_reflect and algorithm.reflector != "policy":
        yield f"algorithm.reflector has nothing to write with algorithm.reflection={algorithm.reflection}."
    if algorithm.reflect_in == "attempt" and not (algorithm.may_reflect and algorithm.reflector == "policy"):
        yield (
            "algorithm.reflect_in=attempt continues the policy's own chat, so it needs algorithm.reflection=model "
            "and algorithm.reflector=policy."
        )
    if algorithm.reflection == "none" and algorithm.weights.on_policy:
        yield "algorithm.weights.on_policy has no teacher with algorithm.reflection=none: the retry reads nothing new."
    if algorithm.memory != "bank":
        return
    if algorithm.reflection == "none":
        yield "algorithm.memory=bank would stay empty with algorithm.reflection=none, which writes no lesson."
    if algorithm.lesson == "replace":
        yield "algorithm.memory=bank gives a retry several lessons to read: set algorithm.lesson=append."
    if algorithm.retries == 1:
        yield (
            "algorithm.memory=bank needs algorithm.retries of 2 or more: the first retry reads the bank, "
            "and only later ones write new lessons."
        )


def _replay_problems(config: Config) -> Iterator[str]:
    if config.algorithm.lesson == "replace":
        yield "algorithm.retry_from=mistake puts the lesson after the replayed turns: set algorithm.lesson=append."
    if config.algorithm.weights.on_policy:
        yield (
            "algorithm.weights.on_policy scores a whole failed attempt under its retry's prompt, and with "
            "algorithm.retry_from=mistake that prompt holds part of the attempt. Turn one of them off."
        )
    if any(source.name == "agent" and source.weight for source in config.env.sources.values()):
        yield (
            "algorithm.retry_from=mistake cannot go with env.name=agent: an outside agent builds its own prompts, in "
            "any order, so its calls are no sequence of turns to resume. Use algorithm.retry_from=start, or an erl.Env."
        )


def next_turn_problems(config: Config) -> Iterator[str]:
    if config.algorithm.lesson == "replace":
        yield "algorithm.retry_from=end puts the lesson after the failed turns: set algorithm.lesson=append."
    if config.algorithm.weights.on_policy:
        yield (
            "algorithm.weights.on_policy scores a failed attempt under its retry's prompt, and with "
            "algorithm.retry_from=end that prompt holds the attempt. Turn one of them off."
        )
    if any(source.name in ("agent", "logs") and source.weight for source in config.env.sources.values()):
        yield (
            "algorithm.retry_from=end goes on with the chat of an erl.Env, and env.name=agent and env.name=logs have "
            "none. Use algorithm.retry_from=start."
        )


def _lessons_only_problems(config: Config) -> Iterator[str]:
    algorithm = config.algorithm
    if algorithm.name != "erl":
        yield f"algorithm.lessons_only needs the retries of algorithm.name=erl, and {algorithm.name} has none."
    if algorithm.memory is False or (algorithm.memory is True and algorithm.reflection != "model"):
        yield "algorithm.lessons_only would keep no lesson with this algorithm.memory. Use `bank`."
    about_training = {
        "algorithm.reflection=auto": algorithm.reflection == "auto",
        "sft.steps": config.sft.steps,
        "run.keep_best": config.run.keep_best,
        "run.start_from": config.run.start_from,
        "algorithm.weights.teacher": algorithm.weights.teacher,
        "algorithm.reflector=frozen": algorithm.reflector == "frozen",
    }
    for key, value in about_training.items():
        if value:
            yield f"algorithm.lessons_only changes no weights, so it cannot go with {key}."


def _staleness_problems(config: Config) -> Iterator[str]:
    if config.algorithm.supervised:
        yield "rollout.max_staleness carries sampled episodes over an update, and algorithm.name=sft samples none."
    if config.algorithm.lessons_only:
        yield "rollout.max_staleness carries episodes over an update, and algorithm.lessons_only makes none."
    if config.sampler.deterministic:
        yield "sampler.deterministic cannot hold with rollout.max_staleness: a step trains what happens to end first."


def _log_problems(config: Config) -> Iterator[str]:
    algorithm = config.algorithm
    if algorithm.name == "rl":
        yield "algorithm.name=rl compares attempts that the model plays, and logs have none. Use erl."
    if algorithm.reflection == "auto":
        yield "algorithm.reflection=auto weighs retries against attempts that the model plays, and logs have none."
    if (algorithm.supervised or config.sft.steps) and not config.sft.data:
        yield "Logs have no expert for SFT. To imitate their good replies, name those chats with sft.data."
    if not config.env.played and (algorithm.weights.on_policy or algorithm.weights.teacher):
        yield (
            "algorithm.weights.on_policy and algorithm.weights.teacher score replies that the model has just sampled. "
            "For logged ones there is algorithm.weights.hindsight."
        )


def _weights_in_use(config: Config) -> tuple[float, ...]:
    algorithm = config.algorithm
    if algorithm.supervised:
        return (algorithm.weights.distill,)
    weights = algorithm.weights
    if not config.env.logged:
        weights = dataclasses.replace(weights, keep=0, hindsight=0)
    elif not config.env.played:
        return weights.distill, weights.keep, weights.hindsight
    if algorithm.name == "rl":  # these terms need a retry
        weights = dataclasses.replace(weights, reflection=0, second=0, distill=0, on_policy=0)
    return dataclasses.astuple(weights)


def config_warnings(config: Config) -> Iterator[str]:
    """Settings that run, but probably not as their user meant."""
    algorithm = config.algorithm
    for key in ("stop_at", "patience"):
        if getattr(config.eval, key) and not config.eval.every:
            yield f"eval.{key} has no effect, as eval.every is 0."
    if algorithm.supervised or algorithm.lessons_only:
        return
    if algorithm.name == "rl" and algorithm.reflection == "auto":
        yield "algorithm.name=rl never retries, so algorithm.reflection=auto does nothing. Set algorithm.name=erl."
    elif algorithm.name == "rl" and (algorithm.chains or algorithm.reflector != "policy" or algorithm.memory == "bank"):
        yield "algorithm.name=rl never retries, so the settings for chains, the reflector and the bank do nothing."
    if algorithm.name == "rl" and algorithm.retry_from != "start":
        yield "algorithm.name=rl never retries, so algorithm.retry_from does nothing."
    if not algorithm.served_reflector and algorithm.reflector_server != ReflectorServerConfig():
        yield "algorithm.reflector_server does nothing unless algorithm.reflector is a URL."
    if not algorithm.served_reviser and algorithm.reviser_server != ReviserServerConfig():
        yield "algorithm.reviser_server does nothing unless algorithm.reviser is a URL."
    if not config.env.logged and (algorithm.served_reviser or algorithm.weights.hindsight):
        yield "algorithm.reviser and algorithm.weights.hindsight do nothing without env.name=logs."
    if not config.env.played:
        return
    retries_need_no_group = algorithm.name == "erl" and algorithm.judges_retries_by_first_attempts
    needs_group = algorithm.estimator in GROUP_ESTIMATORS and not (retries_need_no_group or algorithm.weights.teacher)
    if config.rollout.group_size == 1 and needs_group:
        yield (
            f"With rollout.group_size=1, {algorithm.estimator} has no other episode to compare with: "
            "group advantages are all 0."
        )
    if algorithm.ratio == "sequence" and config.train.updates_per_step == 1:
        yield "algorithm.ratio=sequence changes nothing with train.updates_per_step=1: every ratio is exactly 1."
    stays_on_policy = config.train.updates_per_step == 1 and not config.rollout.max_staleness
    if algorithm.loss in ("cispo", "dppo") and stays_on_policy:
        yield (
            f"algorithm.loss={algorithm.loss} hardly differs from clipped with train.updates_per_step=1 and no "
            "rollout.max_staleness: every ratio is 1, but for the sampler's rounding."
        )
    if algorithm.length_penalty and algorithm.divide_by_std and algorithm.estimator in ("grpo", "gigpo"):
        yield (
            "Where a group's attempts all earn the same, algorithm.divide_by_std gives algorithm.length_penalty the "
            "weight of a whole reward, however small it is. Set algorithm.divide_by_std=false."
        )
    if algorithm.gamma is not None and algorithm.estimator in ("grpo", "rloo"):
        yield f"algorithm.gamma is not used by {algorithm.estimator}, which compares whole attempts."
    if algorithm.name == "erl" and algorithm.weights.on_policy and not algorithm.weights.first:
        yield "On-policy distillation is known to be unstable without the RL term: keep algorithm.weights.first."
    if algorithm.name == "rl" and (
        algorithm.weights.on_policy or (algorithm.leak_guard and not algorithm.weights.teacher)
    ):
        yield "algorithm.weights.on_policy and algorithm.leak_guard act on retries, and algorithm.name=rl has none."
