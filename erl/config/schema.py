"""Every setting, with its default and meaning. docs/configuration.md is generated from this file."""

from __future__ import annotations

from dataclasses import InitVar, dataclass
from typing import Any, Literal

from erl.config.fields import Code, setting

NAMED_PROMPTS = ("bare", "rulebook", "research", "brief")
REFLECTOR_KEY_VARIABLE = "ERL_REFLECTOR_API_KEY"
REVISER_KEY_VARIABLE = "ERL_REVISER_API_KEY"
DEMO_MODEL = "demo"  # the name of the tiny model that erl.demo makes


@dataclass(frozen=True)
class ModelConfig:
    name: str = setting(
        "HuggingFaceTB/SmolLM2-135M-Instruct", "A hub id, a model folder, a run folder, or `demo` for the tiny one."
    )
    dtype: Literal["auto", "float32", "bfloat16"] = setting(
        "auto", "Type of the arithmetic; `auto` is bfloat16 where the hardware has it. Master weights are float32."
    )
    lora_rank: int = setting(0, "Train a LoRA adapter of this rank on the linear layers; 0 trains all.", at_least=0)
    lora_alpha: float | None = setting(None, "The adapter's scale is alpha / rank; null is twice the rank.", above=0)
    lora_targets: tuple[str, ...] = setting(
        (), "Names of the layers that get the adapter, or of blocks that hold them; none is every linear layer."
    )
    chat_template: str | None = setting(None, "A Jinja file to use in place of the model's chat template.")
    template_options: dict[str, Any] = setting({}, "Variables for the template, such as `enable_thinking: false`.")
    history: Literal["served", "sampled"] = setting(
        "served", "Earlier turns as a server would show them, or with every sampled token, thoughts included."
    )
    trust_remote_code: bool = setting(False, "Run code that comes with the model.", free=True)


@dataclass(frozen=True)
class SourceConfig:
    """One environment and its tasks."""

    name: str | Code = setting("frozenlake", "A built-in environment, `module:Class` or `file.py:Class`.")
    train: str | None = setting(None, "Training tasks. Null: generated or downloaded ones, where there are any.")
    eval: str | None = setting(None, "Evaluation tasks, likewise.", free=True)
    encoding: str | None = setting(None, "Of its files that are not Unicode, such as `cp1252`.", free=True)
    max_turns: int = setting(8, "Model calls in an attempt.", at_least=1)
    options: dict[str, Any] = setting({}, "The environment's own settings; keyword arguments for a class of yours.")
    weight: float = setting(1.0, "In `env.mix`: the share of training tasks. 0 only evaluates.", at_least=0)
    run_in: Literal["auto", "inline", "thread", "process"] = setting(
        "auto", "Where steps run. `auto` is the environment's own choice, and `thread` for a class of yours.", free=True
    )
    workers: int | None = setting(
        None, "Worker processes a rank; null follows the cores, or is 64 for an agent.", free=True, at_least=1
    )
    timeout: float = setting(
        300.0, "Seconds for one reset or step, or for an agent between two model calls.", free=True, above=0
    )

    @property
    def has_required_rewards(self) -> bool:
        """Whether an attempt succeeds just when they all do. A table's `rewards` always have one."""
        return self.name == "table" and bool(self.options.get("rewards"))


@dataclass(frozen=True)
class EnvConfig(SourceConfig):
    mix: dict[str, SourceConfig] = setting(
        {}, "Named sources, each with the keys above, to use in place of `env.name`. Each is evaluated apart."
    )
    concurrency: int | None = setting(None, "Attempts at once on a rank; null is 512.", free=True, at_least=1)
    max_error_share: float = setting(
        0.5,
        "Stop when faults end more than this share of a step's first attempts, or of its retries.",
        free=True,
        at_least=0,
        at_most=1,
    )

    @property
    def sources(self) -> dict[str, SourceConfig]:
        return self.mix or {self.name.rpartition(":")[2]: self}

    @property
    def logged(self) -> list[str]:
        """The sources whose first attempts in training are read from logs."""
        return [name for name, source in self.sources.items() if source.name == "logs" and source.weight]

    @property
    def played(self) -> list[str]:
        """Those whose first attempts in training are sampled."""
        return [name for name, source in self.sources.items() if source.name != "logs" and source.weight]


@dataclass(frozen=True)
class RolloutConfig:
    group_size: int = setting(4, "Episodes for each task.", at_least=1)
    temperature: float = setting(0.7, "Training draws from exactly softmax(logits / temperature).", above=0)
    reflection_temperature: float | None = setting(None, "The same for reflections; null follows it.", above=0)
    max_turn_tokens: int = setting(256, "Sampled tokens in a reply.", at_least=1)
    max_reflection_tokens: int = setting(512, "Sampled tokens in a reflection.", at_least=1)
    max_context_tokens: int = setting(8192, "Tokens in an attempt; at most the model's own limit.", at_least=2)
    ignore_eos: bool = setting(False, "Replies of fixed length, for benchmarks.")
    max_staleness: int = setting(
        0, "Steps by which an episode's weights may lag; at 0 a step waits for its slowest.", free=True, at_least=0
    )


@dataclass(frozen=True)
class SamplerConfig:
    backend: Literal["auto", "vllm", "transformers"] = setting(
        "auto", "`auto` is vLLM on a GPU or with `sampler.url`, and transformers elsewhere.", free=True
    )
    deterministic: bool = setting(False, "Repeat bit for bit, by running environment steps one at a time.", free=True)
    fused: bool = setting(
        True, "Let the `transformers` sampler join its matrix products, and use its kernels for a CPU.", free=True
    )
    drafts: bool = setting(
        True, "Let that sampler guess tokens from the step's other replies. The draws stay the same.", free=True
    )
    url: str | None = setting(None, "A vLLM server to sample from.", free=True)
    weights_dir: str | None = setting(None, "A folder that the server reads too; null is in the run.", free=True)
    timeout: float = setting(600.0, "Seconds to wait for one answer from the server.", free=True, above=0)
    retries: int = setting(5, "Further tries of a failed call to the server.", free=True, at_least=0)
    cache_gb: float | None = setting(
        None, "Bound on the key-value cache; null is 2 on a CPU, and follows `gpu_share` on a GPU.", free=True, above=0
    )
    gpu_share: float | None = setting(
        None, "Share of a GPU's memory for the sampler; null is what the plan leaves.", free=True, above=0, at_most=1
    )


@dataclass(frozen=True)
class WeightsConfig:
    first: float = setting(1.0, "Weight of first attempts. 0 turns a term off.", at_least=0)
    reflection: float = setting(1.0, "Weight of reflections.", at_least=0)
    second: float = setting(1.0, "Weight of retries.", at_least=0)
    distill: float = setting(1.0, "Weight of retries trained without their lesson.", at_least=0)
    on_policy: float = setting(0.0, "Weight of on-policy distillation.", at_least=0)
    teacher: float = setting(0.0, "Weight of the KL to `algorithm.teacher`, on first attempts.", at_least=0)
    keep: float = setting(1.0, "Weight of logged replies that went well.", at_least=0)
    hindsight: float = setting(0.0, "Weight of logged failures, scored again after their feedback.", at_least=0)


@dataclass(frozen=True)
class CriticConfig:
    learning_rate: float | None = setting(None, "Null is ten times `train.learning_rate`, up to 1e-3.", above=0)
    warmup_steps: int = setting(0, "Steps at the start that train the critic alone.", at_least=0)
    clip: float = setting(0.5, "How far the clipped value loss lets a value move in one step.", above=0)
    lam: float = setting(1.0, "Lambda of GAE.", at_least=0, at_most=1)
    whiten: bool = setting(False, "Whiten GAE advantages over the batch.")


@dataclass(frozen=True)
class ReflectorServerConfig:
    model: str | None = setting(None, "The model's name on its server; null names none.")
    key_variable: str = setting(
        REFLECTOR_KEY_VARIABLE, "The environment variable that holds the server's key, if it needs one.", free=True
    )
    request: dict[str, Any] = setting({}, "More fields for each request. Null takes out one of ours.")
    concurrency: int = setting(16, "Requests at once from a rank.", free=True, at_least=1)
    timeout: float = setting(120.0, "Seconds to wait for one answer.", free=True, above=0)
    retries: int = setting(5, "Further tries when the server is busy or out of reach.", free=True, at_least=0)


@dataclass(frozen=True)
class ReviserServerConfig(ReflectorServerConfig):
    key_variable: str = setting(
        REVISER_KEY_VARIABLE, "The environment variable that holds the server's key, if it needs one.", free=True
    )


@dataclass(frozen=True)
class Served:
    """A model that the algorithm calls on a server."""

    role: Literal["reflector", "reviser"]
    url: str
    options: ReflectorServerConfig

    @property
    def key(self) -> str:
        return f"algorithm.{self.role}"

    @property
    def has_default_key(self) -> bool:
        return self.options.key_variable == type(self.options)().key_variable


@dataclass(frozen=True)
class AlgorithmConfig:
    name: Literal["erl", "rl", "sft"] = setting("erl", "`rl` never retries; `sft` trains on demonstrations.")
    estimator: Literal["grpo", "rloo", "reinforce_pp", "ppo", "gigpo"] | Code = setting("grpo", "Gives the advantages.")
    loss: Literal["clipped", "cispo", "dppo"] | Code = setting("clipped", "The loss of each token that RL trains.")
    length_penalty: float = setting(
        0.0, "What RL takes off the reward for a reply of `rollout.max_turn_tokens`; less for a shorter.", at_least=0
    )
    entropy_bonus: float = setting(
        0.0, "Weight of the policy's entropy at those tokens, taken off the loss.", at_least=0
    )
    kl: float = setting(0.001, "Weight of the KL to the starting model. With 0 no reference is loaded.", at_least=0)
    memory: bool | Literal["bank"] | Code = setting(
        True, "`true` shows the reflector the latest lesson that worked. `bank` gives the first retry the best three."
    )
    reflection: Literal["model", "feedback", "transcript", "none", "auto"] = setting(
        "model",
        "What a retry reads: a model's lesson, the feedback alone, the failed transcript, or nothing. `auto` retries "
        "lost tasks in the way that gains most for its cost, and hardly at all if none pays.",
    )
    reflector: str = setting(
        "policy",
        "Who writes the lesson: `policy`, `frozen` (the starting model), or an OpenAI-compatible server's URL.",
    )
    reflect_in: Literal["new_chat", "attempt"] = setting(
        "new_chat",
        "`attempt` asks for the lesson as a further turn of the failed attempt, whose tokens are then shared.",
    )
    reflector_server: ReflectorServerConfig = setting(ReflectorServerConfig(), "")
    reviser: str = setting(
        "frozen", "Who revises a logged failure: `frozen` (the starting model), or an OpenAI-compatible server's URL."
    )
    reviser_server: ReviserServerConfig = setting(ReviserServerConfig(), "")
    retries: int = setting(
        1, "Most retries in a chain. Each reads all lessons so far, and a success ends it.", at_least=1
    )
    retry_per: Literal["episode", "task", "lost_task"] = setting(
        "episode",
        "`task` gives one chain to a task of whose first attempts under half succeeded, and `lost_task` to one of "
        "which none did.",
    )
    retry_from: Literal["start", "mistake", "end"] = setting(
        "start",
        "`mistake` replays the turns before the one that the environment or the reflection blames. `end` begins the "
        "task again as the next turn of the failed chat.",
    )
    lessons_only: bool = setting(False, "Gather lessons in the memory, and train nothing. Evaluation reads them.")
    lesson: Literal["append", "replace"] = setting("append", "Add the lesson to the system prompt, or replace it.")
    prompts: str | None = setting(
        None, "A file of prompts; or `rulebook` (grids), `research` (search), `brief` (revisions) or `bare` (no prose)."
    )
    weights: WeightsConfig = setting(WeightsConfig(), "")
    teacher: str = setting(
        "frozen", "For `weights.teacher`: `frozen` (the starting model), `average` (of the policy), or a model's name."
    )
    divide_by_std: bool = setting(True, "Divide group advantages by the group's standard deviation.")
    gamma: float | None = setting(
        None, "Discount: a turn's for `gigpo` (null is 0.95), else a token's (null is 1).", at_least=0, at_most=1
    )
    turn_weight: float = setting(1.0, "Weight of `gigpo`'s advantage among turns.", at_least=0)
    critic: CriticConfig = setting(CriticConfig(), "")
    ratio: Literal["token", "sequence"] = setting("token", "The importance ratio; `sequence` is GSPO.")
    repair: Literal["none", "min", "project"] = setting("none", "Make a group's shared tokens cancel again.")
    clip_low: float = setting(0.2, "The ratio is clipped at 1 - this.", at_least=0, at_most=1)
    clip_high: float = setting(0.28, "The ratio is clipped at 1 + this.", at_least=0)
    max_correction: float = setting(2.0, "Cap on the weight pi_old / pi_sampler.", at_least=1)
    retry_baseline: Literal["group", "first"] = setting("group", "`first` is the mean reward of first attempts.")
    distill_when: Literal["better", "rewarded", "succeeded"] = setting(
        "better",
        "Which retries are imitated. `better`: one that succeeded, or beat all its task's first attempts with no "
        "required reward failed. `rewarded`: any with a reward, as in the paper.",
    )
    on_policy_clip: float = setting(
        1.0, "Bound on a token's weight in on-policy distillation and in hindsight.", above=0
    )
    leak_guard: bool = setting(False, "Keep lessons that hold the gold answer out of memory and distillation.")

    @property
    def supervised(self) -> bool:
        return is_supervised(self.name)

    @property
    def loss_is_users(self) -> bool:
        return ":" in self.loss

    @property
    def prompts_file(self) -> str | None:
        return None if self.prompts in NAMED_PROMPTS else self.prompts

    @property
    def served_reflector(self) -> Served | None:
        is_served = self.reflector not in ("policy", "frozen")
        return Served("reflector", self.reflector, self.reflector_server) if is_served else None

    @property
    def served_reviser(self) -> Served | None:
        return None if self.reviser == "frozen" else Served("reviser", self.reviser, self.reviser_server)

    @property
    def teacher_is_named(self) -> bool:
        return self.teacher not in ("frozen", "average")

    @property
    def may_reflect(self) -> bool:
        return self.reflection in ("model", "auto")

    @property
    def retried(self) -> Literal["episode", "task", "lost_task"]:
        """`retry_per`, which `reflection: auto` overrules."""
        return "lost_task" if self.reflection == "auto" else self.retry_per

    @property
    def chains(self) -> bool:
        """Whether a task's retries are links of a chain, and so no group that could be compared within itself."""
        return self.retries > 1 or self.retried != "episode"

    @property
    def judges_retries_by_first_attempts(self) -> bool:
        """Retries that begin at different turns are no group either."""
        return self.chains or self.retry_from == "mistake" or self.retry_baseline == "first"


def is_supervised(algorithm: str | None) -> bool:
    """Whether this `algorithm.name` imitates demonstrations, and draws no training episodes from the policy."""
    return algorithm == "sft"


@dataclass(frozen=True)
class SftConfig:
    data: str | None = setting(None, "A file of chats to imitate; null uses the environment's expert.")
    encoding: str | None = setting(None, "Of that file, if it is not Unicode.", free=True)
    demonstrations: int | None = setting(None, "How many to use; null is all.", at_least=1)
    steps: int = setting(0, "Steps of SFT to run before `rl` or `erl`.", at_least=0)
    batch_size: int = setting(16, "Demonstrations in each of those steps.", at_least=1)
    learning_rate: float = setting(1e-5, "Rate in those steps.", above=0)
    budget: int | None = setting(None, "RL gets budget - cost x demonstrations tasks; null is no limit.", at_least=1)
    cost: int = setting(10, "What a demonstration costs, in RL tasks.", at_least=0)


@dataclass(frozen=True)
class TrainConfig:
    steps: int = setting(
        100, "Steps of collecting and updating. On logs alone the default is one pass over them.", free=True, at_least=1
    )
    max_tokens: int | None = setting(
        None, "End with the step that brings the sampled and trained tokens to this.", free=True, at_least=1
    )
    max_seconds: float | None = setting(
        None, "The same for the steps' time. Loading and evaluating do not count.", free=True, above=0
    )
    tasks_per_step: int = setting(64, "Tasks in a step, over all ranks.", at_least=1)
    task_order: Literal["shuffled", "adaptive"] = setting(
        "shuffled", "`adaptive` seldom draws a task that is always won, or long lost by first attempts and retries."
    )
    learning_rate: float = setting(1e-6, "AdamW's rate at the end of the warm-up.", above=0)
    schedule: Literal["constant", "linear", "cosine"] = setting(
        "constant", "How the rate falls from there, towards 0 at `train.steps`."
    )
    warmup_steps: int = setting(0, "Steps over which the rate rises.", at_least=0)
    guard: bool = setting(
        True, "Take back an update that wrecks the policy and lower the rate; end a run with no gradient.", free=True
    )
    weight_decay: float = setting(0.0, "AdamW's decay.", at_least=0)
    max_grad_norm: float = setting(1.0, "The gradient is clipped to this norm; 0 never clips.", at_least=0)
    updates_per_step: int = setting(1, "Optimiser steps on each batch.", at_least=1)
    minibatches: int = setting(1, "Parts that a batch's tasks are cut into; updates take them in turn.", at_least=1)
    micro_batch_tokens: int = setting(
        8192,
        "Distinct tokens in a pass. A longer row goes alone, or with those that share a long prefix with it.",
        free=True,
        at_least=1,
    )
    share_prefixes: bool = setting(True, "Compute a prefix that rows share once.", free=True)
    gradient_checkpointing: bool | int | Literal["auto"] = setting(
        "auto", "Recompute all layers, none, or so many. `auto` is the fewest that fit.", free=True, at_least=0
    )
    compile: bool | Literal["auto"] = setting("auto", "Fuse element-wise work. `auto` is on a GPU.", free=True)
    varlen: bool = setting(True, "In bfloat16, make one attention call a layer.", free=True)
    cast_once: bool = setting(True, "Cast weights to bfloat16 once an update, below ZeRO stage 3.", free=True)
    offload_reference: bool = setting(
        True, "Below ZeRO stage 3, keep the reference off the GPU except while it scores.", free=True
    )
    zero_stage: Literal["auto", "none", 0, 1, 2, 3] = setting(
        "auto", "`auto` is DeepSpeed's lowest stage that fits, and `none` on one CPU rank.", free=True
    )
    offload: bool = setting(False, "Keep the optimiser's state in host memory.", free=True)
    deepspeed_config: str | None = setting(None, "A DeepSpeed JSON file to lay over our settings.", free=True)
    ranks: int | Literal["auto"] = setting("auto", "Ranks that `erl-train` starts: one a GPU.", free=True, at_least=1)


@dataclass(frozen=True)
class EvalConfig:
    every: int = setting(10, "Evaluate before step 1, every so many steps and at the end; 0 never.", at_least=0)
    samples: int = setting(4, "First attempts at each task.", at_least=1)
    tasks: int | None = setting(None, "Use a fixed sample of this many tasks of each set; null is all.", at_least=1)
    temperature: float | None = setting(None, "0 is greedy; null is `rollout.temperature`.", at_least=0)
    top_p: float = setting(1.0, "Nucleus sampling.", above=0, at_most=1)
    top_k: int = setting(0, "Keep the likeliest k tokens; 0 keeps all.", at_least=0)
    stop_at: float | None = setting(None, "End training once `eval/success` reaches this.", above=0, at_most=1)
    patience: int | None = setting(
        None, "End training after so many evaluations in a row with no new best.", at_least=1
    )


@dataclass(frozen=True)
class RunConfig:
    dir: str = setting("runs/run", "The run folder; by default `runs/` and the recipe's name.")
    checkpoint_every: int = setting(10, "Steps between checkpoints; 0 saves only at the end.", at_least=0)
    keep_checkpoints: int = setting(2, "How many to keep.", at_least=1)
    episodes_every: int = setting(1, "Steps between files of episodes; 0 writes none.", at_least=0)
    keep_best: bool = setting(False, "Keep the model with the highest `eval/success` in `best/`. Needs evaluation.")
    start_from: str | None = setting(
        None, "A run folder, or a checkpoint in one, to branch from. Keeps its weights, optimiser, memory and step."
    )
    callbacks: tuple[str | Code, ...] = setting(
        (), "Functions, each `file.py:name`, called after every step with an `erl.FinishedStep`."
    )
    trackers: tuple[Literal["tensorboard", "wandb"], ...] = setting((), "Where metrics also go.")


@dataclass(frozen=True)
class Command:
    """How a config was asked for."""

    recipe: str | None  # the one that it names, if only as a file's `base`
    unsaid: dict[str, Any]  # the settings that it left to that recipe or to the defaults, nested as in a config
    lacks_env: bool = False  # it brings a model or data, and neither a recipe, a file nor an environment


@dataclass(frozen=True)
class Config:
    seed: int = setting(0, "Decides generated tasks, task order and sampling.", at_least=0)
    model: ModelConfig = setting(ModelConfig(), "")
    env: EnvConfig = setting(EnvConfig(), "")
    rollout: RolloutConfig = setting(RolloutConfig(), "")
    sampler: SamplerConfig = setting(SamplerConfig(), "")
    algorithm: AlgorithmConfig = setting(AlgorithmConfig(), "")
    sft: SftConfig = setting(SftConfig(), "")
    train: TrainConfig = setting(TrainConfig(), "")
    eval: EvalConfig = setting(EvalConfig(), "")
    run: RunConfig = setting(RunConfig(), "")
    # No setting, and so no field: it is neither stored nor compared, yet `dataclasses.replace` hands it on.
    command: InitVar[Command | None] = None

    def __post_init__(self, command: Command | None) -> None:
        vars(self)["command"] = command

    @property
    def revises(self) -> bool:
        """Whether training asks for revisions of logged failures."""
        algorithm = self.algorithm
        is_used = algorithm.weights.distill > 0 or algorithm.lessons_only
        return algorithm.name == "erl" and bool(self.env.logged) and is_used


def command_of(config: Config) -> Command:
    """A config that was built by hand, or read from a run folder, leaves nothing unsaid."""
    return vars(config)["command"] or Command(None, {})
