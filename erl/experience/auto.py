"""`algorithm.reflection=auto`: which kind of retry a lost task gets, if any, by what each has gained for its cost."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

from erl.config.schema import Config
from erl.experience.arms import Arm, Group, Tally, arms_for, is_lost, step_yield, tally_first_attempts, tally_retries

_KEPT = 0.85  # of a tally, when a step adds to it: what a model can do changes as it learns
_ENOUGH_GAINS = 3  # of late. With fewer there is hardly a gradient, and so nothing better to spend on than lessons
_RELIABLE = 0.2  # a retry with this chance is kept at any cost: first attempts may never find what lost tasks need
_ARM_EVIDENCE = 0.5  # what a retry's gain counts towards those, as the arms must also be told apart
_TRIAL_SHARE = 0.05  # of the run's cost, for the arms that are not chosen
_TRIAL_STRIDE = 4  # beside a chosen arm, a trial takes one task in so many


class Chooser:
    """Its choices follow from the episodes of earlier steps, which every rank has."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._arms = arms_for(config)
        if config.algorithm.retry_from == "end":  # every arm then goes on in the failed chat
            self._arms = [replace(arm, next_turn=True) for arm in self._arms if not arm.next_turn]
        self._first = Tally()
        self._lost = 0.0  # of its tasks
        self._gains = 0.0  # of first attempts and arms alike
        self._tallies = {arm.name: Tally() for arm in self._arms}
        self._cost = 0.0  # of all steps, without their trials
        self._trial_costs = dict.fromkeys(self._tallies, 0.0)

    def arm_for(self, step: int, slot: int) -> Arm | None:
        """For the task in this place, should it be lost."""
        place = step + slot  # so that no slot, and with it no source of a mixture, keeps its arm
        chosen = self._chosen()
        if self._is_searching:
            lessons = self._lessons_to_search(chosen)
            return lessons[place % len(lessons)]
        if chosen is not None and place % _TRIAL_STRIDE:
            return chosen
        return self._trial(chosen) or chosen

    def observe(self, groups: Sequence[Group]) -> None:
        """Take in a step's groups."""
        config = self._config
        chosen = self._chosen()
        was_searching = self._is_searching
        first = tally_first_attempts(groups, config)
        self._first = self._first * _KEPT + first
        self._lost = self._lost * _KEPT + sum(map(is_lost, groups))
        self._gains = self._gains * _KEPT + first.gains
        self._cost += first.cost(first.tasks, config)
        for name in self._tallies:
            tally = tally_retries([group for group in groups if _arm_of(group) == name], config)
            if not tally.tasks:
                continue
            self._tallies[name] = self._tallies[name] * _KEPT + tally
            self._gains += tally.gains * _ARM_EVIDENCE
            if was_searching or (chosen is not None and name == chosen.name):
                self._cost += tally.cost(tally.tasks, config)
            else:
                self._trial_costs[name] += tally.cost(tally.tasks, config)

    def metrics(self) -> dict[str, float]:
        """The choice for the next step, and its grounds."""
        chosen = None if self._is_searching else self._chosen()
        metrics = {"auto/searching": float(self._is_searching), "auto/yield/none": self._yield(Tally())}
        for name, tally in self._tallies.items():
            if tally.tasks:
                metrics[f"auto/yield/{name}"] = self._yield(tally)
                metrics[f"auto/won/{name}"] = tally.gains / tally.tasks
        return metrics | {f"auto/chosen/{arm.name}": float(arm == chosen) for arm in self._arms}

    def state(self) -> dict[str, Any]:
        """JSON data for a checkpoint."""
        return {
            "first": asdict(self._first),
            "lost": self._lost,
            "gains": self._gains,
            "tallies": {name: asdict(tally) for name, tally in self._tallies.items()},
            "cost": self._cost,
            "trial_costs": dict(self._trial_costs),
        }

    def restore(self, state: Mapping[str, Any]) -> None:
        """A branch may have other arms."""
        self._first = Tally(**state["first"])
        self._lost = state["lost"]
        self._gains = state["gains"]
        self._cost = state["cost"]
        for name in self._tallies.keys() & state["tallies"].keys():
            self._tallies[name] = Tally(**state["tallies"][name])
            self._trial_costs[name] = state["trial_costs"][name]

    @property
    def _is_searching(self) -> bool:
        return self._gains < _ENOUGH_GAINS

    @property
    def _lost_share(self) -> float:
        return self._lost / self._first.tasks if self._first.tasks else 0.0

    def _lessons_to_search(self, best: Arm | None) -> list[Arm]:
        """Every other task goes to the best so far, or to the arm with a bank, which pays only once that is filled.

        Any other written lesson may cost more than a step, so it waits until first attempts have no gradient.
        """
        has_no_gradient = self._first.tasks > 0 and self._first.gains < 1
        fills_bank = self._config.algorithm.memory == "bank"
        left_out = ("none",) if has_no_gradient or fills_bank else ("none", "model")
        lessons = [arm for arm in self._arms if arm.reflection not in left_out]
        favourite = next(arm for arm in lessons if arm.reads_bank) if fills_bank else best
        return [arm for lesson in lessons for arm in (lesson, favourite)] if favourite else lessons

    def _yield(self, retries: Tally) -> float:
        return step_yield(self._first, retries, self._lost_share, self._config)

    def _chosen(self) -> Arm | None:
        """None if no retry pays."""
        paying = [arm for arm in self._arms if self._pays(self._tallies[arm.name])]
        return max(paying, key=lambda arm: self._yield(self._tallies[arm.name]), default=None)

    def _pays(self, tally: Tally) -> bool:
        return tally.chance > _RELIABLE or self._yield(tally) > self._yield(Tally())

    def _trial(self, chosen: Arm | None) -> Arm | None:
        """The other arms share a budget evenly, and a trial waits until it has been saved up for."""
        tasks = self._config.train.tasks_per_step * self._lost_share / (_TRIAL_STRIDE if chosen else 1)
        costs = {arm: self._expected(arm).cost(max(tasks, 1), self._config) for arm in self._arms if arm != chosen}
        arm = min(costs, key=lambda arm: self._trial_costs[arm.name] + costs[arm])
        saved = _TRIAL_SHARE * self._cost - sum(self._trial_costs.values())
        return arm if costs[arm] <= saved else None

    def _expected(self, arm: Arm) -> Tally:
        """Until it has been tried, it is taken to cost a first attempt, and the longest lesson that may be written."""
        if self._tallies[arm.name].tasks:
            return self._tallies[arm.name]
        rollout = self._config.rollout
        written = rollout.max_reflection_tokens if arm.reflection == "model" else 0
        attempt = replace(self._first, tokens=self._first.tokens / rollout.group_size)
        return attempt + Tally(tokens=written, serial=written) * attempt.tasks


def _arm_of(group: Group) -> str | None:
    return next((episode.rounds[0].arm for episode in group if episode.rounds), None)
