"""Tries the splits that suit a cluster and ranks those that fit. If none does, it finds changes that would help."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from tensorsmith.compiler.planning.cluster import Cluster
from tensorsmith.compiler.planning.load import Load
from tensorsmith.compiler.planning.planner import Option, Planner
from tensorsmith.dialect.weight_formats import WeightFormat
from tensorsmith.errors import InputError
from tensorsmith.passes.quantize.plan import WIDTH_ORDER
from tensorsmith.passes.split import Ask
from tensorsmith.split import MOST_RANKS

SHALLOW = 16
"""Deeper pipelines are slow to balance and seldom faster, so they are tried only if nothing else fits."""
NARROWER: tuple[WeightFormat, ...] = ("fp16", "int8", "int4")


@dataclass(frozen=True)
class Remedy:
    flags: str
    option: Option


@dataclass(frozen=True)
class Answer:
    options: list[Option]
    """Those that fit, best first."""
    nearest: Option | None = None
    """If there are none, the split that lacks least."""
    remedies: tuple[Remedy, ...] = ()


def search(planner: Planner, cluster: Cluster, load: Load, only: Ask | None = None) -> Answer:
    """With `only`, no other split is tried."""
    if only:
        _check(planner, only, cluster, load)
    if options := list(_fitting(planner, cluster, load, only)):
        return Answer(sorted(options, key=lambda each: (each.estimate.total_seconds, len(each.ranks))))
    asks = [only] if only else [ask for ask in _asks(planner, cluster) if ask.pipeline <= SHALLOW]
    # Of each group, the deepest pipeline.
    deepest = {(ask.tensor, ask.expert): ask for ask in asks}.values()
    tried = filter(None, (planner.option(ask, cluster, load) for ask in deepest))
    nearest = min(tried, key=lambda each: each.missing_bytes)
    return Answer([], nearest, tuple(_remedies(planner, cluster, load, only, nearest)))


def _check(planner: Planner, ask: Ask, cluster: Cluster, load: Load) -> None:
    if ask.tensor != ask.expert and min(ask.tensor, ask.expert) > 1:
        raise InputError(
            "--tensor and --expert spread over one group of ranks. Make them equal, or remove one"
        )
    if ask.group * ask.pipeline > MOST_RANKS:
        raise InputError(
            f"the split asks for {ask.group * ask.pipeline:,} ranks. The limit is {MOST_RANKS:,}"
        )
    if ask.pipeline > planner.most_stages:
        raise InputError(f"this model can have at most {planner.most_stages} stages. Lower --pipeline")
    if ask.expert > 1 and not planner.model.has_experts:
        raise InputError(f"{planner.model.name} has no mixture of experts. Remove --expert")
    if planner.option(ask, cluster, load) is None:
        raise InputError(
            f"no layer of {planner.model.name} is wide enough for {ask.tensor} ranks. Lower --tensor"
        )


def _asks(planner: Planner, cluster: Cluster) -> list[Ask]:
    """Shallow pipelines first."""
    size, powers = cluster.size, [1 << n for n in range(MOST_RANKS.bit_length())]
    groups = {3, size, *powers, *(cluster.nodes * n for n in powers)}
    groups |= {n for n in range(1, cluster.nodes) if cluster.nodes % n == 0}
    asks = []
    for group in sorted(n for n in groups if n <= size):
        most = min(size // group, planner.most_stages)
        kinds = [Ask(tensor=group)]
        if planner.model.has_experts and group > 1:
            kinds += [Ask(tensor=group, expert=group), Ask(expert=group)]
        asks += [replace(ask, pipeline=n) for n in {3, most, *powers} if n <= most for ask in kinds]
    return sorted(asks, key=lambda ask: ask.pipeline)


def _fitting(planner: Planner, cluster: Cluster, load: Load, only: Ask | None) -> Iterator[Option]:
    found = False
    for ask in [only] if only else _asks(planner, cluster):
        if found and ask.pipeline > SHALLOW:
            return
        if planner.least_bytes(load) <= ask.group * ask.pipeline * cluster.memory:
            option = planner.option(ask, cluster, load)
            if option and not option.missing_bytes:
                found = True
                yield option


def _remedies(
    planner: Planner, cluster: Cluster, load: Load, only: Ask | None, nearest: Option
) -> Iterator[Remedy]:
    """Each is one change, and is planned to see that it fits."""

    def first(changes: Iterable[tuple[str, Planner, Cluster, Load]]) -> Iterator[Remedy]:
        for flags, other, machines, work in changes:
            if option := next(_fitting(other, machines, work, only), None):
                yield Remedy(flags, option)
                return

    model, storage = planner.model, planner.storage
    narrower = [each for each in NARROWER if WIDTH_ORDER.index(each) < WIDTH_ORDER.index(storage.weights)]
    yield from first(
        (f"--weights {each}", Planner(model, replace(storage, weights=each)), cluster, load)
        for each in narrower
    )
    if model.decoder and storage.cache in ("fp32", "fp16"):
        yield from first([("--kv int8", Planner(model, replace(storage, cache="int8")), cluster, load)])
    batches = (load.batch >> n for n in range(1, load.batch.bit_length()))
    yield from first((f"--batch {n}", planner, cluster, replace(load, batch=n)) for n in batches)
    contexts = (load.context >> n for n in range(1, load.context.bit_length() - 7))
    yield from first(
        (f"--context {n}", planner, cluster, Load(load.batch, n, n // 2 if model.decoder else n))
        for n in contexts
    )
    enough = max(cluster.hosts + 1, -(-planner.least_bytes(load) // (cluster.nodes * cluster.memory)))
    counts = (n for n in (enough, *(1 << n for n in range(MOST_RANKS.bit_length()))) if n >= enough)
    yield from first(
        (f"--hosts {n}", planner, replace(cluster, hosts=n), load)
        for n in dict.fromkeys(counts)
        if n * cluster.nodes <= MOST_RANKS
    )
    needed = nearest.fullest.total_bytes * -(-len(nearest.ranks) // cluster.size)
    unit, name = (1 << 30, "GiB") if needed > 8 << 30 else (1 << 20, "MiB")
    count = -(-needed // unit)
    yield from first([(f"--memory {count}{name}", planner, replace(cluster, memory=count * unit), load)])
