"""The formulas written plainly, a row at a time, on the model's own forward pass. Shares no code with erl."""

import math

import torch
import transformers


def load(path):
    return transformers.AutoModelForCausalLM.from_pretrained(path, attn_implementation="eager", dtype=torch.float32)


def logprobs(model, ids, positions, temperature):
    logits = model(input_ids=torch.tensor([list(ids)]), use_cache=False).logits[0]
    return torch.stack([torch.log_softmax(logits[p - 1] / temperature, -1)[ids[p]] for p in positions])


def entropy(model, sample):
    logits = model(input_ids=torch.tensor([list(sample.ids)]), use_cache=False).logits[0]
    return torch.distributions.Categorical(logits=logits[sample.positions - 1] / sample.temperature).entropy().sum()


def cispo(now, drawn, advantage):
    return -min(math.exp(now.item() - drawn), 5) * advantage * now


def dppo(now, drawn, advantage):
    moved = math.exp(now.item()) - math.exp(drawn)
    dropped = moved > 0.2 if advantage > 0 else moved < -0.2
    return 0.001 * (now - drawn) ** 2 - (0 if dropped else (now - drawn).exp() * advantage)


def sample_loss(model, sample, sequence_ratio=False, loss="clipped"):
    now = logprobs(model, sample.ids, sample.positions, sample.temperature)
    old = now.detach() if sample.old_logprobs is None else torch.tensor(sample.old_logprobs).float()
    total = 0
    for t, advantage in enumerate(sample.advantages.tolist()):
        w = 1 if sample.sampler_logprobs is None else min(math.exp(old[t] - sample.sampler_logprobs[t]), 2)
        rho = (now - old).mean().exp() if sequence_ratio else (now[t] - old[t]).exp()
        if not sample.clipped:
            total += -w * advantage * now[t]
        elif loss == "clipped":
            total += -w * torch.min(rho * advantage, rho.clamp(0.8, 1.28) * advantage)
        else:
            total += {"cispo": cispo, "dppo": dppo}[loss](now[t], float(sample.sampler_logprobs[t]), advantage)
        if sample.kl:
            gap = float(sample.reference_logprobs[t]) - now[t]
            total += sample.kl * (gap.exp() - gap - 1)
    return total


def teacher_kl(model, teacher, row, view):
    """Summed over a row's targets. `view` is the same row as the teacher reads it."""
    total = 0
    for own, other in zip(row.positions, view.positions, strict=True):
        p = (model(input_ids=torch.tensor([row.ids[:own]])).logits[0, -1] / row.temperature).softmax(-1)
        q = (teacher(input_ids=torch.tensor([view.ids[:other]])).logits[0, -1] / row.temperature).softmax(-1).detach()
        order = p.argsort(descending=True)
        for bucket in (*order[:20], order[20:]):
            if bucket.numel():
                total += p[bucket].sum() * (p[bucket].sum() / q[bucket].sum()).log()
    return total


def gradient(model, loss):
    model.zero_grad()
    loss.backward()
    return {name: each.grad.clone() for name, each in model.named_parameters() if each.grad is not None}


def gap(found, expected):
    """The distance between two gradients, as a share of the expected one's norm."""
    assert expected.keys() <= found.keys()
    error = sum((each - expected.get(name, 0)).square().sum() for name, each in found.items())
    return float(error.sqrt() / sum(each.square().sum() for each in expected.values()).sqrt())


def erl_loss(model, reference, episodes, weights, beta, temperature):
    """Section by section as docs/algorithms.md has it, for `grpo`, straight from the episodes."""

    def calls_of(attempt, opening=None):
        """Each call alone, after its whole prompt. `opening` replaces the prompt of the first."""
        rows = {}
        for number, call in enumerate(attempt.calls):
            prompt = rows.get(call.row, ()) + (opening if opening and not number else call.added_ids)
            rows[call.row] = prompt + call.completion.ids
            yield rows[call.row], range(len(prompt), len(rows[call.row])), call.completion.logprobs

    def advantage(reward, rewards):
        rewards = torch.tensor(rewards, dtype=torch.float64)
        return 0.0 if len(set(rewards.tolist())) == 1 else float((reward - rewards.mean()) / (rewards.std() + 1e-6))

    def rl(weight, value, ids, positions, drawn):
        now = logprobs(model, ids, positions, temperature)
        difference = logprobs(reference, ids, positions, temperature).detach() - now
        w = (now.detach() - torch.tensor(drawn)).exp().clamp(max=2)
        return (-weight * value * w * (now - now.detach()).exp() + beta * (difference.exp() - difference - 1)).sum()

    total, count = 0, 0
    for episode in episodes:
        group = [other for other in episodes if other.task.id == episode.task.id]
        first = episode.first
        reflection, second = (episode.rounds[0].reflection, episode.rounds[0].retry) if episode.rounds else (None, None)
        rounds = [e.rounds[0] for e in group if e.rounds]
        count += sum(len(call.completion.ids) for call in first.calls)
        value = advantage(first.reward, [e.first.reward for e in group])
        total += sum(rl(weights["first"], value, *call) for call in calls_of(first))
        if reflection:
            rewards = [each.retry.reward if each.retry else 0 for each in rounds if each.reflection]
            ids = reflection.prompt_ids + reflection.completion.ids
            value = advantage(second.reward if second else 0, rewards)
            total += rl(
                weights["reflection"],
                value,
                ids,
                range(len(reflection.prompt_ids), len(ids)),
                reflection.completion.logprobs,
            )
        if second:
            value = advantage(second.reward, [each.retry.reward for each in rounds if each.retry])
            total += sum(rl(weights["second"], value, *call) for call in calls_of(second))
            better = second.success or all(second.reward > e.first.reward for e in group)
            for ids, positions, _ in calls_of(second, first.calls[0].added_ids) if better else ():
                total += -weights["distill"] * second.reward * logprobs(model, ids, positions, temperature).sum()
    return total / count
