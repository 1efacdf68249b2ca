"""The same numbers through an installed TRL's own trainers."""

import numpy as np
import pytest
import torch
from pytest import approx

from erl.config.schema import AlgorithmConfig
from erl.credit.estimators import ESTIMATORS, Trajectory
from tests import made, naive, needs, tiny

pytestmark = needs.package("trl")

REWARDS = [1, 0, 0, 0.25, 0.5, 0.5, 0.5, 0.5, 0, 1, 1, 0.75]
PROMPTS = [{"prompt": prompt} for prompt in ("sun echo", "moon echo", "star echo") for _ in range(4)]


def trl_batch(name, model, folder, **options):
    import trl
    from datasets import Dataset

    shared = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": "none", "beta": 0.0}
    sizes = {"num_generations": 4, "per_device_train_batch_size": 12, "max_completion_length": 5, "temperature": 0.7}
    config = getattr(trl, f"{name}Config")(str(folder), **shared, **sizes, **options)
    trainer = getattr(trl, f"{name}Trainer")(
        naive.load(model), lambda **_: REWARDS, config, Dataset.from_list(PROMPTS), processing_class=tiny.tokenizer()
    )
    trainer.model.train()
    return trainer, trainer._generate_and_score_completions(PROMPTS)


@pytest.mark.parametrize("name", ["GRPO", "RLOO"])
def test_advantages_match(name, model, tmp_path):
    trajectories = [Trajectory(index // 4, [reward], [1]) for index, reward in enumerate(REWARDS)]
    ours = [each.advantages[0] for each in ESTIMATORS[name.lower()].estimate(trajectories, AlgorithmConfig())]
    # TRL adds 1e-4 to the standard deviation, and we add 1e-6.
    assert ours == approx(
        trl_batch(name, model, tmp_path)[1]["advantages"].tolist(), rel=3e-4 if name == "GRPO" else 1e-5, abs=1e-7
    )


@pytest.mark.parametrize("ratio", ["token", "sequence"])
def test_the_clipped_loss_and_its_gradient_match(ratio, model, tmp_path):
    options = {"loss_type": "dapo", "epsilon": 0.2, "epsilon_high": 0.28, "importance_sampling_level": ratio}
    trainer, batch = trl_batch("GRPO", model, tmp_path, **options)
    old = batch["old_per_token_logps"] = torch.rand(batch["completion_ids"].shape) * 2 - 3.5
    trainer.current_gradient_accumulation_steps = 1
    loss = trainer._compute_loss(trainer.model, batch)
    samples = []
    for index, length in enumerate(batch["completion_mask"].sum(1).tolist()):
        prompt = batch["prompt_ids"][index][batch["prompt_mask"][index].bool()].tolist()
        ids, scores = prompt + batch["completion_ids"][index, :length].tolist(), np.array(old[index, :length].tolist())
        samples.append(
            made.sample(
                ids,
                range(len(prompt), len(ids)),
                batch["advantages"][index].item(),
                0.7,
                old_logprobs=scores,
                clipped=True,
            )
        )
    learner, tokens = made.learner(model, f"algorithm.ratio={ratio}"), int(batch["completion_mask"].sum())
    update = learner.update(samples, tokens, 1e-3)
    assert 0 < update.sums["clipped"] < tokens
    assert update.sums["loss"] / tokens == approx(loss.item(), abs=1e-5)
    assert naive.gap(made.first_gradient(learner), naive.gradient(trainer.model, loss)) < 1e-4
