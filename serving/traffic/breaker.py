"""A circuit breaker. It sees outcomes and a clock, and nothing of what it guards."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, Self

State = Literal["closed", "open", "half_open"]


@dataclass(frozen=True)
class Policy:
    failure_threshold: float
    recovery_timeout: float
    window: int
    """The latest calls that count."""
    min_requests: int


class Breaker:
    def __init__(
        self, policy: Policy, clock: Callable[[], float], changed: Callable[[State], None] = lambda _: None
    ) -> None:
        self._policy, self._clock, self._changed = policy, clock, changed
        self.state: State = "closed"
        self._outcomes: deque[bool] = deque(maxlen=policy.window)
        self._probe_at = 0.0
        self._era = 0
        """Counts changes of state. A call that began in an earlier one says nothing of this one."""

    def trial(self) -> Trial:
        """An open breaker allows one call at a time, the probe, once it has rested."""
        if self.state == "open" and self._clock() >= self._probe_at:
            self._become("half_open")
            return Trial(self, self._era)
        return Trial(self, self._era if self.state == "closed" else None)

    def settle(self, era: int | None, worked: bool | None) -> None:
        if era != self._era:
            return
        if self.state == "half_open":
            if worked is False:
                self._probe_at = self._clock() + self._policy.recovery_timeout
            self._become("closed" if worked else "open")
        elif worked is not None:
            outcomes, policy = self._outcomes, self._policy
            outcomes.append(worked)
            enough = len(outcomes) >= min(policy.min_requests, policy.window)
            if not worked and enough and outcomes.count(False) / len(outcomes) >= policy.failure_threshold:
                self._probe_at = self._clock() + policy.recovery_timeout
                self._become("open")

    def _become(self, state: State) -> None:
        before, self.state = self.state, state
        self._era += 1
        self._outcomes.clear()
        if "closed" in (before, state):
            self._changed(state)


class Trial:
    """One call, in a `with` block. Unless `worked` is set, it counts for nothing, as a client's mistake must."""

    __slots__ = ("_breaker", "_era", "allowed", "worked")

    def __init__(self, breaker: Breaker, era: int | None) -> None:
        self._breaker, self._era = breaker, era
        self.allowed = era is not None
        self.worked: bool | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._breaker.settle(self._era, self.worked)
