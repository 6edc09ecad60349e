"""Says what a plan does, for the pass's log and for each rank's record."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence

import onnx_ir as ir

from tensorsmith.decoder import POOL_IN
from tensorsmith.passes.base import PassLog
from tensorsmith.passes.split.sizes import stored_bytes
from tensorsmith.passes.split.slicing import origin
from tensorsmith.passes.split.spreading import LegPlan
from tensorsmith.split import RankRecord


def write_log(plan: LegPlan, log: PassLog, *, by_expert: bool) -> None:
    tensor = plan.tensor
    applied = Counter("parallel attention" if block.attends else "parallel MLP" for block in tensor.blocks)
    applied["parallel head"] = len(tensor.heads)
    applied["parallel embedding"] = int(tensor.table is not None)
    applied["mixture spread by expert" if by_expert else "parallel mixture"] = len(plan.mixtures)
    log.applied += applied
    for entry in tensor.declined:
        log.decline(entry.action, entry.where, entry.reason)


def describe(plans: Sequence[LegPlan], place: int) -> list[str]:
    """A place's share of these legs. Larger shares take turns, so the counts are over all layers."""
    counts: dict[str, list[int]] = {}

    def count(what: str, sizes: Sequence[int]) -> None:
        own, total = counts.get(what, (0, 0))
        counts[what] = [own + sizes[place], total + sum(sizes)]

    words = []
    for plan in plans:
        for block in plan.tensor.blocks:
            count(
                "channels of attention" if block.attends else "hidden units of MLPs",
                [*map(len, block.shares)],
            )
        for mixture in plan.mixtures:
            count(
                "hidden units of experts", [len(each.experts) * len(each.hidden) for each in mixture.shares]
            )
        runs = [("head", head.shares) for head in plan.tensor.heads]
        runs += [("embedding", plan.tensor.table_shares)] if plan.tensor.table else []
        words += [f"tokens {run[place][0]:,} to {run[place][-1]:,} of the {what}" for what, run in runs]
    return [*(f"{own:,} of {total:,} {what}" for what, (own, total) in counts.items()), *words]


def rank_record(shards: Sequence[ir.Model], holds: list[str]) -> RankRecord:
    pools = [value for shard in shards for value in shard.graph.inputs if str(value.name).startswith(POOL_IN)]
    # A tied table that two of a rank's legs read is stored once.
    weights = {
        origin(value): stored_bytes([value])
        for shard in shards
        for graph in shard.graphs()
        for value in graph.initializers.values()
    }
    return RankRecord(sum(weights.values()), sum(map(_block_bytes, pools)), holds)


def _block_bytes(pool: ir.Value) -> int:
    if pool.dtype is None or pool.shape is None:
        raise ValueError(f"{pool.name} has no declared type")
    return math.prod(ir.Shape(pool.shape.dims[1:]).numpy()) * pool.dtype.bitwidth // 8
