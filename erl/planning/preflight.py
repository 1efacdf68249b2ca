"""Everything that can be read and checked before a model loads. Imports no torch, so wrong input is refused at once."""

from __future__ import annotations

import dataclasses
import json
import logging
import math
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from erl.collection.schedule import shuffled
from erl.config.checks import check_config, config_warnings
from erl.config.deepspeed import user_settings
from erl.config.objects import refuse_lost
from erl.config.schema import DEMO_MODEL, AlgorithmConfig, Config, command_of
from erl.envs.catalog import Source, load_sources, prompt_of
from erl.errors import InputError, forget_warnings, require_extra
from erl.experience.memory import open_memory
from erl.experience.prompts import Prompts
from erl.experience.served import server_of
from erl.models.locate import check_trainable, locate_model, locate_teacher, read_model_config
from erl.models.shape import Shape
from erl.planning.demo_architecture import ARCHITECTURE
from erl.planning.fingerprints import code_digests, code_places, evaluation_digest, fingerprints
from erl.planning.from_checkpoints import Export, Lessons, plan_temporary_export, read_lessons
from erl.planning.memory.job import Hardware, Job, rank_count
from erl.planning.memory.plan import Plan, plan_of
from erl.runs.branching import Branch, find_branch
from erl.runs.callbacks import check_callbacks
from erl.runs.history import SFT_STAGE, check_run, flattened, is_run, last_step, step_of
from erl.runs.settings import check_resumable, config_to_train, kept_settings
from erl.runs.weights import MODEL, Wanted, Weights, choose_weights
from erl.sft.chat_files import read_chats
from erl.sft.demonstrations import Demonstration
from erl.system.files import require_utf8
from erl.system.progress import report_progress
from erl.system.secrets import refuse_hidden
from erl.system.user_code import Extension, forget_edited
from erl.tasks.hub import local_path
from erl.types import Task

log = logging.getLogger(__name__)

_LOGS_NEED = (
    "For logs that takes env.options.judge or env.options.reward, and held-out prompts that training does not have; "
    "or else an environment in env.mix, with weight 0."
)


@dataclass(frozen=True)
class Inputs:
    """What it takes to play tasks."""

    config: Config
    model: str  # a hub id or a model folder, or DEMO_MODEL until that has been made
    plan: Plan
    prompts: Prompts
    sources: dict[str, Source]
    eval_tasks: dict[str, list[Task]]

    def tasks_of(self, source: str) -> list[Task]:
        """All that may be played."""
        return self.eval_tasks.get(source, [])


@dataclass(frozen=True)
class EvaluationInputs(Inputs):
    export: Export | None  # where `model` is a checkpoint, which has yet to become a model folder
    lessons: Lessons | None  # for the prompts


@dataclass(frozen=True)
class TrainingInputs(Inputs):
    rl_tasks: dict[str, list[Task]]
    expert_tasks: list[Task]  # for SFT; disjoint from rl_tasks
    chats: list[Demonstration]  # for SFT
    fingerprints: dict[str, str]  # of what is trained on, by config key
    code: dict[str, str]  # a digest of each of the user's files, by its path
    eval_digest: int | None  # see `evaluation_digest`; None if nothing is evaluated
    trained_on: int | None  # how many of `eval_tasks` are in the training data, if that can be known
    branch: Branch | None  # of a run that has yet to save a step of its own after `run.start_from`

    def tasks_of(self, source: str) -> list[Task]:
        demonstrated = self.expert_tasks if self.config.algorithm.supervised else []
        own = [task for task in demonstrated if task.source == source]
        return [*self.rl_tasks.get(source, ()), *own, *super().tasks_of(source)]


AnyInputs = TypeVar("AnyInputs", bound=Inputs)


def read_for_training(config: Config, hardware: Hardware | None = None, *, resuming: bool = True) -> TrainingInputs:
    """With `hardware`, the plan is for that machine, and what is installed on this one is not checked."""
    forget_warnings()
    report_progress("reading the tasks")
    if resuming:
        config = _with_its_runs_settings(config)
    refuse_lost(config, training=True)
    if config.env.train or config.env.eval:
        _require_env(config)
    check_config(config)
    refuse_hidden(config.model.template_options, "model.template_options")
    for key, value in flattened(dataclasses.asdict(config)).items():
        require_utf8(key, json.dumps(value, ensure_ascii=False, default=str))
    forget_edited(code_places(config))
    code = code_digests(config)
    _check_extensions(config.algorithm)
    check_callbacks(config.run.callbacks)
    for warning in (*config_warnings(config), *user_settings(config.train)[1]):
        log.warning(warning)
    only_chats = config.algorithm.supervised and config.sft.data is not None
    chats = _chats(config)
    asked = (message["content"] for chat in chats for message in chat.messages if message["role"] == "user")
    evaluates = config.eval.every > 0
    sources = load_sources(config.env, config.seed, train=not only_chats, evaluation=evaluates, sft_prompts=asked)
    eval_tasks = _eval_tasks(config, sources)
    if config.eval.every and not eval_tasks:
        for key in ("stop_at", "patience"):
            if getattr(config.eval, key):
                raise InputError(f"eval.{key} needs evaluation tasks. Name them with env.eval.")
        if config.env.logged:
            log.warning(f"Nothing is evaluated, and no success rate is claimed. {_LOGS_NEED}")
        else:
            log.warning("env.eval names no tasks, so nothing is evaluated. Name a file, or set eval.every=0.")
    if config.run.keep_best and not eval_tasks:
        raise InputError("run.keep_best needs evaluation. Name its tasks with env.eval, and set eval.every above 0.")
    digests = fingerprints(config, sources, chats)
    eval_digest = evaluation_digest(config, sources, eval_tasks) if eval_tasks else None
    expert_tasks, rl_tasks = _split_tasks(config, sources)
    config = _with_one_pass_over_logs(config, rl_tasks)
    prompts = Prompts(config.algorithm)
    if resuming:
        check_resumable(config, digests)
    model = _starting_model(config.model.name)
    teacher = _shape(locate_teacher(config.algorithm.teacher)) if config.algorithm.teacher_is_named else None
    plan = plan_of(Job(config, _shape(model), hardware or _this_machine(config), teacher))
    if teacher is not None and (teacher.positions or plan.context) < plan.context:
        raise InputError(
            f"algorithm.teacher reads {teacher.positions} tokens. Lower rollout.max_context_tokens to that."
        )
    branch = find_branch(config, plan.job.has_critic, eval_digest) if resuming else None
    if hardware is None:
        _require_extras(config, plan)
    if unseen := prompts.why_memory_is_unseen():
        log.warning(unseen)
    return TrainingInputs(
        config=config,
        model=model,
        plan=plan,
        prompts=prompts,
        sources=sources,
        eval_tasks=eval_tasks,
        rl_tasks=rl_tasks,
        expert_tasks=expert_tasks,
        chats=chats,
        fingerprints=digests,
        code=code,
        eval_digest=eval_digest,
        trained_on=_count_trained_on(config, model, sources, eval_tasks, bool(chats)),
        branch=branch,
    )


def read_for_evaluation(config: Config, step: Wanted = None, lessons_of: Path | None = None) -> EvaluationInputs:
    """Where `model.name` is a run folder, `step` picks among its weights. `lessons_of` is a run folder too."""
    forget_warnings()
    report_progress("reading the tasks")
    require_utf8("model.name", config.model.name)
    refuse_lost(config, training=False)
    _require_env(config)
    check_config(config)
    refuse_hidden(config.model.template_options, "model.template_options")
    forget_edited(code_places(config))
    sources = load_sources(config.env, config.seed, train=False)
    eval_tasks = _eval_tasks(config, sources)
    if not eval_tasks:
        way_out = _LOGS_NEED if config.env.logged else "Name a task file."
        raise InputError(f"env.eval: there are no evaluation tasks. {way_out}")
    weights = _weights_to_evaluate(config.model.name, step)
    model = locate_model(config.model.name) if weights is None else str(weights.folder)
    export = plan_temporary_export(weights, config.model) if weights is not None and weights.is_checkpoint else None
    lessons = None
    if lessons_of is not None:
        of_step = weights.step if weights is not None and weights.run.samefile(lessons_of) else None
        lessons = read_lessons(lessons_of, of_step, config.algorithm, eval_tasks)
    plan = plan_of(Job(config, _shape(export.base if export else model), _this_machine(config), evaluating=True))
    _require_extras(config, plan)
    return EvaluationInputs(config, model, plan, Prompts(config.algorithm), sources, eval_tasks, export, lessons)


def read_for_comparison(new: EvaluationInputs, old: str) -> EvaluationInputs:
    """The model `old` with the tasks, seeds and settings of `new`, and no lesson. It may also name a checkpoint."""
    folder = Path(old).resolve()
    step = step_of(folder.name) if is_run(folder.parent.parent) else None
    name = old if step is None else str(folder.parent.parent)
    config = dataclasses.replace(new.config, model=dataclasses.replace(new.config.model, name=name))
    try:
        return dataclasses.replace(read_for_evaluation(config, step), eval_tasks=new.eval_tasks)
    except InputError as error:
        raise InputError(f"--against: {str(error).removeprefix('model.name: ')}") from error


def sft_stage(inputs: TrainingInputs) -> TrainingInputs:
    """The run of `sft.steps` that comes before RL. The RL run's step 0 is its evaluation."""
    config = inputs.config
    stage = dataclasses.replace(
        config,
        algorithm=type(config.algorithm)(name="sft"),
        sft=dataclasses.replace(config.sft, steps=0),
        train=dataclasses.replace(
            config.train,
            steps=config.sft.steps,
            max_tokens=None,
            max_seconds=None,
            tasks_per_step=config.sft.batch_size,
            learning_rate=config.sft.learning_rate,
            updates_per_step=1,
            minibatches=1,
        ),
        eval=dataclasses.replace(config.eval, every=0, stop_at=None, patience=None),
        run=dataclasses.replace(
            config.run,
            dir=str(Path(config.run.dir) / SFT_STAGE),
            keep_checkpoints=1,
            keep_best=False,
            start_from=None,
            callbacks=(),
        ),
    )
    plan = dataclasses.replace(inputs.plan, job=dataclasses.replace(inputs.plan.job, config=stage))
    return dataclasses.replace(inputs, config=stage, plan=plan, rl_tasks={}, eval_tasks={}, branch=None, code={})


def _with_its_runs_settings(given: Config) -> Config:
    config = config_to_train(given)
    kept = kept_settings(given, config)
    if kept:
        shown = ", ".join(f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in kept.items())
        log.warning(f"{config.run.dir} keeps the settings that it stored, where the command does not say: {shown}.")
    return config


def _require_env(config: Config) -> None:
    if command_of(config).lacks_env:
        raise InputError(
            "Which environment is this for? Set env.name, or name a recipe. "
            "A model or data of your own gets the demo's task and settings only by its name, `demo`."
        )


def _check_extensions(config: AlgorithmConfig) -> None:
    """Loads the user's estimator, loss and memory once, so that a wrong name is refused before a model loads."""
    for key, reference in (("algorithm.estimator", config.estimator), ("algorithm.loss", config.loss)):
        if ":" in reference:
            Extension(key, reference).load()
    open_memory(config)
    for served in (config.served_reflector, config.served_reviser):
        if served and config.name == "erl":
            server_of(served)


def _is_run(name: str) -> bool:
    return name != DEMO_MODEL and is_run(name)


def _starting_model(name: str) -> str:
    model = locate_model(name)
    if model != DEMO_MODEL:
        check_trainable(model)
    if _is_run(name):
        exported = check_run(Path(name)).get("exported_step", 0)
        reached = last_step(Path(name))
        if exported < reached:
            log.warning(
                f"model.name: {name}/{MODEL} holds step {exported}, and that run has reached step {reached}. "
                "erl-export writes its newest weights."
            )
    return model


def _weights_to_evaluate(name: str, step: Wanted) -> Weights | None:
    if _is_run(name):
        return choose_weights(Path(name), step)
    if step is not None:
        raise InputError(f"--step picks among the weights of a run folder, and {name} is none.")
    return None


def _shape(model: str) -> Shape:
    return Shape.of(ARCHITECTURE if model == DEMO_MODEL else read_model_config(model))


def _this_machine(config: Config) -> Hardware:
    return Hardware.here(rank_count(config))


def _require_extras(config: Config, plan: Plan) -> None:
    if plan.backend == "vllm":
        require_extra("vllm", "vllm", "Sampling with vLLM (sampler.backend=transformers does without it)")
    if plan.zero_stage is not None:
        require_extra("deepspeed", "deepspeed", f"ZeRO stage {plan.zero_stage} (train.zero_stage=none does without it)")
    for tracker in () if plan.job.evaluating else config.run.trackers:
        require_extra(tracker, tracker, "run.trackers")


def _eval_tasks(config: Config, sources: dict[str, Source]) -> dict[str, list[Task]]:
    limit = config.eval.tasks
    return {
        name: source.eval if limit is None or limit >= len(source.eval) else shuffled(source.eval, "eval")[:limit]
        for name, source in sources.items()
        if source.eval
    }


def _split_tasks(config: Config, sources: dict[str, Source]) -> tuple[list[Task], dict[str, list[Task]]]:
    """The expert's tasks, and those of RL by source, within the budget."""
    if not (config.algorithm.supervised or config.sft.steps or config.sft.budget):
        return [], {name: source.train for name, source in sources.items()}
    tasks = shuffled([task for source in sources.values() for task in source.train], config.seed, "split")
    demonstrated = _expert_task_count(config, len(tasks))
    practised = _rl_task_count(config, len(tasks) - demonstrated)
    if demonstrated + practised > len(tasks):
        raise InputError(
            f"sft.demonstrations and sft.budget ask for {demonstrated} demonstrated tasks and {practised} "
            f"others for RL, but there are {len(tasks)} training tasks."
        )
    rest = tasks[demonstrated : demonstrated + practised]
    return tasks[:demonstrated], {name: [task for task in rest if task.source == name] for name in sources}


def _with_one_pass_over_logs(config: Config, tasks: dict[str, list[Task]]) -> Config:
    """Unless the command sets the steps. Each logged complaint may be the only one of its kind."""
    is_unsaid = command_of(config).unsaid.get("train", {}).get("steps") == config.train.steps
    if config.env.played or config.algorithm.supervised or not is_unsaid:
        return config
    steps = math.ceil(sum(map(len, tasks.values())) / config.train.tasks_per_step)
    return dataclasses.replace(config, train=dataclasses.replace(config.train, steps=steps))


def _expert_task_count(config: Config, available: int) -> int:
    has_sft = config.algorithm.supervised or config.sft.steps
    if config.sft.data or not has_sft:
        return 0
    return config.sft.demonstrations or available


def _rl_task_count(config: Config, left: int) -> int:
    sft = config.sft
    if config.algorithm.supervised:
        return 0
    if sft.budget:
        return sft.budget - sft.cost * (sft.demonstrations or 0)
    return max(left, 1)


def _count_trained_on(
    config: Config, model: str, sources: dict[str, Source], eval_tasks: dict[str, list[Task]], has_chats: bool
) -> int | None:
    """None where finding none says too little."""
    tasks = [task for members in eval_tasks.values() for task in members]
    count = sum(task.id in sources[task.source].trained_on for task in tasks)
    parent = check_run(Path(config.run.dir)).get("started_from") if is_run(config.run.dir) else None
    inherited = parent or config.run.start_from or is_run(Path(model).parent)
    # With no prompt, a task cannot be sought in the chats, and two seeds may well make the same task.
    hidden = any((has_chats or "seed" in task.data) and not prompt_of(task.data) for task in tasks)
    return None if (inherited or hidden) and not count else count


def _chats(config: Config) -> list[Demonstration]:
    if config.sft.data is None:
        return []
    chats = read_chats(local_path(config.sft.data), config.sft.encoding)
    wanted = config.sft.demonstrations
    if wanted is not None and wanted > len(chats):
        raise InputError(f"sft.demonstrations is {wanted}, but {config.sft.data} has {len(chats)} chats.")
    return chats if wanted is None else shuffled(chats, config.seed, "chats")[:wanted]
