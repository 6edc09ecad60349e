"""Each layer and table of a model, with its precision, size and rounding error."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from tensorsmith.artifact.manifest import Manifest

INDEX = re.compile(r"(?<![^. ])\d+(?![^. ])")
SHOWN_SINGLY = 16


@dataclass(frozen=True)
class Weight:
    name: str
    precision: str
    bytes_before: int
    bytes_after: int
    error: float | None = None
    """The RMS of what rounding changed, over the RMS of the source's weights."""


def weights_of(manifest: Manifest) -> list[Weight]:
    """Those that a pass has considered, and then the rest, which are as in the source."""
    stored = [
        Weight(each["name"], each["precision"], each["bytes_before"], each["bytes_after"], each.get("error"))
        for log in manifest.passes
        for each in log["stored"]
    ]
    named = {each.name for each in stored}
    rest = manifest.source.get("weights", {})
    return stored + [Weight(name, "fp32", size, size) for name, size in rest.items() if name not in named]


def summarise(weights: Sequence[Weight]) -> list[Weight]:
    """Largest first. Of many, those whose names differ only in their numbers are one entry, with the worst error."""
    groups: dict[str, list[Weight]] = {}
    for each in weights:
        name = INDEX.sub("*", each.name) if len(weights) > SHOWN_SINGLY else each.name
        groups.setdefault(name, []).append(each)
    return sorted(map(_joined, groups, groups.values()), key=lambda each: -each.bytes_after)


def _joined(name: str, group: list[Weight]) -> Weight:
    if len(group) == 1:
        return group[0]
    counts = Counter(each.precision for each in group)
    return Weight(
        name,
        ", ".join(f"{count} in {precision}" for precision, count in counts.most_common()),
        sum(each.bytes_before for each in group),
        sum(each.bytes_after for each in group),
        max((each.error for each in group if each.error is not None), default=None),
    )
