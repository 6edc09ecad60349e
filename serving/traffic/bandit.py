"""Chooses a head for each request of a segment. Plain arithmetic on counts, with its own random numbers."""

from __future__ import annotations

import random
from collections.abc import Sequence
from dataclasses import dataclass, field

MEMORY = 100_000
"""After this many requests a segment halves its counts, so that it follows a change in what users like."""
LEAST_REWARD = 5
"""Until a segment has had this much, nothing tells its heads apart."""


@dataclass(slots=True)
class Arm:
    trials: float = 0.0
    reward: float = 0.0
    owed: float = 0.0
    """Requests that its floor has earned it and that it has not had."""

    @property
    def rate(self) -> float:
        return min(1.0, self.reward / self.trials) if self.trials else 0.0


@dataclass(slots=True)
class Segment:
    """A request that gets no feedback counts as a reward of 0, so clicks alone are enough."""

    arms: dict[str, Arm] = field(default_factory=dict)

    def choose(self, heads: Sequence[str], incumbent: str, floor: float, rng: random.Random | None) -> str:
        """A head that is owed a request comes first. The rest go by Thompson sampling.

        They stay with the incumbent while there is no feedback to go by, or no `rng`.
        """
        if len(self.arms) > len(heads) + 1:
            self.arms = {name: arm for name, arm in self.arms.items() if name in heads or name == incumbent}
        arms = {name: self._arm(name) for name in heads}
        for arm in arms.values():
            arm.owed = min(arm.owed + min(floor, 1 / len(arms)), len(arms))
        neediest = max(arms, key=lambda name: (arms[name].owed, name == incumbent), default=None)
        if neediest is not None and arms[neediest].owed > 0:
            return neediest
        arms[incumbent] = self._arm(incumbent)
        if rng is None or sum([arm.reward for arm in arms.values()]) < LEAST_REWARD:
            return incumbent
        draws = {
            name: rng.betavariate(1 + arm.rate * arm.trials, 1 + (1 - arm.rate) * arm.trials)
            for name, arm in arms.items()
        }
        return max(draws, key=draws.__getitem__)

    def served(self, head: str) -> None:
        arm = self._arm(head)
        arm.trials += 1
        # What a head had beyond its floor is not held against it later.
        arm.owed = max(arm.owed - 1, -1.0)
        if sum([each.trials for each in self.arms.values()]) > MEMORY:
            for each in self.arms.values():
                each.trials /= 2
                each.reward /= 2

    def rewarded(self, head: str, reward: float) -> None:
        if arm := self.arms.get(head):
            arm.reward += reward

    def _arm(self, name: str) -> Arm:
        return self.arms.get(name) or self.arms.setdefault(name, Arm())
