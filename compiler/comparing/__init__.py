"""`tensorsmith diff`: what changed from one artifact to another, and whether that is a regression."""

from __future__ import annotations

from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from tensorsmith.compiler.comparing import changes, figures, running
from tensorsmith.compiler.comparing.changes import Change
from tensorsmith.compiler.comparing.figures import Figure
from tensorsmith.compiler.comparing.sides import Side, same_data
from tensorsmith.errors import InputError
from tensorsmith.progress import Progress


@dataclass(frozen=True)
class Comparison:
    changes: list[Change]
    figures: list[Figure]
    notes: list[str]
    regressions: list[str]

    def to_json(self) -> dict[str, Any]:
        return asdict(self) | {"figures": [each.to_json() for each in self.figures]}


@dataclass(frozen=True)
class Demands:
    limits: dict[str, float]
    """By the option that sets each, which is the `option` of the figures that it judges."""
    same_interface: bool = False
    run: bool = False
    target: str | None = None


def compare(first: Path, second: Path, demands: Demands, progress: Progress) -> Comparison:
    a, b = Side.read(first), Side.read(second)
    found: list[Figure] = []
    notes: list[str] = []
    for target in _shared_targets(a, b, demands.target):
        found += [figures.size(target, a, b), *figures.accuracy(target, a, b)]
        if not same_data(a, b, target):
            _refuse_accuracy_limits(demands, a, b, target)
            notes.append(
                f"{target} was validated on different data in A and B, so its accuracies do not compare"
            )
        if demands.run or demands.limits.keys() & running.OPTIONS:
            found += running.side_by_side(target, a, b, progress)
        else:
            found += figures.recorded_latency(target, a, b)
            notes.append("Latencies are each compile's own, and do not compare well. --run times both here")
        notes += [
            f"{target} is {side.status(target)} in {name}"
            for name, side in (("A", a), ("B", b))
            if side.status(target) != "passed"
        ]
    if found and (unused := demands.limits.keys() - {each.option for each in found}):
        raise InputError(
            f"{min(unused)} has nothing to judge, since A and B have no such figure in common. Leave it out, or "
            "compile both with the gate that measures it"
        )
    found = [replace(each, limit=demands.limits.get(each.option or "")) for each in found]
    regressions = [each.describe() for each in found if each.passed is False]
    if demands.limits or demands.same_interface:
        regressions += _lost_targets(a, b, demands.target)
    interface = changes.interface(a.manifest, b.manifest)
    if demands.same_interface:
        regressions += [each.describe() for each in interface]
    others = [*changes.recipe(a.manifest, b.manifest), *changes.contents(a.manifest, b.manifest)]
    return Comparison([*interface, *others], found, list(dict.fromkeys(notes)), regressions)


def _shared_targets(a: Side, b: Side, asked: str | None) -> list[str]:
    shared = [name for name in a.manifest.targets if name in b.manifest.targets]
    if asked is not None and asked not in shared:
        raise InputError(
            f"A and B do not both have the target {asked!r}. They share {', '.join(shared) or 'none'}"
        )
    return shared if asked is None else [asked]


def _refuse_accuracy_limits(demands: Demands, a: Side, b: Side, target: str) -> None:
    if asked := demands.limits.keys() & figures.ACCURACY_OPTIONS:
        raise InputError(
            f"{min(asked)} needs A and B validated on the same data. For {target}, A had {a.data(target)} and B had "
            f"{b.data(target)}. Compile both with one `data.validation` that is not also the "
            "calibration data, which `auto` needs named, or use --max-difference"
        )


def _lost_targets(a: Side, b: Side, asked: str | None) -> list[str]:
    """What B lacks or has not passed could otherwise slip under every limit."""
    return [
        f"{name} is {a.status(name)} in A, and {b.status(name)} in B"
        for name in ([asked] if asked else a.manifest.targets)
        if b.status(name) not in ("passed", a.status(name))
    ]
