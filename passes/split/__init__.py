"""Splits a model over ranks: `pipeline` cuts it into legs, and the other kinds spread each leg over a group."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import onnx_ir as ir

from tensorsmith.decoder import DecoderRecord
from tensorsmith.dialect.standard import lower
from tensorsmith.errors import RecipeError
from tensorsmith.graph.checking import check
from tensorsmith.passes.base import PassLog
from tensorsmith.passes.fuse.chunks import simplify
from tensorsmith.passes.place_tables.use import Use
from tensorsmith.passes.split import accounts, meetings, spreading
from tensorsmith.passes.split.pipeline import cut
from tensorsmith.passes.split.shares import Loads
from tensorsmith.passes.split.spreading import LegPlan
from tensorsmith.passes.split.tables import shard_tables
from tensorsmith.passes.split.tensor import planning
from tensorsmith.passes.split.tensor.planning import PlacePlan, TensorPlan
from tensorsmith.signature import Signature
from tensorsmith.split import SplitRecord

__all__ = ["Ask", "Split", "split"]

KEY = ("passes", "split")
NOTHING_TO_SPLIT = {
    "tensor": "the model has no attention, and no two linear layers in a row, that can be split",
    "expert": "the model has no mixture of experts",
    "tables": "the model has no embedding table that can be sharded",
}


@dataclass(frozen=True)
class Ask:
    """The ranks of each kind. Those of `tensor`, `expert` and `tables` are one group."""

    tensor: int = 1
    pipeline: int = 1
    expert: int = 1
    tables: int = 1

    @property
    def kinds(self) -> list[str]:
        return [kind for kind in NOTHING_TO_SPLIT if getattr(self, kind) > 1]

    @property
    def group(self) -> int:
        return max(self.tensor, self.expert, self.tables)


@dataclass
class Split:
    shards: list[ir.Model]
    """The graph of a leg's place is at `leg * group + place`."""
    record: SplitRecord
    log: PassLog


def split(
    model: ir.Model,
    ask: Ask,
    *,
    signature: Signature,
    decoder: DecoderRecord | None,
    use: Mapping[str, Use] | None = None,
) -> Split:
    """`model` stays as it is. `use` has, for some tables' names, how often their rows are read."""
    _check_ask(ask)
    log = PassLog("split")
    model = simplify(model.clone()) if ask.tensor > 1 else model
    graphs, legs, stage_shares = cut(model, ask.pipeline, signature=signature, decoder=decoder, log=log)
    plans = _plan(model, graphs, ask, decoder, log)

    shards: list[ir.Model] = []
    table_shares: list[list[str]] = []
    for leg, plan in zip(graphs, plans, strict=True):
        copies = [leg.clone() for _ in range(ask.group)]
        nodes = [list(copy.graph) for copy in copies]
        table_shares += shard_tables(copies, use=use, log=log) if ask.tables > 1 else [[] for _ in copies]
        for place, copy in enumerate(copies):
            spreading.apply(plan, copy.graph, nodes[place], place)
        if count := meetings.chain(copies):
            log.applied["collective"] += count
        shards += copies
    if ask.tables > 1 and not any(table_shares):
        raise _changes_nothing("tables", log)
    for shard in shards:
        check(lower(shard))

    ranks = []
    for stage, stage_share in enumerate(stage_shares):
        own = [number for number, leg in enumerate(legs) if leg.stage == stage]
        for place in range(ask.group):
            numbers = [number * ask.group + place for number in own]
            holds = [stage_share] if ask.pipeline > 1 else []
            holds += accounts.describe([plans[number] for number in own], place)
            holds += [words for number in numbers for words in table_shares[number]]
            ranks.append(accounts.rank_record([shards[number] for number in numbers], holds))
    return Split(shards, SplitRecord(ask.group, ask.kinds, legs, ranks), log)


def _check_ask(ask: Ask) -> None:
    if min(ask.tensor, ask.pipeline, ask.expert, ask.tables) < 1 or ask.group * ask.pipeline == 1:
        raise RecipeError("a split needs two ranks or more. Raise a count, or remove split", key=KEY)
    for kind in ask.kinds:
        if getattr(ask, kind) != ask.group:
            raise RecipeError(
                f"tensor, expert and tables spread over one group of ranks. Make {kind} {ask.group} too, or remove it",
                key=(*KEY, kind),
            )


def _plan(
    model: ir.Model, legs: list[ir.Model], ask: Ask, decoder: DecoderRecord | None, log: PassLog
) -> list[LegPlan]:
    loads, by_expert, by_tensor = Loads(ask.group), ask.expert > 1, ask.tensor > 1
    tensors = [TensorPlan((PlacePlan(),) * ask.group)] * len(legs)
    if by_tensor:
        tensors = planning.plan(model, legs, loads, decoder, tables=ask.tables > 1)
    plans = [
        spreading.plan(leg, tensor, loads, by_expert=by_expert, by_tensor=by_tensor)
        for leg, tensor in zip(legs, tensors, strict=True)
    ]
    for plan in plans:
        accounts.write_log(plan, log, by_expert=by_expert)
    mixtures = any(plan.mixtures for plan in plans)
    if by_expert and not mixtures:
        raise _changes_nothing("expert", log)
    # A vocabulary alone would leave each rank a copy of every layer.
    if by_tensor and not any(tensor.blocks for tensor in tensors) and (by_expert or not mixtures):
        raise _changes_nothing("tensor", log)
    return plans


def _changes_nothing(kind: str, log: PassLog) -> RecipeError:
    own = [
        entry
        for entry in log.declined
        if kind != "expert" and ("table" in entry.action) == (kind == "tables")
    ]
    reasons = "".join(f"; {entry.where}: {entry.reason}" for entry in own[:3])
    return RecipeError(
        f"split.{kind} would only copy the model to each rank: {NOTHING_TO_SPLIT[kind]}{reasons}. Remove it",
        key=(*KEY, kind),
    )
