"""Checks a graph or an engine at the limits of its axes."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from tensorsmith.compiler.validation.gates import (
    LOSSLESS_INTEGER_AGREEMENT,
    layout_mismatch,
    lossless_tolerance,
)
from tensorsmith.compiler.validation.measures import masked_in_both
from tensorsmith.compiler.validation.reference import Probe
from tensorsmith.errors import InputError, RunError
from tensorsmith.signature import Array, Batch

Run = Callable[[Batch], Batch]


def check_limits(run: Run, probes: Sequence[Probe], allowed_error: float) -> list[str]:
    """What goes wrong. An error within float noise or `allowed_error` does not; infinity asks only for finite."""
    failures = []
    for probe in probes:
        where = ", ".join(f"{name}={size}" for name, size in probe.sizes.items()) or "its fixed sizes"
        try:
            answers = run(probe.case.inputs)
        except (InputError, RunError) as error:
            failures.append(f"at {where}, {error}")
            continue
        for name, expected in probe.case.expected.items():
            if problem := layout_mismatch(expected, answers[name]) or too_far(
                expected, answers[name], allowed_error
            ):
                failures.append(f"at {where}, {name!r} {problem}")
    return failures


def too_far(expected: Array, actual: Array, allowed_error: float, origin: str = "the source") -> str | None:
    if (
        expected.dtype.kind != "f"
        and (expected == actual).sum() >= LOSSLESS_INTEGER_AGREEMENT * expected.size
    ):
        return None
    # Synthetic inputs may be nonsense to the source. Where it has no answer there is nothing to equal.
    defined = np.isfinite(expected) & ~masked_in_both(expected, actual)
    wanted, found = expected[defined].astype(np.float64), actual[defined].astype(np.float64)
    error = float(np.abs(wanted - found).max(initial=0))
    if not math.isfinite(error):
        return f"is NaN or infinite where {origin} is finite"
    peak = float(np.abs(wanted).max(initial=0))
    tolerance = max(
        allowed_error, lossless_tolerance(expected.dtype, peak) if expected.dtype.kind == "f" else 0
    )
    return (
        f"differs from {origin} by {error:.3g}, and the limit is {tolerance:.3g}"
        if error > tolerance
        else None
    )
