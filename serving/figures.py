"""The metrics that are read from the gate and the engines at each scrape."""

from __future__ import annotations

import heapq
from collections.abc import Iterator, Mapping
from typing import Any

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from tensorsmith.serving.gate import Gate
from tensorsmith.serving.release import Release
from tensorsmith.serving.releases import Releases

ENGINE = ("version", "target")
MOST_ADAPTERS = 100
MOST_TABLES = 1000
BASE = ""
"""The `adapter` of rows that took none."""

COUNTERS = {
    "rows": ("rows", "Rows that the engine has run."),
    "seconds": ("engine_seconds", "Time inside the engine's batches."),
    "prompt_tokens": ("prompt_tokens", "Tokens in prompts."),
    "cached_tokens": ("cached_tokens", "Prompt tokens that were found in the KV pool."),
    "generated_tokens": ("generated_tokens", "Tokens generated."),
    "drafted_tokens": ("drafted_tokens", "Tokens that prompt lookup guessed and a step checked."),
    "accepted_tokens": ("accepted_tokens", "Drafted tokens that were right."),
    "preemptions": ("preemptions", "Sequences that gave their blocks up, to be computed again."),
    "cancellations": ("cancellations", "Sequences that were cancelled."),
    "restarts": ("rank_restarts", "Times that a split's ranks were started again."),
    "adapter_evictions": ("adapter_evictions", "Adapters that gave their slot up."),
}
GAUGES = {
    "replicas": ("replicas", "Copies of the engine."),
    "ranks_serving": ("ranks_serving", "1 while a split's ranks are up."),
    "running": ("sequences_running", "Sequences in the decoder's steps."),
    "waiting": ("sequences_waiting", "Sequences that wait for KV blocks."),
    "blocks_total": ("kv_blocks", "Blocks in the KV pool."),
    "blocks_in_use": ("kv_blocks_in_use", "Blocks that sequences hold."),
    "blocks_cached": ("kv_blocks_cached", "Free blocks that still hold a prefix."),
    "adapters_registered": ("adapters", "Adapters in service."),
    "gpu_memory_used_bytes": ("gpu_memory_used_bytes", "Memory in use on the whole card."),
}
TABLES = {
    "hits": "Lookups that found their row in memory.",
    "misses": "Lookups that went to the table's file.",
    "evictions": "Rows that left the cache.",
    "bytes_read": "Bytes read from the table's file.",
}

Stats = Mapping[tuple[str, str], Mapping[str, Any]]


class Figures(Collector):
    """It only reads, so a scrape may run in any thread."""

    def __init__(self, gate: Gate, releases: Releases) -> None:
        self._gate, self._releases = gate, releases

    def collect(self) -> Iterator[Metric]:
        serving = self._releases.serving()
        workers = {(each.version, name): worker for each in serving for name, worker in each.workers.items()}
        waiting = sum(worker.batcher.waiting for worker in workers.values())
        yield GaugeMetricFamily(
            "tensorsmith_requests_in_service", "Requests past the gate.", self._gate.inside
        )
        yield GaugeMetricFamily(
            "tensorsmith_queue_length", "Requests that wait at the gate.", self._gate.waiting
        )
        yield GaugeMetricFamily("tensorsmith_batch_queue_length", "Requests that wait for a batch.", waiting)
        info = _gauge("artifact_info", "The artifacts in service.", "version", "model", "role")
        for release in serving:
            role = "stable" if release is serving[0] else "canary"
            info.add_metric([release.version, release.manifest.name, role], 1)
        yield info
        rollout = self._releases.rollout
        share = rollout.percent if rollout else 0
        yield GaugeMetricFamily("tensorsmith_canary_percent", "The users that the canary gets.", share)
        stats = {labels: worker.engine.stats() for labels, worker in workers.items()}
        yield from _engine_figures(stats)
        yield from _table_figures(stats)
        yield _adapter_rows(stats, serving)
        yield _rank_memory(stats)
        yield from _numa_figures(next(iter(stats.values()))["numa"])


def _gauge(name: str, meaning: str, *labels: str) -> GaugeMetricFamily:
    return GaugeMetricFamily(f"tensorsmith_{name}", meaning, labels=labels)


def _counter(name: str, meaning: str, *labels: str) -> CounterMetricFamily:
    return CounterMetricFamily(f"tensorsmith_{name}", meaning, labels=labels)


def _engine_figures(stats: Stats) -> Iterator[Metric]:
    for make, figures in ((_counter, COUNTERS), (_gauge, GAUGES)):
        for key, (name, meaning) in figures.items():
            family = make(name, meaning, *ENGINE)
            for labels, own in stats.items():
                if own.get(key) is not None:
                    family.add_metric(labels, own[key])
            yield family


def _table_figures(stats: Stats) -> Iterator[Metric]:
    for key, meaning in TABLES.items():
        family = _counter(f"table_{key}", meaning, *ENGINE, "table")
        for labels, own in stats.items():
            for table, counts in list(own.get("tables", {}).items())[:MOST_TABLES]:
                family.add_metric([*labels, table], counts[key])
        yield family


def _adapter_rows(stats: Stats, serving: list[Release]) -> Metric:
    """The busiest adapters, and every head of a router."""
    family = _counter("adapter_rows", "Rows or prompts for each adapter.", *ENGINE, "adapter", "head")
    records = {each.version: each.manifest.adapters for each in serving}
    for labels, own in stats.items():
        if record := records[labels[0]]:
            rows, heads = own["adapter_rows"], list(record.files) if record.routed else []
            for name in dict.fromkeys([*heads, *heapq.nlargest(MOST_ADAPTERS, rows, rows.get)]):
                family.add_metric([*labels, name, str(name in heads).lower()], rows.get(name, 0))
            family.add_metric([*labels, BASE, "false"], own["base_rows"])
    return family


def _rank_memory(stats: Stats) -> Metric:
    """The process's own memory leaves its ranks out."""
    family = _gauge("rank_peak_memory_bytes", "The most memory that each rank has held.", *ENGINE, "rank")
    for labels, own in stats.items():
        for rank in own.get("ranks", ()):
            family.add_metric([*labels, str(rank["rank"])], rank["peak_memory_bytes"])
    return family


def _numa_figures(numa: Mapping[str, Any]) -> Iterator[Metric]:
    memory = _gauge("numa_memory_bytes", "Resident memory on each NUMA node.", "node")
    for node, pages in numa["pages"].items():
        memory.add_metric([str(node)], pages * numa["page_bytes"])
    yield memory
    misses = _counter("numa_misses", "Pages that the host placed on this node against their policy.", "node")
    for node, count in numa["misses"].items():
        misses.add_metric([str(node)], count)
    yield misses
