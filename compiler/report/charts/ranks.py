"""A split as a row of ranks for each stage: what each holds, and where it ran during validation."""

from __future__ import annotations

from collections.abc import Sequence
from html import escape

from tensorsmith.compiler.report.records import Record
from tensorsmith.split import SplitRecord
from tensorsmith.units import format_bytes


def rank_map(target: str, split: SplitRecord, seats: Sequence[Record]) -> str:
    """`seats` has an entry for each rank, or none where the target was not executed."""
    stages = []
    for stage in range(split.stages):
        boxes = []
        for number in range(stage * split.group, (stage + 1) * split.group):
            lines = [format_bytes(split.ranks[number].weight_bytes)]
            lines += [_seat(seats[number])] if seats else []
            boxes.append(f"<div><b>Rank {number}</b>{''.join(f'<br>{escape(line)}' for line in lines)}</div>")
        stages.append(f'<div class="stage">{"".join(boxes)}</div>')
    arrow = '<div class="arrow">↓</div>'
    title = f"{target}, {'as it ran in validation' if seats else 'as it was built'}"
    return f"<figure><figcaption>{escape(title)}</figcaption>{arrow.join(stages)}</figure>"


def _seat(seat: Record) -> str:
    nodes = ", ".join(map(str, seat["nodes"]))
    where = [f"host {seat['host']}", f"node {nodes}" if nodes else "", f"CPUs {seat['cpus'] or 'any'}"]
    return ", ".join(filter(None, where))
