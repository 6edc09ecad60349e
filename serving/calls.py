"""What passes between the protocols and the service: a call, its answer, and the ways in which it is refused."""

from __future__ import annotations

from dataclasses import dataclass

from tensorsmith.errors import InputError, TensorsmithError
from tensorsmith.signature import Batch

RETRY_SECONDS = 1


@dataclass(slots=True)
class Call:
    inputs: Batch
    deadline: float
    """On the event loop's clock."""
    adapter: str | None = None
    version: str | None = None
    """The id of the artifact that must answer."""
    id: str | None = None
    user: str | None = None
    scene: str | None = None
    region: str | None = None
    feature_version: str | None = None


@dataclass(slots=True)
class Answer:
    outputs: Batch
    version: str
    """The id of the artifact that answered."""
    parameters: dict[str, str | int | bool] | None = None
    """What the reply says of how it was made."""
    id: str | None = None
    """Given to a call that had none, where feedback may follow."""


class Refusal(TensorsmithError):
    """An error with an HTTP status of its own."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class Shed(Refusal):
    """Nothing was run, so the client may try again, here or elsewhere."""

    def __init__(self, reason: str, message: str) -> None:
        """`reason` is a metric's label."""
        super().__init__(503, message)
        self.reason = reason


def end_of_wait(now: float, deadline: float) -> float:
    """A queue takes at most half of the time that is left.

    Under overload each request would otherwise start just before its deadline, and none would finish.
    """
    return (now + deadline) / 2


def expired(*, started: bool) -> Refusal:
    if started:
        return Refusal(
            504, "the deadline passed while the request was running. Allow more time, or ask for less"
        )
    return Shed("deadline", "the request could not start in time for its deadline. Try again")


def too_much(problem: str, limit: str, key: str) -> Refusal:
    return Refusal(
        413, f"the request {problem}, and the limit is {limit}. Send less at once, or raise limits.{key}"
    )


def status_of(error: BaseException) -> int:
    if isinstance(error, Refusal):
        return error.status
    return 400 if isinstance(error, InputError) else 500
