"""Tables of how each target was built: its plans for GPUs, and its split over ranks."""

from __future__ import annotations

from tensorsmith.artifact.manifest import Manifest
from tensorsmith.compiler.report.records import gpu_records
from tensorsmith.text_table import Table
from tensorsmith.units import format_bytes


def builds(manifest: Manifest) -> list[Table]:
    """Only those that have rows."""
    return [table for make in (_plans, _profiles, _legs, _ranks) if (table := make(manifest)).rows]


def _plans(manifest: Manifest) -> Table:
    rows = [
        [name, plan.gpu, gpu.compute, f"{plan.flavour} {plan.version}", plan.file, format_bytes(size)]
        for name, target in manifest.targets.items()
        for gpu in gpu_records(target)
        for plan in gpu.plans
        for size in [manifest.files[plan.file].bytes]
    ]
    return Table("Plans", ["Target", "GPU", "Compute", "Built by", "File", "Size"], rows)


def _profiles(manifest: Manifest) -> Table:
    rows = {
        (name, profile.name, axis, *(f"{size:,}" for size in sizes)): None
        for name, target in manifest.targets.items()
        for gpu in gpu_records(target)
        for profile in gpu.profiles
        for axis, sizes in profile.axes.items()
    }
    return Table("Profiles", ["Target", "Profile", "Axis", "Min", "Opt", "Max"], list(map(list, rows)))


def _legs(manifest: Manifest) -> Table:
    rows = [
        [name, str(number), str(leg.stage), ", ".join(leg.takes) or "the inputs", ", ".join(leg.gives)]
        for name, target in manifest.targets.items()
        if target.split and len(target.split.legs) > 1
        for number, leg in enumerate(target.split.legs)
    ]
    return Table("Legs of the pipeline", ["Target", "Leg", "Stage", "Takes", "Gives"], rows)


def _ranks(manifest: Manifest) -> Table:
    rows = []
    for name, target in manifest.targets.items():
        if split := target.split:
            total = max(1, sum(rank.weight_bytes for rank in split.ranks))
            for number, rank in enumerate(split.ranks):
                weights = f"{format_bytes(rank.weight_bytes)} ({rank.weight_bytes / total:.0%})"
                block = format_bytes(rank.block_bytes) if rank.block_bytes else ""
                rows.append(
                    [name, str(number), str(number // split.group), weights, block, "; ".join(rank.holds)]
                )
    return Table("Ranks", ["Target", "Rank", "Stage", "Weights", "KV block", "Holds"], rows)
